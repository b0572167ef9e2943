"""Finds a data-parallel rank for which the others wait in nearly every step."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site_of_first
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# A rank counts as slow only if it is the last in nearly all of enough steps. Otherwise ranks may
# be slow in turns.
_MIN_STEPS = 10
_MIN_SHARE_OF_STEPS = 0.9
# It must take a quarter longer than the median of the others, and longer by more than jitter.
_MIN_SLOWDOWN = 1.25
_MIN_DELAY_SECONDS = 0.005
# Step 0 has no step before it to measure from, and step 1 may still be warming up.
_FIRST_TIMED_STEP = 2


@rule(
    "slow-rank",
    Category.COLLECTIVE,
    Severity.INFO,
    needs=[needs.data_parallelism],
    silence_needs=[needs.steps(_FIRST_TIMED_STEP + _MIN_STEPS)],
    also_reads=[Probe.AUTOGRAD],
)
def check(run: Run) -> Iterator[Fault]:
    """One rank is nearly always the last to reach its gradients' collective, by a quarter or more.

    **Why it matters.** All the others wait for it in every step. The times are the host's, so a
    slow GPU shows only where the program waits for its results.

    **Fix.** Compare its data loading, its share of the work and its node with the others'.

    **Not reported.** Runs of fewer than ten steps, and ranks that are slow in turns.
    """
    for ranks in data_parallel_groups(run):
        times_by_step = list(zip(*map(_working_times, ranks), strict=False))
        step_count = len(times_by_step)
        if step_count < _MIN_STEPS:
            continue
        for rank, delays in _delays_of_slowest(ranks, times_by_step).items():
            if len(delays) < _MIN_SHARE_OF_STEPS * step_count:
                continue
            host = rank.process.get("host", "its host")
            yield Fault(
                step=1,
                ranks=[each.number for each in ranks],
                blame=[rank.number],
                message=f"Rank {rank.number} on {host} is the slowest in {len(delays)} of "
                f"{counted(step_count, 'step')}.",
                sites=site_of_first(rank.steps[1].of_kind(Kind.BACKWARD), "the others wait here"),
                consequence=f"As a result the others wait about {1000 * median(delays):.0f} ms in "
                "each.",
                remedy="Compare its data loading, its share of the work and its node with "
                "the others'.",
            )


def _delays_of_slowest(
    ranks: list[Rank], times_by_step: list[tuple[float, ...]]
) -> dict[Rank, list[float]]:
    """Return, for each rank, its delay in each step in which it was clearly the slowest."""
    delays: dict[Rank, list[float]] = defaultdict(list)
    for times in times_by_step:
        longest = max(times)
        slowest = times.index(longest)
        usual = median(times[:slowest] + times[slowest + 1 :])
        if longest > max(_MIN_SLOWDOWN * usual, usual + _MIN_DELAY_SECONDS):
            delays[ranks[slowest]].append(longest - usual)
    return delays


@cross_rank_summary
def _working_times(rank: Rank) -> Sequence[float]:
    steps = rank.steps[_FIRST_TIMED_STEP - 1 : -1]
    return array("d", (_working_seconds(previous, step) for previous, step in pairwise(steps)))


def _working_seconds(previous: Step, step: Step) -> float:
    """Return how long a rank works alone before its gradients' collective, or 0 if unknown.

    That is the time from the end of the previous step, less what it spends in earlier collectives.
    """
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards or previous.last is None:
        return 0.0
    calls = step.of_kind(Kind.COLLECTIVE)
    reductions = [call for call in calls if call.seq > backwards[0].seq]
    if not reductions:
        return 0.0
    reduction = reductions[0]
    waited_ns = 0
    for call in calls:
        if call.end_ns and call.last_seq < reduction.seq:
            waited_ns += call.end_ns - call.start_ns
    return (reduction.start_ns - (previous.last.end_ns or 0) - waited_ns) / 1e9
