"""A diff: the first divergence, how far it goes, and how it grows."""

import math

from rich.text import Text

from ...diff.comparison import Comparison, Divergence
from ...run import Run
from ...words import percent
from ..describe import describe_compared, describe_divergence
from .terminal import Lines, heading, paragraph, source_lines, table

_MOST_TENSORS, _MOST_STEPS = 6, 12


def comparison_lines(run: Run, comparison: Comparison) -> Lines:
    sides = " and ".join(comparison.sides)
    if first := comparison.first:
        yield Text(f"{sides} part ways in step {first.step}", "bold red")
        yield from divergence_lines(run, comparison, first)
        yield from _growth(comparison)
        yield Text()
    else:
        yield Text(f"{sides} are equal, bit for bit, in all that should be", "bold green")
    for note in comparison.notes:
        yield from paragraph(note)
    if comparison.compared.total():
        yield from paragraph(f"Compared: {describe_compared(comparison)}.", style="dim")


def divergence_lines(run: Run, comparison: Comparison, divergence: Divergence) -> Lines:
    yield from paragraph(f"First, {describe_divergence(comparison, divergence)}.", "  ")
    yield from source_lines(run, [(frame, "") for frame in divergence.event.stack[:2]])
    if (together := divergence.tensors) and len(together.tensors) > 1:
        yield Text(
            f"  {len(together.tensors)} of the {together.compared} values read there differ:"
        )
        furthest = sorted(together.tensors.items(), key=lambda item: -item[1])
        rows = [[name, _cell(distance)] for name, distance in furthest[:_MOST_TENSORS]]
        rows += [[f"and {len(furthest) - _MOST_TENSORS} more", ""]] * (
            len(furthest) > _MOST_TENSORS
        )
        yield from table(rows, right=[1], indent="    ")


def _growth(comparison: Comparison) -> Lines:
    if not (growth := comparison.growth):
        return
    stride = max((len(growth) - 1) / (_MOST_STEPS - 1), 1)
    shown = [growth[round(index * stride)] for index in range(min(len(growth), _MOST_STEPS))]
    rows = [[str(step), _cell(gradients), _cell(weights)] for step, gradients, weights in shown]
    yield Text()
    yield Text.assemble(("How far apart", "bold"), " (estimated, relative to the larger norm)")
    yield from table([heading("step", "gradients", "weights"), *rows], right=range(3), indent="  ")


def _cell(distance: float | None) -> str:
    if distance is None:
        return "-"
    return (
        "unknown" if math.isnan(distance) else "<0.0001%" if distance < 1e-6 else percent(distance)
    )
