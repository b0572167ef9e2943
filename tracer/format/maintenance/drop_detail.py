"""Drops the detail of a full segment, to keep a run within `--max-size`.

The fingerprints of single tensors go, and so does all that the levels `module` and `op` recorded.
The other calls and their roll-up hashes stay. Rows are blanked and not removed, so that every row
keeps its number. Blank rows compress to almost nothing.
"""

from collections.abc import Container
from pathlib import Path

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import mode_for_copy
from ranktrace._tracer.format.maintenance.compact import write_tables
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TABLES
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, DEEP_ROLES, Role

# These steps keep their fingerprints: many faults show at the start, and a failure is at the end.
FIRST_STEPS_KEPT = 5
LAST_STEPS_KEPT = 2
# Single numbers, which make the curves of a run.
_ALWAYS_KEPT = (Role.LOSS, Role.LOSS_SCALE, Role.GRADIENT_NORM)


def drop_detail(file: TraceFile, segment: Path) -> None:
    """Replace one of a trace's segments, but not its last, with a smaller one."""
    tables = file.tables
    extent = tables.extent(segment)
    rows = {name: tables.rows(name, span.start, span.stop).copy() for name, span in extent.items()}
    events = rows["events"]
    readings = rows["readings"]
    tensors = rows["tensors"]

    is_deep = _is_one_of(file, readings["role"], DEEP_ROLES)
    keeps_detail = _is_in_a_kept_step(file, readings, events) & ~is_deep
    keeps_detail |= _is_one_of(file, readings["role"], _ALWAYS_KEPT)
    is_kept_tensor = np.zeros(len(tensors), bool)
    for first, count in readings[keeps_detail][["first", "count"]].tolist():
        is_kept_tensor[first - extent["tensors"].start :][:count] = True

    _blank(tensors, ~is_kept_tensor, "fingerprint", DROPPED)
    _blank(readings, is_deep, "event", NO_EVENT)
    _blank(events, _is_one_of(file, events["kind"], DEEP_KINDS), "seq", NO_EVENT)

    # The first commit of the next segment may refer to this one's rows.
    following = tables.extent(segment, following=True)["tensors"]
    users = np.concatenate([tensors, tables.rows("tensors", following.start, following.stop)])
    _blank_unused(rows["fingerprints"], extent["fingerprints"], users["fingerprint"])
    _blank_unused(rows["values"], extent["values"], users["value"] - 1)

    lengths = {name: len(table) for name, table in rows.items()}
    origin = [extent[name].start for name in TABLES]
    mode = mode_for_copy(segment, segment.parent)
    write_tables(segment, lengths, lambda name: [rows[name]], origin, mode)


def _is_in_a_kept_step(file: TraceFile, readings: np.ndarray, events: np.ndarray) -> np.ndarray:
    count = file.tables.length("events")
    newest = int(file.tables.rows("events", count - 1, count)["step"][0])
    # A reading's event may lie in the segment before, and counts as this one's first.
    steps = np.append(events["step"], newest)[np.searchsorted(events["seq"], readings["event"])]
    return np.asarray((steps < FIRST_STEPS_KEPT) | (steps >= newest - LAST_STEPS_KEPT))


def _is_one_of(file: TraceFile, text_column: np.ndarray, words: Container[str]) -> np.ndarray:
    matching_rows = [row for row in np.unique(text_column) if file.text(int(row)) in words]
    return np.isin(text_column, matching_rows)


def _blank(table: np.ndarray, mask: np.ndarray, column: str, mark: int) -> None:
    """Fill rows with zeros, but for `mark` in one column, by which a reader knows them."""
    table[mask] = np.zeros(1, table.dtype)
    table[column][mask] = mark


def _blank_unused(table: np.ndarray, numbers: range, used: np.ndarray) -> None:
    is_used = np.isin(np.arange(numbers.start, numbers.stop, dtype=used.dtype), used)
    table[~is_used] = np.zeros(1, table.dtype)
