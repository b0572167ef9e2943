"""A diff: the first divergence, what it comes from, how far it goes, and how it grows."""

import math

from rich.text import Text

from ranktrace._analyzer.diff.result import DiffResult, Divergence
from ranktrace._analyzer.diff.sections import DivergenceOrigin
from ranktrace._analyzer.report.content.describe import (
    describe_compared,
    describe_divergence,
    format_number,
)
from ranktrace._analyzer.report.text.comparison_parts import (
    element_lines,
    expected_lines,
    order_lines,
    resume_lines,
    setup_lines,
)
from ranktrace._analyzer.report.text.terminal import Lines, heading, paragraph, source_lines, table
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import short_percent, span_of, span_of_ranks

_MOST_TENSORS, _MOST_STEPS, _MOST_GROUPS = 6, 12, 4
_ORIGINS = {
    DivergenceOrigin.MODEL: "the models have different parameters",
    DivergenceOrigin.INITIAL_WEIGHTS: "the runs start from different weights",
    DivergenceOrigin.CHECKPOINT: "what was loaded from a checkpoint",
    DivergenceOrigin.DATA: "different data, or different code before this call",
    DivergenceOrigin.RNG: "different random numbers",
    DivergenceOrigin.HYPERPARAMETERS: "different hyperparameters",
    DivergenceOrigin.CALLS: "the programs make different calls",
    DivergenceOrigin.COMPUTATION: "equal inputs gave a different output",
    DivergenceOrigin.COMMUNICATION: "equal inputs to a collective gave a different result",
    DivergenceOrigin.UPDATE: "equal gradients gave a different update; see the optimizer and "
    "its state",
    DivergenceOrigin.OVERWRITTEN: "something other than the optimizer changed the weights",
    DivergenceOrigin.DRIFT: "no step stands out. Training amplifies rounding in the same way, "
    "which "
    "--noise with a second good run can tell from a fault",
}


def comparison_lines(run: Run, comparison: DiffResult, *, everything: bool = False) -> Lines:
    is_many = len(comparison.ranks) > 2
    sides = span_of_ranks(comparison.ranks) if is_many else " and ".join(comparison.sides)
    tolerance = comparison.tolerance
    yield from setup_lines(comparison, everything)
    yield from resume_lines(comparison)
    if first := comparison.first:
        yield Text(f"{sides} part ways in step {first.step}", "bold red")
        yield from divergence_lines(run, comparison, first)
        yield from _explanation(comparison)
    elif stop := comparison.stop:
        yield Text(f"{stop.summary}; until then {sides} show no difference", "bold red")
        yield from paragraph(stop.detail, "  ")
        yield from source_lines(stop.run, [(line, "") for line in stop.lines])
    elif any(each.status != RunStatus.COMPLETE for each in comparison.runs):
        yield Text(f"{sides} show no difference as far as they go", "bold")
    elif comparison.resume and not comparison.measured:
        yield Text(f"{sides} are equal at the checkpoint", "bold green")
    elif comparison.growth or not tolerance.is_exact:
        within = "as far as sketches can tell" if tolerance.is_exact else "within the tolerance"
        yield Text(f"{sides} are equal {within}", "bold green")
    else:
        yield Text(f"{sides} are equal, bit for bit, in all that should be", "bold green")
    sections = [
        *order_lines(comparison, everything),
        *_growth(comparison, everything),
        *expected_lines(comparison),
    ]
    yield from sections
    if not comparison.equal or sections:
        yield Text()
    for note in comparison.notes:
        if first or not comparison.stop or note != f"{comparison.stop.summary}.":
            yield from paragraph(note)
    if not tolerance.is_exact:
        yield from paragraph(f"Allowed for: {tolerance.describe()}.", style="dim")
    if comparison.compared.total():
        yield from paragraph(f"Compared: {describe_compared(comparison)}.", style="dim")


def divergence_lines(run: Run, comparison: DiffResult, divergence: Divergence) -> Lines:
    yield from paragraph(f"First, {describe_divergence(comparison, divergence)}.", "  ")
    sites = [(frame, "") for frame in divergence.site.stack[:2]]
    yield from source_lines(comparison.run_of(divergence) or run, sites)
    if (together := divergence.tensors) and len(together.tensors) > 1:
        yield Text(
            f"  {len(together.tensors)} of the {together.compared} values read there differ:"
        )
        furthest = together.furthest_first
        rows = [[name, _cell(together.tensors[name])] for name in furthest[:_MOST_TENSORS]]
        rows += [[f"and {len(furthest) - _MOST_TENSORS} more", ""]] * (
            len(furthest) > _MOST_TENSORS
        )
        yield from table(rows, right=[1], indent="    ")


def _explanation(comparison: DiffResult) -> Lines:
    yield from element_lines(comparison)
    if sum(map(len, groups := comparison.groups)) > 2:
        shown = [span_of(group, "rank", 6) for group in groups[:_MOST_GROUPS]]
        more = [f"{len(groups) - _MOST_GROUPS} more"] * (len(groups) > _MOST_GROUPS)
        agreement = f"Alike among themselves: {'; '.join(shown + more)}."
        yield from paragraph(agreement if groups[0][1:] else "No two ranks agree.", "  ")
    if comparison.origin:
        module = comparison.module
        where = (
            f", in the module {module}" if module else ", outside all submodules" * (module == "")
        )
        yield from paragraph(f"Origin: {_ORIGINS[comparison.origin]}{where}.", "  ")
    for remark in comparison.remarks:
        yield from paragraph(remark, "  ")
    for each in comparison.later if not comparison.ranks else ():
        told = describe_divergence(comparison, each)
        yield from paragraph(f"Then in step {each.step}, {told}.", "  ", "dim")


def _growth(comparison: DiffResult, everything: bool) -> Lines:
    distances = {step: cells for step, *cells in comparison.growth}
    parted = [step for step, rates in comparison.rates.items() if rates.a != rates.b]
    if not (steps := sorted({*distances, *parted})):
        return
    count = len(steps) if everything else min(len(steps), _MOST_STEPS)
    stride = (len(steps) - 1) / max(count - 1, 1)
    first = [comparison.first.step] if comparison.first else []
    shown = {steps[round(index * stride)] for index in range(count)} | (set(first) & set(steps))
    names = [f"lr in {side}" if parted else "" for side in comparison.sides]
    rows = [
        [
            str(step),
            *map(_cell, distances.get(step, (None, None))),
            *map(format_number, comparison.rates.get(step, (None, None))),
        ]
        for step in sorted(shown)
    ]
    yield Text()
    yield Text.assemble(("How far apart", "bold"), " (estimated, relative to the larger norm)")
    top = heading("step", "gradients", "weights", *names)
    yield from table([top, *rows], right=range(5), indent="  ")


def _cell(distance: float | None) -> str:
    if distance is None:
        return "-"
    return "unknown" if math.isnan(distance) else short_percent(distance)
