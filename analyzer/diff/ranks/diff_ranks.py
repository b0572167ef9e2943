"""Compares the ranks of one run. Only what should be equal counts, so their batches do not."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ranktrace._analyzer.compare.divergence import (
    CALL,
    UPDATE_VERBS,
    ComparisonNote,
    ComparisonOutcome,
    Divergence,
    Observation,
    RankEvent,
    collect,
    counted_times,
    first_divergence,
)
from ranktrace._analyzer.diff.call_order import call_hunks, common_kinds
from ranktrace._analyzer.diff.explain.abnormal_end import abnormal_end
from ranktrace._analyzer.diff.explain.blame import assign_blame
from ranktrace._analyzer.diff.explain.first_tensor import inspect_first_tensor
from ranktrace._analyzer.diff.ranks.collectives import compare_collectives
from ranktrace._analyzer.diff.ranks.near_replicas import compare_near_replicas
from ranktrace._analyzer.diff.ranks.replicas import compare_holders_of_shards, compare_replicas
from ranktrace._analyzer.diff.result import DiffResult, DivergenceExplanation
from ranktrace._analyzer.diff.sampling.one_run import RankSample, sample_ranks
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.distributed.replicas.drift import replica_drifts
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import counted, span_of_ranks
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.errors import TraceError


def diff_ranks(run: Run, a: int, b: int, executor: Executor | None = None) -> DiffResult:
    """Compare two ranks of a run."""
    both = partial_run(run, (a, b))
    if a == b:
        raise TraceError(f"both sides are rank {a} of {run.path}")
    label = f"ranks {a} and {b}"
    # The other ranks have a say only in what a difference means, and in who is to blame. So if
    # these two are equal, the rest of a large run need not be read.
    if executor and len(run.ranks) > 2 and is_large(run) and not _replicas_differ(both):
        with suppress(TraceError):
            result = _diff(RankSample(both, both), [a, b], label, "both")
            if result.equal:
                return result
    return _diff(sample_ranks(run, executor, (a, b)), [a, b], label, "both")


def diff_all_ranks(run: Run, executor: Executor | None = None) -> DiffResult:
    """Compare all ranks of a run."""
    if len(run.ranks) < 2:
        lone = f"{run.path} has only {span_of_ranks(run.ranks)}; name a second run"
        raise TraceError(run.damage[0] if run.damage else lone)
    sample = sample_ranks(run, executor)
    result = _diff(sample, list(run.ranks), span_of_ranks(run.ranks), "several")
    if missing := sample.whole.missing_ranks:
        note = f"Not compared: {span_of_ranks(missing)}, with no trace."
        return replace(result, notes=[*result.notes, note])
    return result


def _replicas_differ(run: Run) -> bool:
    return any(drift.unexplained or drift.deliberate for drift in replica_drifts(run))


def _diff(sample: RankSample, numbers: list[int], label: str, holders: str) -> DiffResult:
    """Compare the ranks with these numbers. Messages call them `label`, or `holders`."""
    ranks = {number: sample.read.ranks[number] for number in numbers if number in sample.read.ranks}
    with gc_paused():
        divergences, compared, notes = _compare(sample, ranks, label, holders)

    sides = _side_names(numbers[0], numbers[1])
    hunks = []
    explanation = DivergenceExplanation()
    first = first_divergence(divergences)
    if first and first.other:
        ours, theirs = ranks[first.rank], first.other.rank
        sides = _side_names(ours.number, theirs.number)
        skipped = _update_skipped_before(first, sample.read)
        step = first.step - 1 if skipped else first.step
        hunks = call_hunks(ours, theirs, common_kinds(ours, theirs), [step])
        if skipped:
            divergences = [*divergences, skipped]
            first = first_divergence(divergences) or first
        explanation = inspect_first_tensor(first, ranks[first.rank], DiffTolerance(), sides)
        explanation = assign_blame(explanation, sample, numbers)

    stops = []
    if stop := abnormal_end(sample.whole, "The run"):
        stops.append(stop)
        notes.append(f"{stop.summary}.")
    if lengths := _describe_unequal_lengths(sample.whole.ranks[number] for number in numbers):
        notes.append(lengths)
    return DiffResult(
        sides,
        divergences,
        compared,
        notes,
        runs=(sample.whole, sample.whole),
        explanation=explanation,
        order=hunks,
        stops=stops,
        ranks=numbers,
    )


def _compare(
    sample: RankSample, ranks: Mapping[int, Rank], label: str, holders: str
) -> ComparisonOutcome:
    """Compare all that the ranks should share. Raises TraceError if there is nothing."""
    observations = list(_compare_all_replicas(sample, ranks))
    known = [each for each in observations if isinstance(each, Divergence)]
    observations += compare_near_replicas(ranks, known)
    if not collect(observations).compared:
        observations.append(ComparisonNote(f"No parameter is known to be held by {holders} ranks."))
    observations += compare_collectives(sample.read, ranks, sample.times)
    if all(isinstance(each, ComparisonNote) for each in observations):
        raise TraceError(
            f"{label} have nothing that should be equal: no parameter is known to be held by "
            f"{holders}, and they share no collective's result"
        )
    return collect(chain(observations, compare_holders_of_shards(sample.read, ranks)))


def _compare_all_replicas(sample: RankSample, ranks: Mapping[int, Rank]) -> Iterator[Observation]:
    for drift in replica_drifts(sample.read):
        times = sample.times.get(drift.replicas, 1)
        yield from counted_times(times, compare_replicas(drift, ranks))


def _update_skipped_before(first: Divergence, run: Run) -> Divergence | None:
    """Return the real divergence, if weights differ because one rank skipped the update before.

    The weights part at that update, although the rank that skipped it reads them only later.
    """
    if first.kind != "weight" or not first.other or not first.peers:
        return None
    number = first.event.step - 1
    if number < 0 or first.other.event.step != first.event.step:
        return None
    peers = [run.ranks[peer] for peer in first.peers]
    steps = {rank.number: rank.steps[number] for rank in peers if number < rank.step_count}
    ours, theirs = steps[first.rank], steps[first.other.rank.number]
    if {ours.ending, theirs.ending} != UPDATE_VERBS.keys() or not ours.last or not theirs.last:
        return None
    return Divergence(
        first.rank,
        ours.last,
        CALL,
        "the update",
        values=(UPDATE_VERBS[ours.ending], UPDATE_VERBS[theirs.ending]),
        other=RankEvent(first.other.rank, theirs.last),
        side=1 if theirs.ending == StepEnding.UPDATE else 0,
        peers={peer: step.last for peer, step in steps.items() if step.last},
        unit=first.unit,
    )


def _side_names(a: int, b: int) -> tuple[str, str]:
    return f"rank {a}", f"rank {b}"


def _describe_unequal_lengths(ranks: Iterable[Rank]) -> str | None:
    by_count: dict[int, list[int]] = {}
    for rank in ranks:
        by_count.setdefault(rank.step_count, []).append(rank.number)
    if len(by_count) < 2:
        return None
    parts = [f"{counted(n, 'step')} on {span_of_ranks(numbers)}" for n, numbers in by_count.items()]
    return f"They finished {', '.join(parts)}."
