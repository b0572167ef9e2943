"""Builds the report's plots of how far replicas, or a run and a good run, are apart.

Each pair of plots has a chart of the overall distance by step, and a heatmap of each tensor's.
"""

from itertools import chain
from typing import NamedTuple

from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.distributed.replicas.drift import final_sync_points, replica_drifts
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.report.html.heatmap import (
    HEATMAP_KINDS,
    ComparedTensors,
    DifferingTensors,
    heatmap,
    keep_largest,
    plotted_distance,
    steps_per_column,
)
from ranktrace._analyzer.report.html.series import series
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.run import Run

_DistancesByKind = dict[str, dict[int, float]]  # by "gradients" or "weights", and then by step


class ReplicaDistances(NamedTuple):
    """What the report says about the ranks that hold copies of the same parameters."""

    comparisons: int  # how often replicas were compared
    first_step: int | None  # in which they differ; None if they were always equal
    is_deliberate: bool  # the program lets them differ for a while, as local SGD does
    plots: Json | None


def between_replicas(run: Run) -> ReplicaDistances:
    """Return how far the replicas within `run` are apart."""
    points = list(final_sync_points(run))
    differing = [point for point in points if point.difference]
    if not differing:
        return ReplicaDistances(len(points), first_step=None, is_deliberate=False, plots=None)
    overall: _DistancesByKind = {kind: {} for kind in HEATMAP_KINDS}
    for point in points:
        distance = plotted_distance(point.difference.distance) if point.difference else 0
        keep_largest(overall[_kind_of(point)], point.step, distance)
    return ReplicaDistances(
        len(points),
        first_step=min(point.step for point in differing),
        is_deliberate=not any(drift.unexplained for drift in replica_drifts(run)),
        plots=_plots(overall, _replica_heatmap(points, differing)),
    )


def between_runs(diff: DiffResult) -> Json | None:
    """Return the plots for a diff of two runs, or None if no weight or gradient differs.

    Only tensors that differ at some time have a row in the heatmap.
    """
    differing = []
    for divergence in diff.divergences:
        kind = f"{divergence.kind}s"
        if divergence.tensors and kind in HEATMAP_KINDS:
            differing.append(DifferingTensors(divergence.step, kind, divergence.tensors.tensors))
    if not differing:
        return None

    run_a, run_b = diff.runs
    start = diff.resume.step if diff.resume else 0
    common_steps = range(start, min(run_a.step_count, start + run_b.step_count))
    overall = {kind: dict.fromkeys(common_steps, 0.0) for kind in HEATMAP_KINDS}
    for growth in diff.growth:
        if growth.gradients is not None:
            overall["gradients"][growth.step] = plotted_distance(growth.gradients)
        if growth.weights is not None:
            overall["weights"][growth.step] = plotted_distance(growth.weights)

    step_count = max(common_steps.stop, *(each.step + 1 for each in differing))
    names = list(dict.fromkeys(chain.from_iterable(each.distances for each in differing)))
    compared = []
    for step in (*common_steps[:: steps_per_column(step_count)], *common_steps[-1:]):
        compared += [ComparedTensors(step, kind, names) for kind in HEATMAP_KINDS]
    return _plots(overall, heatmap(step_count, compared, differing))


def _plots(overall: _DistancesByKind, tensor_heatmap: Json) -> Json:
    lines = [series(kind, values) for kind, values in overall.items() if values]
    return {"series": lines, "heatmap": tensor_heatmap}


def _replica_heatmap(points: list[SyncPoint], differing_points: list[SyncPoint]) -> Json:
    step_count = max(point.step for point in points) + 1
    has_several_models = len({point.replicas.model for point in points}) > 1

    def label(point: SyncPoint, tensor: str) -> str:
        return f"{point.replicas.model}: {tensor}" if has_several_models else tensor

    # Points without a difference are many, so one for each column says what was compared there.
    width = steps_per_column(step_count)
    one_per_column = {(point.replicas, point.role, point.step // width): point for point in points}
    compared = []
    for point in one_per_column.values():
        names = [label(point, name) for name in point.tensors(point.first.rank.number)]
        compared.append(ComparedTensors(point.step, _kind_of(point), names))
    differing = []
    for point in differing_points:
        distances = {label(point, name): each for name, each in point.difference.tensors.items()}
        differing.append(DifferingTensors(point.step, _kind_of(point), distances))
    return heatmap(step_count, compared, differing)


def _kind_of(point: SyncPoint) -> str:
    return "weights" if point.is_of_weights else "gradients"
