"""Distances, tensor by step, in a bounded number of cells."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import unknown_as_largest
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.html.series import rounded
from ranktrace._analyzer.report.json import Json

KINDS = ("gradients", "weights")

_MOST_COLUMNS = 120
_MOST_ROWS = 150
# Values that differ too little to measure must still not look equal.
_SMALLEST_DISTANCE = 1e-12

Cells = dict[str, dict[int, float]]  # by tensor and column


class StepDistances(NamedTuple):
    step: int
    kind: str
    distances: Mapping[str, float]  # of the tensors that differ


def column_width(steps: int) -> int:
    return -(-steps // _MOST_COLUMNS)


def heatmap(
    steps: int,
    compared: Iterable[tuple[int, str, Iterable[str]]],
    differing: Sequence[StepDistances],
) -> Json:
    """A cell holds the largest distance of its column's steps.

    `compared` gives a step, a kind and its tensors, at least once for each column.
    """
    width = column_width(steps)
    starts = range(0, steps, width)
    cells: dict[str, Cells] = {kind: defaultdict(dict) for kind in KINDS}
    for step, kind, tensors in compared:
        for tensor in tensors:
            cells[kind][tensor][step // width] = 0
    peaks: dict[tuple[str, int], tuple[float, int]] = {}
    for step, kind, distances in differing:
        column = step // width
        for tensor, distance in distances.items():
            keep_largest(cells[kind][tensor], column, size(distance))
            peak = (size(distance), -step)
            peaks[kind, column] = max(peak, peaks.get((kind, column), peak))

    names = list({**cells["weights"], **cells["gradients"]})
    rows = _most_telling(names, cells)
    return {
        "steps": steps,
        "width": width,
        "tensors": [truncated(name) for name in rows],
        "omitted": len(names) - len(rows),
        "maps": [
            {
                "kind": kind,
                "cells": [
                    [_cell(cells[kind][name].get(column)) for column in range(len(starts))]
                    for name in rows
                ],
                "targets": [
                    -peaks[kind, column][1] if (kind, column) in peaks else start
                    for column, start in enumerate(starts)
                ],
            }
            for kind in KINDS
        ],
    }


def _most_telling(names: list[str], cells: dict[str, Cells]) -> list[str]:
    """Those that part first and then furthest, in the model's order."""

    def onset(name: str) -> tuple[float, float]:
        row = [cell for kind in KINDS for cell in cells[kind][name].items() if cell[1]]
        return min(((column, -distance) for column, distance in row), default=(inf, 0))

    chosen = set(sorted(names, key=onset)[:_MOST_ROWS])
    return [name for name in names if name in chosen]


def size(distance: float) -> float:
    return max(unknown_as_largest(distance), _SMALLEST_DISTANCE)


def keep_largest(values: dict[int, float], key: int, value: float) -> None:
    values[key] = max(value, values.get(key, 0))


def _cell(distance: float | None) -> float | None:
    """Null where nothing was compared, and -1 where the distance is unknown."""
    return None if distance is None else -1 if distance == inf else rounded(distance, 2)
