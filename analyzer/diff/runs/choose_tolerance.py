"""Chooses the tolerance between two runs: the user's, or else the one that their set-up needs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ranktrace._analyzer.compare.divergence import PARAMETER, collect, in_execution_order
from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.diff.layouts.by_name import NamedComparison, compare_by_name
from ranktrace._analyzer.diff.layouts.step_view import RunScope, scope_of
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.runs.precision import coarsest_precision, is_smooth
from ranktrace._analyzer.diff.setup.differences import (
    setup_differences,
    why_platforms_round_differently,
)
from ranktrace._analyzer.diff.setup.layout import why_layouts_differ
from ranktrace._analyzer.diff.sides import is_same_run
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Role

# What a run given with `--noise` must share with the first side, by the role in which it differs.
_SHARED_BY_A_REPEAT = {
    PARAMETER: "parameters",
    Role.WEIGHT: "initial weights",
    Role.SAMPLE: "data",
    Role.HYPERPARAMETER: "hyperparameters",
}


@dataclass(frozen=True)
class ToleranceOptions:
    """The user's `--exact`, `--rtol` and `--noise`. Raises TraceError if they make no sense."""

    exact: bool = False
    rtol: float | None = None
    noise: Run | None = None  # a repeat of the first side

    def __post_init__(self) -> None:
        given = [self.exact, self.rtol is not None, self.noise is not None]
        if sum(given) > 1:
            raise TraceError("--exact, --rtol and --noise each set the tolerance; give only one")
        if self.rtol is not None and not (math.isfinite(self.rtol) and 0 <= self.rtol < 1):
            raise TraceError(
                f"--rtol is a fraction from 0 to below 1, such as 1e-3, not {self.rtol}"
            )


class ChosenTolerance(NamedTuple):
    """A tolerance, with what the user should know about its limits."""

    tolerance: DiffTolerance
    notes: list[str]


def choose_tolerance(
    result: DiffResult, ours: RunScope, theirs: RunScope, options: ToleranceOptions
) -> ChosenTolerance:
    """Choose the tolerance for a diff whose sides, runs and set-up are in `result`.

    Runs with the same layout and platform should give the same bits, so by default nothing is
    allowed for between them.
    """
    if options.exact or options.rtol == 0:
        return ChosenTolerance(DiffTolerance(), [])
    # The first and the last stage of a pipeline may compute differently.
    ranks = {ours.ranks[0], ours.ranks[-1], theirs.ranks[0], theirs.ranks[-1]}
    precision = coarsest_precision(ranks)
    if options.rtol is not None:
        notes = []
        if options.rtol < SKETCH_RESOLUTION:
            notes.append(f"Sketches do not resolve distances below {SKETCH_RESOLUTION:g}.")
        return ChosenTolerance(DiffTolerance(precision, rtol=options.rtol), notes)

    because = why_layouts_differ(ours, theirs) or why_platforms_round_differently(result.setup)
    default = DiffTolerance(precision, because, is_smooth(ranks))
    if options.noise is None:
        return ChosenTolerance(default, [])
    return _with_noise(default, result, ours, theirs, options.noise)


def _with_noise(
    default: DiffTolerance, result: DiffResult, ours: RunScope, theirs: RunScope, repeat_run: Run
) -> ChosenTolerance:
    """Add to the default the noise between our run and its repeat."""
    repeat = scope_of(repeat_run, ours.ranks[0].number if ours.is_one_rank else None)
    their_run = result.runs[1]
    if is_same_run(repeat_run, their_run):
        raise TraceError(f"{repeat_run.path} is one of the sides; --noise needs a second good run")
    sides = (result.sides[0], str(repeat_run.path))
    trial = compare_by_name(ours, repeat, DiffTolerance(default.precision, "it is a repeat"), sides)
    _require_repeat(trial, sides)

    notes = []
    measured_steps = len(trial.noise.weights)
    if measured_steps < ours.step_count:
        notes.append(f"The noise is known only up to step {measured_steps - 1}.")
    if all(row.gradients is None and row.weights is None for row in trial.distances):
        notes.append(f"{repeat_run.path} shows no noise: it is bit for bit alike.")
        return ChosenTolerance(default, notes)

    # The noise covers another layout or platform only if it was measured on that.
    setup = setup_differences((their_run, repeat_run), (theirs, repeat))
    is_covered = not (why_layouts_differ(theirs, repeat) or why_platforms_round_differently(setup))
    because = "" if is_covered else default.because
    return ChosenTolerance(replace(default, because=because, noise=trial.noise), notes)


def _require_repeat(trial: NamedComparison, sides: tuple[str, str]) -> None:
    """Raise TraceError unless the second side was given the same as the first."""
    outcome = collect(trial.observations)
    if not outcome.compared["weight"] + outcome.compared["gradient"]:
        raise TraceError(f"{' and '.join(sides)} have no step in common to measure noise on")
    for each in in_execution_order(outcome.divergences):
        is_trained_weight = each.role == Role.WEIGHT and each.step > 0
        if each.role in _SHARED_BY_A_REPEAT and not is_trained_weight:
            raise TraceError(
                f"{sides[1]} is no repeat of {sides[0]}: it has other "
                f"{_SHARED_BY_A_REPEAT[each.role]} in step {each.step}. For such runs, use "
                "`trace check --against`"
            )
