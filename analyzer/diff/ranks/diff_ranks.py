"""The ranks of one run. Only what should be equal is compared: their batches are not."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from ranktrace._analyzer.compare.align import hunks
from ranktrace._analyzer.diff.explain.abnormal_end import stop_of
from ranktrace._analyzer.diff.explain.blame import assign_blame
from ranktrace._analyzer.diff.explain.first_tensor import look_closer
from ranktrace._analyzer.diff.ranks.collectives import compare_collectives
from ranktrace._analyzer.diff.ranks.near_replicas import compare_near_replicas
from ranktrace._analyzer.diff.ranks.replicas import compare_holders_of_shards, compare_replicas
from ranktrace._analyzer.diff.result import DiffResult, Divergence, RankEvent
from ranktrace._analyzer.diff.runs.by_call import common_kinds
from ranktrace._analyzer.diff.sampling.one_run import RankSample, sample_ranks
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift, replica_drifts
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import counted, span_of_ranks
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.errors import TraceError


def diff_ranks(run: Run, a: int, b: int, executor: Executor | None = None) -> DiffResult:
    both = partial_run(run, (a, b))
    if a == b:
        raise TraceError(f"both sides are rank {a} of {run.path}")
    named = f"ranks {a} and {b}"
    # The others have a say only in what a difference means, and in who is to blame.
    if (
        executor
        and len(run.ranks) > 2
        and is_large(run)
        and not any(map(_has_parted, replica_drifts(both)))
    ):
        with suppress(TraceError):
            if (comparison := _diff(RankSample(both, both), [a, b], named, "both")).equal:
                return comparison
    return _diff(sample_ranks(run, executor, (a, b)), [a, b], named, "both")


def diff_all_ranks(run: Run, executor: Executor | None = None) -> DiffResult:
    if len(run.ranks) < 2:
        lone = f"{run.path} has only {span_of_ranks(run.ranks)}; name a second run"
        raise TraceError(run.damage[0] if run.damage else lone)
    sample = sample_ranks(run, executor)
    comparison = _diff(sample, list(run.ranks), span_of_ranks(run.ranks), "several")
    if missing := sample.whole.missing_ranks:
        comparison.notes.append(f"Not compared: {span_of_ranks(missing)}, with no trace.")
    return comparison


def _has_parted(drift: ReplicaDrift) -> bool:
    return bool(drift.unexplained or drift.deliberate)


def _diff(sample: RankSample, numbers: list[int], named: str, holders: str) -> DiffResult:
    run, whole = sample.read, sample.whole
    ranks = {number: run.ranks[number] for number in numbers if number in run.ranks}
    comparison = DiffResult(_sides(*numbers[:2]), runs=(whole, whole), ranks=numbers)
    with gc_paused():
        _compare(comparison, sample, ranks, named, holders)
    if (first := comparison.first) and first.other:
        ours, theirs = ranks[first.rank], first.other.rank
        comparison.sides = _sides(ours.number, theirs.number)
        step = _date_by_skipped_update(comparison, first, run)
        comparison.order = hunks(ours, theirs, common_kinds(ours, theirs), [step])
        look_closer(comparison, ranks)
        assign_blame(comparison, sample)
    if stop := stop_of(whole, "The run"):
        comparison.stops.append(stop)
        comparison.notes.append(f"{stop.summary}.")
    comparison.notes += _lengths([whole.ranks[number] for number in numbers])
    return comparison


def _compare(
    comparison: DiffResult, sample: RankSample, ranks: Mapping[int, Rank], named: str, holders: str
) -> None:
    run = sample.read
    for drift in replica_drifts(run):
        with comparison.within(drift.replicas, sample.times.get(drift.replicas, 1)):
            compare_replicas(comparison, drift, ranks)
    compare_near_replicas(comparison, ranks)
    if not comparison.compared:
        comparison.notes.append(f"No parameter is known to be held by {holders} ranks.")
    compare_collectives(comparison, run, ranks, sample.times)
    if not comparison.compared and not comparison.divergences:
        raise TraceError(
            f"{named} have nothing that should be equal: no parameter is known to be held by "
            f"{holders}, and they share no collective's result"
        )
    compare_holders_of_shards(comparison, run, ranks)


def _date_by_skipped_update(comparison: DiffResult, first: Divergence, run: Run) -> int:
    """Weights part where only one rank updates them, though they are read again only later."""
    if first.kind != "weight" or not first.other or not first.peers:
        return first.step
    number, theirs = first.event.step - 1, first.other.rank
    if number < 0 or first.other.event.step != first.event.step:
        return first.step
    steps = {n: run.ranks[n].steps[number] for n in first.peers if number < run.ranks[n].step_count}
    done = {StepEnding.UPDATE: "applied", StepEnding.SKIPPED: "skipped"}
    a, b = (steps[n] for n in (first.rank, theirs.number))
    if {a.ending, b.ending} != done.keys() or not a.last or not b.last:
        return first.step
    peers = {n: step.last for n, step in steps.items() if step.last}
    values, other = (done[a.ending], done[b.ending]), RankEvent(theirs, b.last)
    comparison.divergences.append(
        Divergence(
            *(first.rank, a.last, "", "the update", math.nan, None, values, other),
            side=int(b.ending == StepEnding.UPDATE),
            peers=peers,
            unit=first.unit,
        )
    )
    return number


def _sides(a: int, b: int) -> tuple[str, str]:
    return f"rank {a}", f"rank {b}"


def _lengths(ranks: Collection[Rank]) -> Iterator[str]:
    by_count: dict[int, list[int]] = {}
    for rank in ranks:
        by_count.setdefault(rank.step_count, []).append(rank.number)
    if len(by_count) > 1:
        parts = (f"{counted(count, 'step')} on {span_of_ranks(n)}" for count, n in by_count.items())
        yield f"They finished {', '.join(parts)}."
