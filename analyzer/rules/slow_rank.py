import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

_LEAST_STEPS, _SHARE_OF_STEPS, _SLOWER_BY, _LEAST_SECONDS = 10, 0.9, 1.25, 0.005


@rule(
    "slow-rank",
    Category.COLLECTIVE,
    Severity.INFO,
    needs=[needs.data_parallelism],
    silence_needs=[needs.steps(_LEAST_STEPS + 2)],
)
def check(run: Run) -> Iterator[Fault]:
    """One rank is nearly always the last to reach its gradients' collective, by a quarter or more.

    **Why it matters.** All the others wait for it in every step. The times are the host's, so a
    slow GPU shows only where the program waits for its results.

    **Fix.** Compare its data loading, its share of the work and its node with the others'.

    **Not reported.** Runs of fewer than ten steps, and ranks that are slow in turns.
    """
    for ranks in data_parallel_groups(run):
        times = [_own_seconds(rank)[1:] for rank in ranks]
        count = min(map(len, times))
        lags: dict[int, list[float]] = defaultdict(list)
        for row in zip(*times, strict=False):
            slowest = row.index(max(row))
            usual = statistics.median(row[:slowest] + row[slowest + 1 :])
            if row[slowest] > max(_SLOWER_BY * usual, usual + _LEAST_SECONDS):
                lags[slowest].append(row[slowest] - usual)
        for index, seconds in lags.items():
            if count >= _LEAST_STEPS and len(seconds) >= _SHARE_OF_STEPS * count:
                rank = ranks[index]
                yield Fault(
                    step=1,
                    ranks=[each.number for each in ranks],
                    blame=[rank.number],
                    message=f"Rank {rank.number} on {rank.process.get('host', 'its host')} is the "
                    f"slowest in {len(seconds)} of {counted(count, 'step')}.",
                    sites=site(
                        next(iter(rank.steps[1].of_kind(Kind.BACKWARD)), None),
                        "the others wait here",
                    ),
                    consequence="As a result the others wait about "
                    f"{1000 * statistics.median(seconds):.0f} ms in each.",
                    remedy="Compare its data loading, its share of the work and its node with "
                    "the others'.",
                )


@cross_rank_summary
def _own_seconds(rank: Rank) -> Sequence[float]:
    return array("d", _seconds_alone(rank))


def _seconds_alone(rank: Rank) -> Iterator[float]:
    """From the end of the step before to the first collective after backward began, less waits."""
    for previous, step in pairwise(rank.steps[:-1]):
        backward = next(iter(step.of_kind(Kind.BACKWARD)), None)
        calls = step.of_kind(Kind.COLLECTIVE)
        collective = next((call for call in calls if backward and call.seq > backward.seq), None)
        if collective is None or previous.last is None:
            yield 0.0
            continue
        waited = sum(
            (call.end_ns or call.start_ns) - call.start_ns
            for call in calls
            if call.last_seq < collective.seq
        )
        yield (collective.start_ns - (previous.last.end_ns or 0) - waited) / 1e9
