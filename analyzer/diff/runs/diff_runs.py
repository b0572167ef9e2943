"""Compares two runs: chooses the method, runs it, and puts the result together.

There are three methods. Runs in which each rank does what its namesake does are compared call by
call. Runs that divide the work differently are compared by the names of whole tensors. A run that
resumes the other is checked for what it restored, and then compared by name.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ranktrace._analyzer.compare.divergence import (
    CHECKPOINT,
    Divergence,
    ValuesCompared,
    collect,
    first_divergence,
)
from ranktrace._analyzer.diff.call_order import call_hunks, common_kinds
from ranktrace._analyzer.diff.explain.abnormal_end import abnormal_end
from ranktrace._analyzer.diff.explain.first_tensor import inspect_first_tensor
from ranktrace._analyzer.diff.explain.origin import compare_learning_rates, explain_origin
from ranktrace._analyzer.diff.layouts.by_name import compare_by_name
from ranktrace._analyzer.diff.layouts.step_view import RunScope, scope_of
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.resume.restored_state import check_restored_state
from ranktrace._analyzer.diff.resume.resume_point import (
    ResumePoint,
    checkpoint_name,
    find_resume_point,
)
from ranktrace._analyzer.diff.runs.by_call import (
    common_steps,
    compare_by_call,
    compare_plain_batch,
    moved_call_before,
    rank_pairs,
)
from ranktrace._analyzer.diff.runs.choose_tolerance import ToleranceOptions, choose_tolerance
from ranktrace._analyzer.diff.runs.filters import (
    beyond_tolerance,
    locating_divergences,
    split_off_incidental_payloads,
    without_unused_generators,
)
from ranktrace._analyzer.diff.sampling.eligibility import pairs_to_read
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.diff.sections import RestoredState, ResumeSummary
from ranktrace._analyzer.diff.setup.differences import setup_differences
from ranktrace._analyzer.diff.setup.layout import deals_samples_differently, why_layouts_differ
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.wrapper_names import are_named_differently
from ranktrace._analyzer.words import counted, some_of, span_of_ranks
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.errors import TraceError

# The set-up has the values of these in step 0, which for a resumed run are those of a later step.
_SCHEDULED_HYPERPARAMETERS = ("lr", "momentum", "betas")
_ENDINGS = {RunStatus.RUNNING: "is still running", RunStatus.KILLED: "was killed"}


def diff_runs(
    our_run: Run,
    their_run: Run,
    ranks: tuple[int, int] | None = None,
    options: ToleranceOptions | None = None,
    executor: Executor | None = None,
) -> DiffResult:
    """Compare two runs, or only the given rank of each. A resumed run becomes the second side."""
    options = options or ToleranceOptions()
    our_rank, their_rank = ranks or (None, None)
    sample = None
    if executor and not ranks:
        sample = pairs_to_read(our_run, their_run, options, executor)
    elif executor and ranks and (is_large(our_run) or is_large(their_run)):
        our_run, their_run = partial_run(our_run, ranks[:1]), partial_run(their_run, ranks[1:])
    runs = sample.wholes if sample else (our_run, their_run)
    read = sample.read if sample else runs
    ours, theirs = scope_of(read[0], our_rank), scope_of(read[1], their_rank)
    sides = _side_name(runs[0], our_rank, runs[1]), _side_name(runs[1], their_rank, runs[0])

    resume_point = find_resume_point(ours, theirs)
    if resume_point is None:
        resume_point = find_resume_point(theirs, ours)
        if resume_point:
            ours, theirs = theirs, ours
            runs, sides = (runs[1], runs[0]), (sides[1], sides[0])

    # The result begins with what is known before any value is compared. Each stage adds to a copy.
    result = DiffResult(sides, runs=runs, setup=setup_differences(runs, (ours, theirs)))
    tolerance, notes = choose_tolerance(result, ours, theirs, options)
    result = replace(result, tolerance=tolerance, notes=notes)
    result = _compare(result, ours, theirs, resume_point, sample.times if sample else {})
    if resume_point:
        ours = ours._replace(start=resume_point.step + 1)

    if sample:
        if result.growth and not sample.is_measured:
            measured = span_of_ranks([rank.number for rank in ours.ranks])
            note = f"How far apart they are is measured on {measured} only."
            result = replace(result, notes=[*result.notes, note])
        ours, theirs = scope_of(runs[0], None), scope_of(runs[1], None)
    ends = [abnormal_end(run, side) for run, side in zip(runs, sides, strict=True)]
    result = replace(result, stops=[end for end in ends if end])
    return replace(result, notes=[*result.notes, *_notes_on_coverage(result, ours, theirs)])


def _compare(
    result: DiffResult,
    ours: RunScope,
    theirs: RunScope,
    resume_point: ResumePoint | None,
    times: Mapping[int, int],
) -> DiffResult:
    """Compare the values by the method that fits the runs, and explain the first divergence."""
    is_split = bool(why_layouts_differ(ours, theirs))
    if not is_split and not result.tolerance.is_exact:
        is_split = deals_samples_differently(ours, theirs)

    if resume_point:
        result = _compare_resumed(result, ours, theirs, resume_point)
        ours = ours._replace(start=resume_point.step + 1)
    elif is_split or are_named_differently(ours.ranks[0], theirs.ranks[0]):
        result = _compare_layouts(result, ours, theirs)
    else:
        with gc_paused():
            result = _compare_alike(result, ours, theirs, times)
    _require_something_compared(result, is_split=is_split)
    return _explain(result, ours, theirs, is_split=is_split)


def _compare_layouts(result: DiffResult, ours: RunScope, theirs: RunScope) -> DiffResult:
    by_name = compare_by_name(ours, theirs, result.tolerance, result.sides)
    divergences, compared, notes = collect(by_name.observations)
    return replace(
        result,
        divergences=divergences,
        compared=compared,
        notes=result.notes + notes,
        measured=by_name.distances,
    )


def _compare_alike(
    result: DiffResult, ours: RunScope, theirs: RunScope, times: Mapping[int, int]
) -> DiffResult:
    """Compare call by call. `times` says for how many ranks of a large run each rank stands."""
    tolerance = result.tolerance
    pairs = rank_pairs(ours, theirs)
    by_call = collect(compare_by_call(pairs, times))
    divergences, incidental = split_off_incidental_payloads(by_call.divergences, ours)
    if divergences and not tolerance.is_exact:
        # Gradients, weights and hyperparameters are held against the tolerance by name.
        result = _compare_layouts(result, ours, theirs)
        divergences = [*result.divergences, *beyond_tolerance(divergences, ours, tolerance)]
    divergences = without_unused_generators(divergences, ours, keep_harmless=tolerance.is_exact)

    compared = Counter(by_call.compared)
    if first := first_divergence(divergences):
        in_batch = collect(compare_plain_batch(first, ours.rank(first.rank)))
        divergences += in_batch.divergences
        compared.update(in_batch.compared)
    if not tolerance.is_exact and (first := first_divergence(divergences)):
        divergences += locating_divergences(first.step, by_call.divergences, ours, tolerance)

    # The order of calls is shown for the rank of the first divergence, or else for the lowest.
    first = first_divergence(divergences)
    shown = [pair for pair in pairs if first is None or pair[0].number == first.rank]
    hunks = []
    if shown:
        a, b = shown[0]
        hunks = call_hunks(a, b, common_kinds(a, b), common_steps(a, b))
        if first and (moved := moved_call_before(first, hunks, b)):
            divergences.append(moved)

    notes = list(result.notes)
    if incidental:
        names = some_of(sorted({divergence.name for divergence in incidental}))
        step = min(divergence.step for divergence in incidental)
        notes.append(
            f"Not counted: what went through {names} differs from step {step}, with no effect on "
            "the training."
        )
    return replace(result, divergences=divergences, compared=compared, notes=notes, order=hunks)


def _compare_resumed(
    result: DiffResult, earlier: RunScope, later: RunScope, point: ResumePoint
) -> DiffResult:
    """Check what the later run restored, and compare the steps that both made from there."""
    states = check_restored_state(point, earlier, later, result.tolerance.limit(0))
    unrestored = list(_unrestored(states, earlier.ranks[0], point))
    observations = [ValuesCompared("weight", len(point.gaps))]
    rest = earlier._replace(start=point.step + 1)
    by_name = None
    if rest.step_count > 0:
        by_name = compare_by_name(rest, later, result.tolerance, result.sides, known=unrestored)
    outcome = collect(chain(observations, unrestored, by_name.observations if by_name else []))
    return replace(
        result,
        divergences=outcome.divergences,
        compared=outcome.compared,
        notes=result.notes + outcome.notes,
        measured=by_name.distances if by_name else [],
        setup=[each for each in result.setup if not each.name.endswith(_SCHEDULED_HYPERPARAMETERS)],
        resume=ResumeSummary(point.step + 1, checkpoint_name(later.ranks[0]), states),
    )


def _unrestored(
    states: Sequence[RestoredState], earlier: Rank, point: ResumePoint
) -> Iterator[Divergence]:
    """Yield a divergence for each part of the state that is known not to have been restored."""
    last_update = earlier.steps[min(point.step, earlier.step_count - 1)].last
    if last_update is None:
        return
    for state in states:
        if state.restored is False:
            yield Divergence(
                earlier.number,
                last_update,
                CHECKPOINT,
                state.name,
                values=("", state.detail),
                other=point.load,
                side=1 if point.load else 0,
                step_override=point.step + 1,
            )


def _explain(result: DiffResult, ours: RunScope, theirs: RunScope, *, is_split: bool) -> DiffResult:
    """Add what is known about the first divergence, and the learning rates if they differ."""
    first = result.first
    if first is None:
        return result
    explanation = inspect_first_tensor(first, ours.rank(first.rank), result.tolerance, result.sides)
    if any(divergence.kind == "hyperparameter" for divergence in result.divergences):
        rates, remarks = compare_learning_rates(ours, theirs, result.sides)
        result = replace(result, rates=rates)
        explanation = replace(explanation, remarks=explanation.remarks + remarks)
    return replace(result, explanation=explain_origin(explanation, result, ours, is_split=is_split))


def _require_something_compared(result: DiffResult, *, is_split: bool) -> None:
    """Raise TraceError rather than call two runs equal in nothing."""
    if is_split:  # across layouts, equal batches and hyperparameters alone say nothing
        count = result.compared["weight"] + result.compared["gradient"]
    else:
        count = result.compared.total()
    if count or result.divergences:
        return
    causes = []
    for run in result.runs:
        if run.missing_ranks:
            causes.append(f"{run.path} has no trace of {span_of_ranks(run.missing_ranks)}")
    causes += [f"{run.path} finished no step" for run in result.runs if not run.step_count]
    causes += [note[0].lower() + note[1:].rstrip(".") for note in result.notes]
    cause = f": {causes[0]}" if causes else ""
    raise TraceError(f"{' and '.join(result.sides)} have no step and no tensor in common{cause}")


def _notes_on_coverage(result: DiffResult, ours: RunScope, theirs: RunScope) -> Iterator[str]:
    """Say which ranks and steps could not be compared, because a side lacks them."""
    for run, scope, side in zip(result.runs, (ours, theirs), result.sides, strict=True):
        if not scope.is_complete:
            yield f"{side} has no trace of {span_of_ranks(run.missing_ranks)}."
        if stops := [stop for stop in result.stops if stop.side == side]:
            yield f"{stops[0].summary}."
        elif run.status != RunStatus.COMPLETE:
            yield f"{side} {_ENDINGS.get(run.status, 'crashed')} in step {run.step_count}."
    our_run, their_run = result.runs
    if result.resume:
        if ours.step_count <= 0:
            yield f"{result.sides[0]} ends at the checkpoint, so no step can be compared."
    elif our_run.step_count != their_run.step_count:
        yield (
            f"The runs have {our_run.step_count} and {counted(their_run.step_count, 'step')}. "
            "Only those that both have are compared."
        )


def _side_name(run: Run, rank: int | None, other: Run) -> str:
    name = str(run.path) if rank is None else f"{run.path}/rank{rank}"
    is_restart = run.path == other.path and run.attempt != other.attempt
    return f"{name} (attempt {run.attempt})" if is_restart else name
