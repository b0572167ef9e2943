"""Finds damage in a trace's tables, and keeps the events before it."""

import functools
from collections.abc import Callable

import numpy as np

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import DROPPED, TABLES, TEXT_COLUMNS

# The notes are written last and have their texts there, so these must be whole.
_ESSENTIAL = ("notes", "texts", "heap")


def salvage(tables: Tables) -> None:
    """Reads all rows. Afterwards `tables` ends before the first damage, as if killed there."""
    good = {name: tables.length(name) for name in TABLES}
    damage = tables.damage if tables.is_truncated else None
    for name in TABLES:
        for start in range(0, tables.length(name), block_rows(name)):
            try:
                tables.rows(name, start, start + 1)
            except Unreadable as error:
                if name in _ESSENTIAL or not start:
                    raise
                good[name], damage = start, damage or str(error)
                break
    if damage is None:
        return
    readings = tables.length("readings")
    tables.cut_short(good, damage)
    if tables.is_truncated:
        good |= _rows_with_their_texts(tables)
        tables.cut_short(good, damage)

    def lacks_its_detail(rows: np.ndarray) -> np.ndarray:
        is_lost = (rows["fingerprint"] >= good["fingerprints"]) & (rows["fingerprint"] != DROPPED)
        return np.asarray(is_lost | (rows["value"] > good["values"]))

    good["tensors"] = _first(tables, "tensors", lacks_its_detail)
    good["readings"] = _first(
        tables, "readings", lambda rows: rows["first"] + rows["count"] > good["tensors"]
    )
    tables.cut_short(good, damage)
    if good["readings"] < readings:  # a later event may have had some, and would seem to have none
        last = max((int(rows["event"].max()) for rows in tables.blocks("readings")), default=0)
        tables.cut_short({"events": min(good["events"], max(last, 0))}, damage)
    if tables.is_truncated and not tables.length("events"):
        raise Unreadable(f"{damage}, and what is left holds no event")
    tables.is_truncated = False


def _rows_with_their_texts(tables: Tables) -> dict[str, int]:
    """For each table, how many rows precede the first one that refers to a lost text."""
    heap = tables.length("heap")
    texts = _first(tables, "texts", lambda rows: rows["start"] + rows["size"] > heap)

    def lacks_a_text(columns: tuple[str, ...], rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.any([rows[column] >= texts for column in columns], axis=0))

    lengths = {"texts": texts}
    for name, columns in TEXT_COLUMNS.items():
        lengths[name] = _first(tables, name, functools.partial(lacks_a_text, columns))
    return lengths


def _first(tables: Tables, name: str, test: Callable[[np.ndarray], np.ndarray]) -> int:
    """The number of the first row that passes, or else the table's length."""
    for number, rows in enumerate(tables.blocks(name)):
        if len(found := np.flatnonzero(test(rows))):
            return number * block_rows(name) + int(found[0])
    return tables.length(name)
