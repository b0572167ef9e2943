"""Cuts a damaged trace off before its first damage, so that the events before it can be used.

Afterwards the trace looks as if its process had been killed there. Only the `Tables` in memory
change, and never the file.
"""

import functools
from collections.abc import Callable

import numpy as np

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import DROPPED, TABLES, TEXT_COLUMNS

# The notes are written last and have their texts there, so these must be whole.
_ESSENTIAL_TABLES = ("notes", "texts", "heap")


def salvage(tables: Tables) -> None:
    """Read all rows, and shorten the tables until no row is damaged or refers to a lost one."""
    lengths = {name: tables.length(name) for name in TABLES}
    damage = tables.damage if tables.is_truncated else None
    for name in TABLES:
        for start in range(0, tables.length(name), block_rows(name)):
            try:
                tables.rows(name, start, start + 1)
            except Unreadable as error:
                if name in _ESSENTIAL_TABLES or start == 0:
                    raise
                lengths[name] = start
                damage = damage or str(error)
                break
    if damage is None:
        return

    all_readings = tables.length("readings")
    tables.cut_short(lengths, damage)
    if tables.is_truncated:
        tables.cut_short(_rows_with_their_texts(tables), damage)
    tables.cut_short(_rows_with_their_detail(tables), damage)
    if tables.length("readings") < all_readings:
        # A later event may have had readings, and would seem to have none.
        events = min(tables.length("events"), _last_event_with_a_reading(tables))
        tables.cut_short({"events": events}, damage)
    if tables.is_truncated and not tables.length("events"):
        raise Unreadable(f"{damage}, and what is left holds no event")
    tables.is_truncated = False


def _rows_with_their_texts(tables: Tables) -> dict[str, int]:
    """Return for each table how many rows precede the first one that refers to a lost text."""
    heap = tables.length("heap")
    texts = _rows_before(tables, "texts", lambda rows: rows["start"] + rows["size"] > heap)

    def lacks_a_text(columns: tuple[str, ...], rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.any([rows[column] >= texts for column in columns], axis=0))

    lengths = {"texts": texts}
    for name, columns in TEXT_COLUMNS.items():
        lengths[name] = _rows_before(tables, name, functools.partial(lacks_a_text, columns))
    return lengths


def _rows_with_their_detail(tables: Tables) -> dict[str, int]:
    """Return how many tensors and readings precede the first with a lost fingerprint or value."""

    def lacks_its_detail(rows: np.ndarray) -> np.ndarray:
        fingerprint = rows["fingerprint"]
        is_lost = (fingerprint >= tables.length("fingerprints")) & (fingerprint != DROPPED)
        return np.asarray(is_lost | (rows["value"] > tables.length("values")))

    tensors = _rows_before(tables, "tensors", lacks_its_detail)
    readings = _rows_before(
        tables, "readings", lambda rows: rows["first"] + rows["count"] > tensors
    )
    return {"tensors": tensors, "readings": readings}


def _last_event_with_a_reading(tables: Tables) -> int:
    last = 0
    for rows in tables.blocks("readings"):
        last = max(last, int(rows["event"].max()))
    return last


def _rows_before(tables: Tables, name: str, is_lost: Callable[[np.ndarray], np.ndarray]) -> int:
    """Return how many rows of a table precede the first one for which `is_lost` holds."""
    for number, rows in enumerate(tables.blocks(name)):
        lost = np.flatnonzero(is_lost(rows))
        if len(lost):
            return number * block_rows(name) + int(lost[0])
    return tables.length(name)
