"""Numbers and lists as they appear in sentences."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

_SMALLEST_FRACTION = 1e-6  # that sketches can measure


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith(("s", "ch")) else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def span_of_ranks(ranks: Iterable[int]) -> str:
    return span_of(ranks, "rank")


def span_of(numbers: Iterable[int], noun: str, most: int | None = None) -> str:
    """`rank 3`, or `ranks 0-2, 5`. Beyond `most` parts, the middle ones are left out."""
    ordered = sorted(numbers)
    parts = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    if most and len(parts) > most:
        parts[most // 2 : -most // 2] = ["..."]
    return f"{noun if len(ordered) == 1 else f'{noun}s'} {', '.join(parts)}"


def some_of(names: Sequence[str], most: int = 2) -> str:
    """`a`, `a and b`, or `a, b and 3 more`."""
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def percent(fraction: float, *, estimate: bool = False) -> str:
    """Two digits, since distances come from sketches. `estimate` says so too."""
    if math.isnan(fraction):
        return "an unknown amount"
    if fraction < _SMALLEST_FRACTION:
        return "too little to measure"
    return f"{'about ' if estimate else ''}{float(f'{100 * fraction:.2g}'):g}%"


def short_percent(fraction: float) -> str:
    """For a table."""
    return "<0.0001%" if fraction < _SMALLEST_FRACTION else percent(fraction)
