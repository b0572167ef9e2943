"""Builds the data of heatmap.js: distances with a row for each tensor and a column for each step.

There is one map for gradients and one for weights, on the same rows. In a long run a column covers
several steps, and a cell holds the largest distance among them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import unknown_as_largest
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.html.series import rounded
from ranktrace._analyzer.report.json import Json

HEATMAP_KINDS = ("gradients", "weights")

_MAX_COLUMNS = 120
_MAX_ROWS = 150
_SMALLEST_DISTANCE = 1e-12  # values that differ too little to measure must still not look equal
_UNKNOWN_DISTANCE = -1  # as heatmap.js expects it
_CELL_DIGITS = 2

_Cells = dict[str, dict[int, float]]  # distances by tensor, and then by column


class ComparedTensors(NamedTuple):
    """The tensors of one kind that were compared in a step, whether or not they differ."""

    step: int
    kind: str
    names: Sequence[str]


class DifferingTensors(NamedTuple):
    """The tensors of one kind that differ in a step."""

    step: int
    kind: str
    distances: Mapping[str, float]  # by name


def steps_per_column(step_count: int) -> int:
    """Return how many steps a column must cover for a run of this length to fit."""
    return math.ceil(step_count / _MAX_COLUMNS)


def plotted_distance(distance: float) -> float:
    """Return the distance of differing values for a plot: above 0, and infinite if unknown."""
    return max(unknown_as_largest(distance), _SMALLEST_DISTANCE)


def keep_largest(values: dict[int, float], key: int, value: float) -> None:
    """Store `value` under `key`, unless a larger one is there."""
    values[key] = max(value, values.get(key, 0))


def heatmap(
    step_count: int, compared: Iterable[ComparedTensors], differing: Sequence[DifferingTensors]
) -> Json:
    """Return both maps. `compared` needs only one step of each column."""
    width = steps_per_column(step_count)
    cells: dict[str, _Cells] = {kind: defaultdict(dict) for kind in HEATMAP_KINDS}
    for step, kind, tensors in compared:
        for tensor in tensors:
            cells[kind][tensor][step // width] = 0
    for step, kind, distances in differing:
        for tensor, distance in distances.items():
            keep_largest(cells[kind][tensor], step // width, plotted_distance(distance))

    names = list(dict.fromkeys([*cells["weights"], *cells["gradients"]]))
    shown = _rows_to_show(names, cells)
    columns = range(math.ceil(step_count / width))
    maps = []
    for kind in HEATMAP_KINDS:
        rows = []
        for name in shown:
            rows.append([_cell_value(cells[kind][name].get(column)) for column in columns])
        peaks = _peak_steps([each for each in differing if each.kind == kind], width)
        targets = [peaks.get(column, column * width) for column in columns]
        maps.append({"kind": kind, "cells": rows, "targets": targets})
    return {
        "steps": step_count,
        "width": width,
        "tensors": [truncated(name) for name in shown],
        "omitted": len(names) - len(shown),
        "maps": maps,
    }


def heatmap_targets(built: Json) -> list[int]:
    """Return the steps to which clicks on the columns of a `heatmap` lead."""
    return list(chain.from_iterable(each["targets"] for each in built["maps"]))


def _peak_steps(differing: Sequence[DifferingTensors], width: int) -> dict[int, int]:
    """Return, by column, the earliest step in which a tensor has the column's largest distance."""
    peak_steps: dict[int, int] = {}
    peak_distances: dict[int, float] = {}
    for each in sorted(differing, key=lambda each: each.step):
        column = each.step // width
        distance = max(map(plotted_distance, each.distances.values()), default=0)
        if distance > peak_distances.get(column, 0):
            peak_steps[column] = each.step
            peak_distances[column] = distance
    return peak_steps


def _rows_to_show(names: list[str], cells: dict[str, _Cells]) -> list[str]:
    """Choose the tensors that differ earliest, and then by the most. They keep their order."""

    def priority(name: str) -> tuple[float, float]:
        best = (math.inf, 0.0)
        for kind in HEATMAP_KINDS:
            for column, distance in cells[kind][name].items():
                if distance:
                    best = min(best, (column, -distance))
        return best

    chosen = set(sorted(names, key=priority)[:_MAX_ROWS])
    return [name for name in names if name in chosen]


def _cell_value(distance: float | None) -> float | None:
    if distance is None:  # nothing was compared
        return None
    if distance == math.inf:
        return _UNKNOWN_DISTANCE
    return rounded(distance, _CELL_DIGITS)
