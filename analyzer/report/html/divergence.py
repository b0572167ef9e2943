"""How far replicas are apart: in all by step, and tensor by tensor."""

from collections import defaultdict
from math import inf, isnan
from typing import NamedTuple

from ...drift import drifts
from ...history import final_moments
from ...replicas import Moment
from ...run import Run
from .labels import clipped
from .series import Json, rounded, series

_MOST_COLUMNS = 120
_MOST_ROWS = 150
_KINDS = ("gradients", "weights")
# Values that differ too little to measure must still not look equal.
_SMALLEST_DISTANCE = 1e-12

Cells = dict[str, dict[int, float]]  # by tensor and column


class Divergence(NamedTuple):
    comparisons: int
    first_step: int | None  # None if all were equal
    is_deliberate: bool
    plots: Json | None


def divergence(run: Run) -> Divergence:
    moments = list(final_moments(run))
    differing = [moment for moment in moments if moment.difference]
    if not differing:
        return Divergence(len(moments), None, False, None)
    overall: dict[str, dict[int, float]] = {kind: {} for kind in _KINDS}
    for moment in moments:
        distance = _size(moment.difference.distance) if moment.difference else 0
        _keep_largest(overall[_kind(moment)], moment.step, distance)
    plots = {
        "series": [series(kind, values) for kind, values in overall.items() if values],
        "heatmap": _heatmap(moments, differing),
    }
    is_deliberate = not any(drift.unexplained for drift in drifts(run))
    return Divergence(len(moments), min(m.step for m in differing), is_deliberate, plots)


def _heatmap(moments: list[Moment], differing: list[Moment]) -> Json:
    """A column stands for `width` steps, and a cell holds the largest distance among them."""
    steps = max(moment.step for moment in moments) + 1
    width = -(-steps // _MOST_COLUMNS)
    starts = range(0, steps, width)
    has_several_models = len({moment.replicas.model for moment in moments}) > 1

    def label(moment: Moment, tensor: str) -> str:
        return f"{moment.replicas.model}: {tensor}" if has_several_models else tensor

    # Equal moments are many, so one for each column says which tensors were compared there.
    samples = {(m.replicas, m.role, m.step // width): m for m in moments}
    cells: dict[str, Cells] = {kind: defaultdict(dict) for kind in _KINDS}
    for (_, _, column), moment in samples.items():
        for tensor in moment.tensors(moment.first.rank.number):
            cells[_kind(moment)][label(moment, tensor)][column] = 0
    peaks: dict[tuple[str, int], tuple[float, int]] = {}
    for moment in differing:
        kind, column = _kind(moment), moment.step // width
        for tensor, distance in moment.difference.tensors.items():
            _keep_largest(cells[kind][label(moment, tensor)], column, _size(distance))
            peak = (_size(distance), -moment.step)
            peaks[kind, column] = max(peak, peaks.get((kind, column), peak))

    names = list({**cells["weights"], **cells["gradients"]})
    rows = _most_telling(names, cells)
    return {
        "steps": steps,
        "width": width,
        "tensors": [clipped(name) for name in rows],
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
            for kind in _KINDS
        ],
    }


def _most_telling(names: list[str], cells: dict[str, Cells]) -> list[str]:
    """Those that part first and then furthest, in the model's order."""

    def onset(name: str) -> tuple[float, float]:
        row = [cell for kind in _KINDS for cell in cells[kind][name].items() if cell[1]]
        return min(((column, -distance) for column, distance in row), default=(inf, 0))

    chosen = set(sorted(names, key=onset)[:_MOST_ROWS])
    return [name for name in names if name in chosen]


def _kind(moment: Moment) -> str:
    return "weights" if moment.is_of_weights else "gradients"


def _size(distance: float) -> float:
    """An unknown distance counts as the largest."""
    return inf if isnan(distance) else max(distance, _SMALLEST_DISTANCE)


def _keep_largest(values: dict[int, float], key: int, value: float) -> None:
    values[key] = max(value, values.get(key, 0))


def _cell(distance: float | None) -> float | None:
    """Null where nothing was compared, and -1 where the distance is unknown."""
    return None if distance is None else -1 if distance == inf else rounded(distance, 2)
