"""Texts of bounded length, since the page has a bounded size."""

from collections.abc import Collection

from ...words import counted, span_of_ranks

_MOST_SPANS = 6


def clipped(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def ranks_label(ranks: Collection[int]) -> str:
    """`ranks 0-3`, or `ranks 0, 8, 16, … (128 ranks)`."""
    spans = span_of_ranks(ranks).split(", ")
    if len(spans) <= _MOST_SPANS:
        return ", ".join(spans)
    return f"{', '.join(spans[:3])}, … ({counted(len(ranks), 'rank')})"
