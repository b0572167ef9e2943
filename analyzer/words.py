"""Formats counts, ranges, lists and percentages for the sentences of findings and reports."""

import math
from collections.abc import Iterable, Sequence

# Distances are estimated from sketches, which cannot measure a smaller relative difference.
_SMALLEST_MEASURABLE_FRACTION = 1e-6


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 step` or `1,024 batches`."""
    if count == 1:
        return f"{count:,} {noun}"
    suffix = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{suffix}"


def span_of_ranks(ranks: Iterable[int]) -> str:
    """Return rank numbers as ranges, such as `rank 3` or `ranks 0-2, 5`."""
    return span_of(ranks, "rank")


def span_of(numbers: Iterable[int], noun: str, most: int | None = None) -> str:
    """Return numbers as ranges after their noun, such as `step 3` or `steps 0-2, 5`.

    If there are more than `most` ranges, `...` replaces the middle ones.
    """
    ordered = sorted(numbers)
    ranges: list[list[int]] = []
    for number in ordered:
        if ranges and ranges[-1][-1] + 1 == number:
            ranges[-1].append(number)
        else:
            ranges.append([number])
    parts = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges]
    if most and len(parts) > most:
        parts[most // 2 : -most // 2] = ["..."]
    label = noun if len(ordered) == 1 else f"{noun}s"
    return f"{label} {', '.join(parts)}"


def some_of(names: Sequence[str], most: int = 2) -> str:
    """Return names as a list in a sentence: `a`, `a, b and c`, or `a, b and 3 more`.

    Only `most` names are given, unless that would hide a single one.
    """
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    halves = [", ".join(names[:-1]), *names[-1:]]
    return " and ".join(half for half in halves if half)


def percent(fraction: float, *, estimate: bool = False) -> str:
    """Return a fraction as a percentage for a sentence. With `estimate`, begin with `about`.

    It has two significant digits, since distances come from sketches.
    """
    if math.isnan(fraction):
        return "an unknown amount"
    if fraction < _SMALLEST_MEASURABLE_FRACTION:
        return "too little to measure"
    rounded = float(f"{100 * fraction:.2g}")
    return f"about {rounded:g}%" if estimate else f"{rounded:g}%"


def short_percent(fraction: float) -> str:
    """Return a fraction as a percentage for a table's cell."""
    if fraction < _SMALLEST_MEASURABLE_FRACTION:
        return "<0.0001%"
    return percent(fraction)
