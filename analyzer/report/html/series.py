"""Turns values by step into a line for charts.js, with few enough points to embed in the page."""

import math
from collections.abc import Mapping

from ranktrace._analyzer.report.json import Json

_MAX_POINTS = 1500
_POINTS_PER_BUCKET = 3  # its lowest, its highest, and its first that is not finite


def series(label: str, values: Mapping[int, float], style: str = "") -> Json:
    """Return one line of a chart. A non-finite value becomes null, which the page marks.

    `style` is empty, "bound" for the highest or lowest of many ranks, or "good" for a good run.
    """
    steps = downsample(values)
    points = [rounded(values[step]) for step in steps]
    return {"label": label, "style": style, "steps": steps, "values": points}


def downsample(values: Mapping[int, float]) -> list[int]:
    """Return the steps to plot. Of a long run, keep each bucket's extremes, so spikes survive."""
    steps = sorted(values)
    if len(steps) <= _MAX_POINTS:
        return steps
    kept = {steps[0], steps[-1]}
    bucket_size = math.ceil(_POINTS_PER_BUCKET * len(steps) / _MAX_POINTS)
    for start in range(0, len(steps), bucket_size):
        bucket = steps[start : start + bucket_size]
        if finite := [step for step in bucket if math.isfinite(values[step])]:
            kept.add(min(finite, key=values.__getitem__))
            kept.add(max(finite, key=values.__getitem__))
        if non_finite := [step for step in bucket if not math.isfinite(values[step])]:
            kept.add(non_finite[0])
    return sorted(kept)


def rounded(value: float, digits: int = 6) -> float | None:
    """Return `value` with that many significant digits, or None if it is not finite."""
    if not math.isfinite(value):
        return None
    return float(f"{value:.{digits}g}")
