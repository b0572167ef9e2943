"""Loss, learning rate and the like, by step and rank."""

from collections import defaultdict
from collections.abc import Collection
from math import isfinite, nan
from statistics import median

from ...figures import figures
from ...run import Run
from ..json import Json
from ..labels import ranks_label
from .series import series

Curve = dict[int, float]

_MOST_LINES, _MOST_GOOD_LINES = 8, 2
_MOST_SINGLED_OUT = 4
_CHARTS = {
    "loss": ("Loss", "mean of the step, before loss scaling"),
    "learning_rate": ("Learning rate", "as applied, first parameter group"),
    "gradient_norm": ("Gradient norm", "as applied, of each rank's own share"),
    "update_ratio": ("Update ratio", "change of the weights over their norm, estimated"),
    "loss_scale": ("Loss scale", "as the scaler's update() left it"),
    "seconds": ("Step time", "milliseconds, without step 0 and its start-up"),
}


def curves(run: Run, blamed: Collection[int], good: Run | None = None) -> list[Json]:
    """One chart for each figure that the trace holds."""
    ours, theirs = _by_figure(run), _by_figure(good) if good else {}
    charts = []
    for figure, (title, meaning) in _CHARTS.items():
        lines = _lines(ours.get(figure, {}), blamed, _MOST_LINES)
        for line in _lines(theirs.get(figure, {}), (), _MOST_GOOD_LINES):
            if line["style"] != "bound":
                lines.append(line | {"label": f"good run, {line['label']}", "style": "good"})
        if lines:
            charts.append({"title": title, "meaning": meaning, "series": lines})
    return charts


def _by_figure(run: Run) -> dict[str, dict[int, Curve]]:
    found: dict[str, dict[int, Curve]] = defaultdict(lambda: defaultdict(dict))
    for rank in run.ranks.values():
        for each in figures(run, rank):
            each = each._replace(
                seconds=each.seconds and 1000 * each.seconds if each.step else None
            )
            for figure in _CHARTS:
                if (value := getattr(each, figure)) is not None:
                    found[figure][rank.number][each.step] = value if isfinite(value) else nan
    return found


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
