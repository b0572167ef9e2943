"""Two runs: decides how they can be compared, and does that."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ranktrace._analyzer.compare.align import hunks
from ranktrace._analyzer.diff.explain.abnormal_end import stop_of
from ranktrace._analyzer.diff.explain.first_tensor import look_closer
from ranktrace._analyzer.diff.explain.origin import date_by_order, find_origin
from ranktrace._analyzer.diff.layouts.by_name import compare_by_name
from ranktrace._analyzer.diff.layouts.step_view import RunScope, scope_of
from ranktrace._analyzer.diff.plain_values import compare_plain_batch
from ranktrace._analyzer.diff.result import CHECKPOINT, DiffResult, Divergence
from ranktrace._analyzer.diff.resume.restored_state import restoration
from ranktrace._analyzer.diff.resume.resume_point import (
    ResumePoint,
    checkpoint_of,
    find_resume_point,
)
from ranktrace._analyzer.diff.runs.by_call import common_kinds, common_steps, compare_pair
from ranktrace._analyzer.diff.runs.choose_tolerance import ToleranceOptions, tolerance_for
from ranktrace._analyzer.diff.runs.filters import (
    beyond_tolerance,
    leading_to,
    without_idle_generators,
    without_idle_payloads,
)
from ranktrace._analyzer.diff.sampling.eligibility import pairs_to_read
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.diff.sections import ResumeSummary
from ranktrace._analyzer.diff.setup.differences import (
    deals_samples_differently,
    setup_differences,
    why_layouts_differ,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.wrapper_names import are_named_differently
from ranktrace._analyzer.words import counted, some_of, span_of_ranks
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.errors import TraceError

# The set-up has their values in step 0, which for a resumed run are those of a later step.
_SCHEDULED = ("lr", "momentum", "betas")


class _Sides(NamedTuple):
    ours: RunScope
    theirs: RunScope

    @property
    def pairs(self) -> list[tuple[Rank, Rank]]:
        if self.ours.is_local:
            return [(self.ours.ranks[0], self.theirs.ranks[0])]
        theirs = {rank.number: rank for rank in self.theirs.ranks}
        return [(rank, theirs[rank.number]) for rank in self.ours.ranks if rank.number in theirs]

    @property
    def ranks(self) -> dict[int, Rank]:
        return {rank.number: rank for rank in self.ours.ranks}


def diff_runs(
    ours: Run,
    theirs: Run,
    ranks: tuple[int, int] | None = None,
    strictness: ToleranceOptions | None = None,
    executor: Executor | None = None,
) -> DiffResult:
    """All ranks, or only the given rank of each. A resumed run becomes the second side."""
    (a, b), strictness = ranks or (None, None), strictness or ToleranceOptions()
    pairs = pairs_to_read(ours, theirs, strictness, executor) if executor and not ranks else None
    if executor and ranks and (is_large(ours) or is_large(theirs)):
        ours, theirs = partial_run(ours, ranks[:1]), partial_run(theirs, ranks[1:])
    sides = _Sides(*map(scope_of, pairs.read if pairs else (ours, theirs), (a, b)))
    ours, theirs = pairs.wholes if pairs else (ours, theirs)
    if not (link := find_resume_point(*sides)) and (
        link := find_resume_point(sides.theirs, sides.ours)
    ):
        (ours, a), (theirs, b), sides = (theirs, b), (ours, a), _Sides(*reversed(sides))
    comparison = DiffResult((_label(ours, a, theirs), _label(theirs, b, ours)), runs=(ours, theirs))
    comparison.setup = setup_differences((ours, theirs), sides)
    layouts = why_layouts_differ(*sides)
    comparison.tolerance = tolerance_for(comparison, *sides, strictness)
    is_exact = comparison.tolerance.is_exact
    is_split = bool(layouts) or (not is_exact and deals_samples_differently(*sides))
    if link:
        sides = _compare_resumed(comparison, sides, link)
    elif is_split or are_named_differently(sides.ours.ranks[0], sides.theirs.ranks[0]):
        compare_by_name(comparison, *sides, comparison.tolerance)
    else:
        _compare_alike(comparison, sides, pairs.times if pairs else {})
    _require_something(comparison, (ours, theirs), is_split)
    look_closer(comparison, sides.ranks)
    find_origin(comparison, *sides, is_split=is_split)
    if pairs:
        if comparison.growth and not pairs.is_measured:
            measured = span_of_ranks(sides.ranks)
            comparison.notes.append(f"How far apart they are is measured on {measured} only.")
        sides = _Sides(scope_of(ours, None), scope_of(theirs, None))
    for run, side in zip(comparison.runs, comparison.sides, strict=True):
        if stop := stop_of(run, side):
            comparison.stops.append(stop)
    comparison.notes += _shortfalls(comparison, sides, is_resumed=bool(link))
    return comparison


@gc_paused()
def _compare_alike(comparison: DiffResult, sides: _Sides, times: Mapping[int, int]) -> None:
    """Each rank does what its namesake does, so every call has a counterpart."""
    calls, tolerance, ranks = DiffResult(comparison.sides), comparison.tolerance, sides.ranks
    for pair in sides.pairs:
        with calls.within(None, times.get(pair[0].number, 1)):
            compare_pair(calls, *pair)
    found, idle = without_idle_payloads(calls.divergences, ranks)
    if found and not tolerance.is_exact:
        compare_by_name(comparison, *sides, tolerance)
        found = [*comparison.divergences, *beyond_tolerance(found, ranks, tolerance)]
    comparison.compared = calls.compared
    comparison.divergences = without_idle_generators(found, ranks, keep_harmless=tolerance.is_exact)
    compare_plain_batch(comparison, ranks)
    if idle:
        comparison.notes.append(
            f"Not counted: what went through {some_of(sorted({each.name for each in idle}))} "
            f"differs from step {min(each.step for each in idle)}, with no effect on the training."
        )
    if not tolerance.is_exact and (first := comparison.first):
        comparison.divergences += leading_to(first, calls.divergences, ranks, tolerance)
    first = comparison.first
    for a, b in [pair for pair in sides.pairs if not first or pair[0].number == first.rank][:1]:
        comparison.order = hunks(a, b, common_kinds(a, b), common_steps(a, b))
        date_by_order(comparison, a, b)


def _compare_resumed(comparison: DiffResult, sides: _Sides, link: ResumePoint) -> _Sides:
    earlier, later = sides
    parts = restoration(link, earlier, later, comparison.tolerance.limit(0))
    comparison.resume = ResumeSummary(link.step + 1, checkpoint_of(later.ranks[0]), parts)
    comparison.compared["weight"] += len(link.gaps)
    comparison.setup = [each for each in comparison.setup if not each.name.endswith(_SCHEDULED)]
    rank = earlier.ranks[0]
    update = rank.steps[min(link.step, rank.step_count - 1)].last
    for part in (part for part in parts if part.restored is False and update):
        assert update is not None
        values = ("", part.detail)
        comparison.divergences.append(
            Divergence(
                *(rank.number, update, CHECKPOINT, part.name, math.nan, None, values),
                other=link.load,
                side=1 if link.load else 0,
                dated=link.step + 1,
            )
        )
    sides = _Sides(earlier._replace(start=link.step + 1), later)
    if sides.ours.step_count > 0:
        compare_by_name(comparison, *sides, comparison.tolerance)
    return sides


def _require_something(comparison: DiffResult, runs: Iterable[Run], is_split: bool) -> None:
    """Across layouts, equal batches and hyperparameters alone say nothing."""
    compared = comparison.compared
    has_compared = compared["weight"] + compared["gradient"] if is_split else compared.total()
    if has_compared or comparison.divergences:
        return
    causes = [
        f"{run.path} has no trace of {span_of_ranks(run.missing_ranks)}"
        for run in runs
        if run.missing_ranks
    ]
    causes += [f"{run.path} finished no step" for run in runs if not run.step_count]
    causes += [note[0].lower() + note[1:].rstrip(".") for note in comparison.notes]
    cause = f": {causes[0]}" if causes else ""
    raise TraceError(
        f"{' and '.join(comparison.sides)} have no step and no tensor in common{cause}"
    )


def _shortfalls(comparison: DiffResult, sides: _Sides, *, is_resumed: bool) -> Iterable[str]:
    ours, theirs = comparison.runs
    for run, scope, side in zip(comparison.runs, sides, comparison.sides, strict=True):
        if not scope.is_complete:
            yield f"{side} has no trace of {span_of_ranks(run.missing_ranks)}."
        if stop := next((each for each in comparison.stops if each.side == side), None):
            yield f"{stop.summary}."
        elif run.status != RunStatus.COMPLETE:
            ending = {RunStatus.RUNNING: "is still running", RunStatus.KILLED: "was killed"}
            yield f"{side} {ending.get(run.status, 'crashed')} in step {run.step_count}."
    if is_resumed and sides.ours.step_count <= 0:
        yield f"{comparison.sides[0]} ends at the checkpoint, so no step can be compared."
    elif not is_resumed and ours.step_count != theirs.step_count:
        yield (
            f"The runs have {ours.step_count} and {counted(theirs.step_count, 'step')}. "
            "Only those that both have are compared."
        )


def _label(run: Run, rank: int | None, other: Run) -> str:
    name = str(run.path) if rank is None else f"{run.path}/rank{rank}"
    is_restart = run.path == other.path and run.attempt != other.attempt
    return f"{name} (attempt {run.attempt})" if is_restart else name
