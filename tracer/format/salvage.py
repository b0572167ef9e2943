"""Finds damage in a trace's tables, and keeps the events before it."""

from collections.abc import Callable

import numpy as np

from .errors import Unreadable
from .schema import DROPPED, NO_EVENT, TABLES
from .tables import Tables, block_rows

# The notes are written last and have their texts there, so these must be whole.
_ESSENTIAL = ("notes", "texts", "heap")


def salvage(tables: Tables) -> None:
    """Reads all rows. Afterwards `tables` ends before the first damage, as if killed there."""
    good = {name: tables.length(name) for name in TABLES}
    damage = None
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

    def lacks_its_detail(rows: np.ndarray) -> np.ndarray:
        is_lost = (rows["fingerprint"] >= good["fingerprints"]) & (rows["fingerprint"] != DROPPED)
        return np.asarray(is_lost | (rows["value"] > good["values"]))

    tables.cut_short(good, damage)
    good["tensors"] = _first(tables, "tensors", lacks_its_detail)
    good["readings"] = _first(
        tables, "readings", lambda rows: rows["first"] + rows["count"] > good["tensors"]
    )
    tables.cut_short(good, damage)
    # A later event may have had readings, and would seem to have none.
    last = max((int(rows["event"].max()) for rows in tables.blocks("readings")), default=NO_EVENT)
    tables.cut_short({"events": min(good["events"], max(last, 0))}, damage)


def _first(tables: Tables, name: str, test: Callable[[np.ndarray], np.ndarray]) -> int:
    """The number of the first row that passes, or else the table's length."""
    for number, rows in enumerate(tables.blocks(name)):
        if len(found := np.flatnonzero(test(rows))):
            return number * block_rows(name) + int(found[0])
    return tables.length(name)
