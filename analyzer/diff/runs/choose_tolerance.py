"""How strictly two runs are compared: what the user asked for, and else what they call for."""

import math
from dataclasses import dataclass, replace

from ranktrace._analyzer.compare.unsharded import RESOLUTION
from ranktrace._analyzer.diff.layouts.by_name import compare_by_name
from ranktrace._analyzer.diff.layouts.step_view import RunScope, scope_of
from ranktrace._analyzer.diff.result import PARAMETER, DiffResult
from ranktrace._analyzer.diff.runs.precision import is_smooth, precision_of
from ranktrace._analyzer.diff.setup.differences import (
    setup_differences,
    why_layouts_differ,
    why_platforms_round_differently,
)
from ranktrace._analyzer.diff.sides import is_same_run
from ranktrace._analyzer.diff.tolerance import DiffTolerance, Noise
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Role


@dataclass(frozen=True)
class ToleranceOptions:
    exact: bool = False
    rtol: float | None = None
    noise: Run | None = None  # a repeat of the first side

    def __post_init__(self) -> None:
        if self.exact + (self.rtol is not None) + (self.noise is not None) > 1:
            raise TraceError("--exact, --rtol and --noise each set the tolerance; give only one")
        if self.rtol is not None and not (math.isfinite(self.rtol) and 0 <= self.rtol < 1):
            raise TraceError(
                f"--rtol is a fraction from 0 to below 1, such as 1e-3, not {self.rtol}"
            )


def tolerance_for(
    comparison: DiffResult, ours: RunScope, theirs: RunScope, strictness: ToleranceOptions
) -> DiffTolerance:
    """Runs that are alike should give the same bits, so nothing is allowed for by default."""
    if strictness.exact or strictness.rtol == 0:
        return DiffTolerance()
    ends = {scope.ranks[end] for scope in (ours, theirs) for end in (0, -1)}
    precision = precision_of(ends)
    if strictness.rtol is not None:
        if strictness.rtol < RESOLUTION:
            comparison.notes.append(f"Sketches do not resolve distances below {RESOLUTION:g}.")
        return DiffTolerance(precision, rtol=strictness.rtol)
    because = why_layouts_differ(ours, theirs) or why_platforms_round_differently(comparison.setup)
    default = DiffTolerance(precision, because, is_smooth(ends))
    if strictness.noise is None:
        return default
    repeat = scope_of(strictness.noise, ours.ranks[0].number if ours.is_local else None)
    noise = _measure(comparison, ours, repeat, strictness.noise, precision)
    if noise is None:
        comparison.notes.append(f"{strictness.noise.path} shows no noise: it is bit for bit alike.")
        return default
    # The noise covers another layout or platform only if it was measured on that.
    setup = setup_differences((comparison.runs[1], strictness.noise), (theirs, repeat))
    is_covered = not (why_layouts_differ(theirs, repeat) or why_platforms_round_differently(setup))
    return replace(default, because="" if is_covered else because, noise=noise)


def _measure(
    comparison: DiffResult, good: RunScope, repeat: RunScope, run: Run, precision: str
) -> Noise | None:
    if is_same_run(run, comparison.runs[1]):
        raise TraceError(f"{run.path} is one of the sides; --noise needs a second good run")
    trial = DiffResult((comparison.sides[0], str(run.path)))
    noise = compare_by_name(trial, good, repeat, DiffTolerance(precision, "it is a repeat"))
    if not trial.compared["weight"] + trial.compared["gradient"]:
        raise TraceError(f"{' and '.join(trial.sides)} have no step in common to measure noise on")
    given = {
        PARAMETER: "parameters",
        Role.WEIGHT: "initial weights",
        Role.SAMPLE: "data",
        Role.HYPERPARAMETER: "hyperparameters",
    }
    for each in sorted(trial.divergences, key=lambda each: each.order):
        if each.role in given and (each.role != Role.WEIGHT or each.step == 0):
            raise TraceError(
                f"{run.path} is no repeat of {trial.sides[0]}: it has other {given[each.role]} in "
                f"step {each.step}. For such runs, use `trace check --against`"
            )
    if len(noise.weights) < good.step_count:
        comparison.notes.append(f"The noise is known only up to step {len(noise.weights) - 1}.")
    return noise if trial.growth else None
