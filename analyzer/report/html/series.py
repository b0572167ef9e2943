"""Values by step, few enough to embed."""

from collections.abc import Mapping
from math import isfinite

from ranktrace._analyzer.report.json import Json

_MOST_POINTS = 1500


def series(label: str, values: Mapping[int, float], style: str = "") -> Json:
    """A non-finite value becomes null, which the page marks."""
    steps = thinned(values)
    points = [rounded(values[step]) for step in steps]
    return {"label": label, "style": style, "steps": steps, "values": points}


def thinned(values: Mapping[int, float]) -> list[int]:
    """Of each stretch of steps, the lowest, the highest and the first that is not finite."""
    steps = sorted(values)
    if len(steps) <= _MOST_POINTS:
        return steps
    kept = {steps[0], steps[-1]}
    length = -(-3 * len(steps) // _MOST_POINTS)
    for start in range(0, len(steps), length):
        stretch = steps[start : start + length]
        if finite := [step for step in stretch if isfinite(values[step])]:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        kept.update([step for step in stretch if not isfinite(values[step])][:1])
    return sorted(kept)


def rounded(value: float, digits: int = 6) -> float | None:
    return float(f"{value:.{digits}g}") if isfinite(value) else None
