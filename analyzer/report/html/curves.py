"""Loss, learning rate and the like, by step and rank."""

from collections import defaultdict
from collections.abc import Collection
from math import isfinite, nan
from statistics import median

from ranktrace._analyzer.report.content.formatting import ranks_label
from ranktrace._analyzer.report.html.series import series
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.step_metrics import (
    all_step_metrics,
    measure_updates,
    segment_starts,
)
from ranktrace._analyzer.words import some_of

Curve = dict[int, float]

_MOST_LINES, _MOST_GOOD_LINES = 8, 2
_MOST_SINGLED_OUT = 4
_MOST_OPTIMIZERS = 6
_CHARTS = {
    "loss": ("Loss", "summed over the step's backward passes, without the loss scale"),
    "learning_rate": ("Learning rate", "as applied, first parameter group"),
    "gradient_norm_before_clipping": ("Gradient norm", "before clipping"),
    "update_ratio": ("Update ratio", "change of the weights over their norm, estimated"),
    "loss_scale": ("Loss scale", "as the scaler's update() left it"),
    "seconds": ("Step time", "milliseconds, without step 0 and its start-up"),
}
_OF_AN_OPTIMIZER = ("loss", "learning_rate", "gradient_norm_before_clipping")


class _Curves:
    """A run's values by figure and by the optimizer's place in its segment, then by rank."""

    def __init__(self, run: Run | None) -> None:
        self.values: dict[tuple[str, int], dict[int, Curve]] = {}
        self.optimizers: dict[int, dict[str, None]] = defaultdict(dict)  # in order, by place
        if run is not None:
            for rank in run.ranks.values():
                self._add_rank(run, rank)

    def _add_rank(self, run: Run, rank: Rank) -> None:
        places: dict[int, dict[str, int]] = defaultdict(dict)
        for step, whole in zip(rank.steps, all_step_metrics(run, rank), strict=True):
            if step.number and whole.seconds is not None:
                self._add("seconds", 0, rank, step, 1000 * whole.seconds)
            self._add("update_ratio", 0, rank, step, whole.update_ratio)
            self._add("loss_scale", 0, rank, step, whole.loss_scale)
            known = places[step.segment]
            for measured in measure_updates(rank, step):
                own, place = measured.figures, 0
                if own.optimizer:
                    place = known.setdefault(own.optimizer, len(known))
                    self.optimizers[place][own.optimizer] = None
                elif len(known) > 1:
                    continue  # it is not known whose step this would have been
                for figure in _OF_AN_OPTIMIZER:
                    value = getattr(own, figure)
                    # The tail may hold a part of an accumulation, which would look like a drop.
                    if step.last or (value is not None and not isfinite(value)):
                        self._add(figure, place, rank, step, value)

    def _add(self, figure: str, place: int, rank: Rank, step: Step, value: float | None) -> None:
        if value is not None:
            curve = self.values.setdefault((figure, place), {}).setdefault(rank.number, {})
            # Of an optimizer's several updates in one step, the highest shows any spike.
            earlier = curve.get(step.number, value)
            curve[step.number] = max(earlier, value) if isfinite(earlier + value) else nan


def curves(run: Run, blamed: Collection[int], good: Run | None = None) -> list[Json]:
    """One chart for each figure that the trace holds, and for each of several optimizers."""
    ours, theirs = _Curves(run), _Curves(good)
    segments = segment_starts(next(iter(run.ranks.values())))[1:] if run.ranks else []
    charts = []
    for figure, (title, meaning) in _CHARTS.items():
        for place in range(_MOST_OPTIMIZERS):
            lines = _lines(ours.values.get((figure, place), {}), blamed, _MOST_LINES)
            for line in _lines(theirs.values.get((figure, place), {}), (), _MOST_GOOD_LINES):
                if line["style"] != "bound":
                    lines.append(line | {"label": f"good run, {line['label']}", "style": "good"})
            if not lines:
                continue
            chart = {"title": title, "meaning": meaning, "series": lines, "segments": segments}
            if figure in _OF_AN_OPTIMIZER and (place or len(ours.optimizers) > 1):
                names = ours.optimizers.get(place) or theirs.optimizers[place]
                chart["title"] = f"{title} of {some_of(list(names))}"
            charts.append(chart)
    return charts


def _lines(by_rank: dict[int, Curve], blamed: Collection[int], most: int) -> list[Json]:
    """Ranks with equal values share a line. Too many lines become their range and median."""
    alike: dict[object, list[int]] = {}
    for rank, curve in by_rank.items():
        alike.setdefault(tuple(curve.items()), []).append(rank)
    if len(alike) <= most:
        return [series(ranks_label(ranks), by_rank[ranks[0]]) for ranks in alike.values()]
    by_step: dict[int, list[float]] = defaultdict(list)
    for curve in by_rank.values():
        for step, value in curve.items():
            by_step[step].append(value)
    finite = {step: list(filter(isfinite, values)) or [nan] for step, values in by_step.items()}
    highest = {s: max(v) if all(map(isfinite, v)) else nan for s, v in by_step.items()}
    singled_out = [rank for rank in by_rank if rank in blamed][:_MOST_SINGLED_OUT]
    return [
        series(f"median of {len(by_rank):,} ranks", {s: median(v) for s, v in finite.items()}),
        series("highest", highest, "bound"),
        series("lowest", {step: min(values) for step, values in finite.items()}, "bound"),
        *(series(ranks_label([rank]), by_rank[rank]) for rank in singled_out),
    ]
