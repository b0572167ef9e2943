"""Drops the detail of a full segment, outside training. Calls and roll-up hashes stay.

Rows are blanked and not removed, so that every row keeps its number. Blank rows compress to
almost nothing.
"""

from collections.abc import Container
from pathlib import Path

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import mode_for_copy
from ranktrace._tracer.format.maintenance.compact import write_tables
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TABLES
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, DEEP_ROLES, Role

FIRST_STEPS_KEPT, LAST_STEPS_KEPT = 5, 2
# Single numbers, which make the curves of a run.
_ALWAYS_KEPT = (Role.LOSS, Role.LOSS_SCALE, Role.GRADIENT_NORM)


def drop_detail(file: TraceFile, segment: Path) -> None:
    """`segment` is one of the file's, and not its last."""
    tables = file.tables
    here, following = tables.extent(segment), tables.extent(segment, following=True)
    rows = {name: tables.rows(name, *here[name]).copy() for name in TABLES}
    events, readings, tensors = rows["events"], rows["readings"], rows["tensors"]

    def is_one_of(column: np.ndarray, words: Container[str]) -> np.ndarray:
        return np.isin(column, [row for row in np.unique(column) if file.text(int(row)) in words])

    count = tables.length("events")
    newest = int(tables.rows("events", count - 1, count)["step"][0])
    # A reading's event may lie in the segment before, and counts as this one's first.
    steps = np.append(events["step"], newest)[np.searchsorted(events["seq"], readings["event"])]
    is_deep = is_one_of(readings["role"], DEEP_ROLES)
    is_kept = (steps < FIRST_STEPS_KEPT) | (steps >= newest - LAST_STEPS_KEPT)
    is_kept = (is_kept & ~is_deep) | is_one_of(readings["role"], _ALWAYS_KEPT)

    is_wanted = np.zeros(len(tensors), bool)
    for first, size in readings[is_kept][["first", "count"]].tolist():
        is_wanted[first - here["tensors"][0] :][:size] = True
    _blank(tensors, ~is_wanted, "fingerprint", DROPPED)
    _blank(readings, is_deep, "event", NO_EVENT)
    _blank(events, is_one_of(events["kind"], DEEP_KINDS), "seq", NO_EVENT)
    # The first commit of the next segment may refer to this one's rows.
    users = np.concatenate([tensors, tables.rows("tensors", *following["tensors"])])
    for name, used in (("fingerprints", users["fingerprint"]), ("values", users["value"] - 1)):
        _blank(rows[name], ~np.isin(np.arange(*here[name], dtype=used.dtype), used))
    lengths = {name: len(table) for name, table in rows.items()}
    origin = [here[name][0] for name in TABLES]
    write_tables(
        segment, lengths, lambda name: [rows[name]], origin, mode_for_copy(segment, segment.parent)
    )


def _blank(table: np.ndarray, mask: np.ndarray, column: str = "", mark: int = 0) -> None:
    table[mask] = np.zeros(1, table.dtype)
    if column:
        table[column][mask] = mark
