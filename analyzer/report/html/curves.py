"""Loss, learning rate and the like, by step and rank."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from math import isfinite, nan
from statistics import median

from tracer.format.vocabulary import Kind, Role

from ...rank import Rank
from ...run import Run
from ...summary import summarise_step
from .labels import ranks_label
from .series import Json, series

Curve = dict[int, float]

_MOST_LINES = 8
_MOST_SINGLED_OUT = 4
_MEANINGS = {
    "Loss": "mean of the step, before loss scaling",
    "Learning rate": "as applied, first parameter group",
    "Gradient norm": "as applied, of each rank's own share",
    "Loss scale": "as the scaler's update() left it",
    "Step time": "milliseconds; step 0 includes start-up",
}


def curves(run: Run, blamed: Collection[int]) -> list[Json]:
    """One chart for each figure that the trace holds."""
    found: dict[str, dict[int, Curve]] = {title: defaultdict(dict) for title in _MEANINGS}
    for rank in run.ranks.values():
        for title, step, value in _figures(rank):
            if value is not None:
                found[title][rank.number][step] = value if isfinite(value) else nan
    return [
        {"title": title, "meaning": _MEANINGS[title], "series": _lines(by_rank, blamed)}
        for title, by_rank in found.items()
        if by_rank
    ]


def _figures(rank: Rank) -> Iterator[tuple[str, int, float | None]]:
    for step in rank.steps:
        summary = summarise_step(rank, step)
        yield "Loss", step.number, summary.loss
        yield "Learning rate", step.number, summary.learning_rate
        yield "Gradient norm", step.number, summary.gradient_norm
        yield "Step time", step.number, summary.seconds and 1000 * summary.seconds
    for update in rank.of_kind(Kind.SCALER_UPDATE):
        for scale in update.tensors(Role.LOSS_SCALE).values():
            yield "Loss scale", update.step, scale.value


def _lines(by_rank: dict[int, Curve], blamed: Collection[int]) -> list[Json]:
    """Ranks with equal values share a line. Too many lines become their range and median."""
    alike: dict[object, list[int]] = {}
    for rank, curve in by_rank.items():
        alike.setdefault(tuple(curve.items()), []).append(rank)
    if len(alike) <= _MOST_LINES:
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
