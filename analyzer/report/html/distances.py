"""How far replicas, or two runs, are apart: in all by step, and tensor by tensor."""

from typing import NamedTuple

from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.distributed.replicas.drift import final_sync_points, replica_drifts
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.report.html.heatmap import (
    KINDS,
    StepDistances,
    column_width,
    heatmap,
    keep_largest,
    size,
)
from ranktrace._analyzer.report.html.series import series
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.run import Run


class ReplicaDistances(NamedTuple):
    comparisons: int
    first_step: int | None  # None if all were equal
    is_deliberate: bool
    plots: Json | None


def between_replicas(run: Run) -> ReplicaDistances:
    sync_points = list(final_sync_points(run))
    differing = [point for point in sync_points if point.difference]
    if not differing:
        return ReplicaDistances(len(sync_points), None, False, None)
    overall: dict[str, dict[int, float]] = {kind: {} for kind in KINDS}
    for point in sync_points:
        distance = size(point.difference.distance) if point.difference else 0
        keep_largest(overall[_kind(point)], point.step, distance)
    plots = _plots(overall, _heatmap_of(sync_points, differing))
    is_deliberate = not any(drift.unexplained for drift in replica_drifts(run))
    return ReplicaDistances(len(sync_points), min(m.step for m in differing), is_deliberate, plots)


def between_runs(comparison: DiffResult) -> Json | None:
    """Only tensors that ever differ have a row."""
    differing = [
        StepDistances(each.step, f"{each.kind}s", each.tensors.tensors)
        for each in comparison.divergences
        if each.tensors and f"{each.kind}s" in KINDS
    ]
    if not differing:
        return None
    ours, theirs = (run.step_count for run in comparison.runs)
    start = comparison.resume.step if comparison.resume else 0
    common = range(start, min(ours, start + theirs))
    overall = {kind: dict.fromkeys(common, 0.0) for kind in KINDS}
    for growth in comparison.growth:
        for kind in KINDS:
            if (distance := getattr(growth, kind)) is not None:
                overall[kind][growth.step] = size(distance)
    steps = max(common.stop, *(each.step + 1 for each in differing))
    names = list(dict.fromkeys(name for each in differing for name in each.distances))
    columns = [*common[:: column_width(steps)], *common[-1:]]
    compared = ((step, kind, names) for step in columns for kind in KINDS)
    return _plots(overall, heatmap(steps, compared, differing))


def _plots(overall: dict[str, dict[int, float]], cells: Json) -> Json:
    lines = [series(kind, values) for kind, values in overall.items() if values]
    return {"series": lines, "heatmap": cells}


def _heatmap_of(sync_points: list[SyncPoint], differing: list[SyncPoint]) -> Json:
    steps = max(point.step for point in sync_points) + 1
    has_several_models = len({point.replicas.model for point in sync_points}) > 1

    def label(point: SyncPoint, tensor: str) -> str:
        return f"{point.replicas.model}: {tensor}" if has_several_models else tensor

    # Equal moments are many, so one for each column says which tensors were compared there.
    some = {(m.replicas, m.role, m.step // column_width(steps)): m for m in sync_points}.values()
    compared = (
        (m.step, _kind(m), [label(m, name) for name in m.tensors(m.first.rank.number)])
        for m in some
    )
    samples = [
        StepDistances(
            m.step, _kind(m), {label(m, name): d for name, d in m.difference.tensors.items()}
        )
        for m in differing
    ]
    return heatmap(steps, compared, samples)


def _kind(point: SyncPoint) -> str:
    return "weights" if point.is_of_weights else "gradients"
