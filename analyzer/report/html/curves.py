"""Builds the report's charts of loss, learning rate and other metrics, by step and rank."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from statistics import median

from ranktrace._analyzer.report.content.formatting import ranks_label
from ranktrace._analyzer.report.html.series import series
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.step_metrics import (
    OptimizerMetrics,
    all_step_metrics,
    measure_updates,
    segment_starts,
)
from ranktrace._analyzer.words import some_of

_Curve = dict[int, float]  # values by step

# With more distinct curves than this, a chart shows their median and range instead.
_MAX_LINES = 8
_MAX_GOOD_RUN_LINES = 2
_MAX_BLAMED_LINES = 4  # blamed ranks keep their own lines beside the median
_MAX_OPTIMIZERS = 6

# Each metric's title, and the explanation beside it.
_CHARTS = {
    "loss": ("Loss", "summed over the step's backward passes, without the loss scale"),
    "learning_rate": ("Learning rate", "as applied, first parameter group"),
    "gradient_norm_before_clipping": ("Gradient norm", "before clipping"),
    "update_ratio": ("Update ratio", "change of the weights over their norm, estimated"),
    "loss_scale": ("Loss scale", "as the scaler's update() left it"),
    "seconds": ("Step time", "milliseconds, without step 0 and its start-up"),
}
_PER_OPTIMIZER_METRICS = ("loss", "learning_rate", "gradient_norm_before_clipping")


def curves(run: Run, blamed: Collection[int], good: Run | None = None) -> list[Json]:
    """Return a chart for each metric that the trace holds, and for each of several optimizers.

    The `blamed` ranks stay visible among many, and the `good` run is drawn beside them.
    """
    ours = _RunCurves(run)
    theirs = _RunCurves(good)
    segments = segment_starts(next(iter(run.ranks.values())))[1:] if run.ranks else []
    charts = []
    for metric, (title, meaning) in _CHARTS.items():
        for slot in range(_MAX_OPTIMIZERS):
            lines = _lines(ours.by_rank(metric, slot), blamed, _MAX_LINES)
            lines += _good_run_lines(theirs.by_rank(metric, slot))
            if not lines:
                continue
            chart = {"title": title, "meaning": meaning, "series": lines, "segments": segments}
            has_several_optimizers = slot > 0 or len(ours.optimizer_names) > 1
            if metric in _PER_OPTIMIZER_METRICS and has_several_optimizers:
                names = ours.optimizer_names.get(slot) or theirs.optimizer_names[slot]
                chart["title"] = f"{title} of {some_of(list(names))}"
            charts.append(chart)
    return charts


class _RunCurves:
    """All curves of one run.

    An optimizer's *slot* is its position among the optimizers of its training segment. Successive
    segments thus continue one chart. Metrics of the whole step are in slot 0.
    """

    def __init__(self, run: Run | None) -> None:
        self.optimizer_names: dict[int, dict[str, None]] = defaultdict(dict)  # ordered, by slot
        self._curves: dict[tuple[str, int], dict[int, _Curve]] = {}
        if run is not None:
            for rank in run.ranks.values():
                self._add_rank(run, rank)

    def by_rank(self, metric: str, slot: int) -> dict[int, _Curve]:
        return self._curves.get((metric, slot), {})

    def _add_rank(self, run: Run, rank: Rank) -> None:
        slots_by_segment: dict[int, dict[str, int]] = defaultdict(dict)
        for step, metrics in zip(rank.steps, all_step_metrics(run, rank), strict=True):
            if step.number and metrics.seconds is not None:
                self._add("seconds", 0, rank, step, 1000 * metrics.seconds)
            self._add("update_ratio", 0, rank, step, metrics.update_ratio)
            self._add("loss_scale", 0, rank, step, metrics.loss_scale)
            for measured in measure_updates(rank, step):
                self._add_update(rank, step, measured.metrics, slots_by_segment[step.segment])

    def _add_update(
        self, rank: Rank, step: Step, metrics: OptimizerMetrics, slots: dict[str, int]
    ) -> None:
        slot = 0
        if metrics.optimizer:
            slot = slots.setdefault(metrics.optimizer, len(slots))
            self.optimizer_names[slot][metrics.optimizer] = None
        elif len(slots) > 1:
            return  # a step without an update, and it is not known whose it would have been
        for metric in _PER_OPTIMIZER_METRICS:
            value = getattr(metrics, metric)
            # The tail may hold a part of an accumulation, which would look like a drop.
            if step.last or (value is not None and not math.isfinite(value)):
                self._add(metric, slot, rank, step, value)

    def _add(self, metric: str, slot: int, rank: Rank, step: Step, value: float | None) -> None:
        if value is None:
            return
        curve = self._curves.setdefault((metric, slot), {}).setdefault(rank.number, {})
        # Of an optimizer's several updates in one step, the highest shows any spike.
        earlier = curve.get(step.number, value)
        curve[step.number] = max(earlier, value) if math.isfinite(earlier + value) else math.nan


def _good_run_lines(by_rank: dict[int, _Curve]) -> list[Json]:
    lines = []
    for line in _lines(by_rank, (), _MAX_GOOD_RUN_LINES):
        if line["style"] != "bound":
            lines.append(line | {"label": f"good run, {line['label']}", "style": "good"})
    return lines


def _lines(by_rank: dict[int, _Curve], blamed: Collection[int], max_lines: int) -> list[Json]:
    """Return a line for each distinct curve, or their median and range if they are too many."""
    ranks_by_curve: dict[Hashable, list[int]] = {}
    for rank, curve in by_rank.items():
        ranks_by_curve.setdefault(tuple(curve.items()), []).append(rank)
    if len(ranks_by_curve) <= max_lines:
        return [series(ranks_label(ranks), by_rank[ranks[0]]) for ranks in ranks_by_curve.values()]
    lines = _median_and_range(by_rank)
    blamed_ranks = [rank for rank in by_rank if rank in blamed]
    for rank in blamed_ranks[:_MAX_BLAMED_LINES]:
        lines.append(series(ranks_label([rank]), by_rank[rank]))
    return lines


def _median_and_range(by_rank: dict[int, _Curve]) -> list[Json]:
    """Return three lines for many ranks. A NaN or Inf on any rank shows in the highest."""
    values_by_step: dict[int, list[float]] = defaultdict(list)
    for curve in by_rank.values():
        for step, value in curve.items():
            values_by_step[step].append(value)
    medians: _Curve = {}
    highest: _Curve = {}
    lowest: _Curve = {}
    for step, values in values_by_step.items():
        finite = [value for value in values if math.isfinite(value)]
        medians[step] = median(finite) if finite else math.nan
        highest[step] = max(values) if len(finite) == len(values) else math.nan
        lowest[step] = min(finite, default=math.nan)
    return [
        series(f"median of {len(by_rank):,} ranks", medians),
        series("highest", highest, "bound"),
        series("lowest", lowest, "bound"),
    ]
