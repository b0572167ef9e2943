"""Joins ranges of events from several traces into one file.

A replay uses this for its own trace, in which the steps that it skipped are the original's. Rows
refer to each other by number, so all numbers are shifted as the rows are copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_traces
from ranktrace._tracer.format.maintenance.compact import write_tables_and_notes
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TABLES, TEXT_COLUMNS

# The columns that hold an event's sequence number, by table.
_EVENT_COLUMNS = {"events": ("seq", "parent", "link"), "readings": ("event",)}


class EventRange(NamedTuple):
    """The events from `start` up to `stop`, with their readings. All notes go with them."""

    tables: Tables
    start: int
    stop: int


def concatenate(
    ranges: Sequence[EventRange], target: Path, notes: Mapping[str, Any], mode: int = EVERYONE
) -> None:
    """Write the ranges and `notes` to `target`. Each range's clock goes on from the one before."""
    parts = []
    lengths = dict.fromkeys(TABLES, 0)
    clock_ns = None
    for events in ranges:
        first_ns = _time_of(events.tables, events.start)
        last_ns = _time_of(events.tables, events.stop - 1)
        delay_ns = 0 if clock_ns is None else clock_ns - first_ns
        clock_ns = last_ns + delay_ns
        part = _ShiftedRange(events, lengths, delay_ns)
        parts.append(part)
        lengths = {name: lengths[name] + part.lengths[name] for name in TABLES}

    def blocks(name: str) -> Iterator[np.ndarray]:
        for part in parts:
            yield from part.blocks(name)

    # By the files' own modes, since a replay works in a private folder whatever it replays.
    for events in ranges:
        path = events.tables.path
        mode &= mode_for_traces([path], path if path.is_dir() else path.parent)
    write_tables_and_notes(target, lengths, blocks, notes, mode)


class _ShiftedRange:
    """The rows that a range of events needs, with the numbers that they get in the new file."""

    def __init__(self, events: EventRange, offsets: dict[str, int], delay_ns: int) -> None:
        """`offsets` has the rows of each table that precede this range in the new file."""
        self._events = events
        self._offsets = offsets
        self._delay_ns = delay_ns
        # Other tables are copied from their first row, up to the last that the range may need.
        self.lengths = {name: events.tables.length(name) for name in TABLES}
        self.lengths["events"] = events.stop - events.start
        self.lengths["readings"] = 0
        self.lengths["tensors"] = 0
        for rows in self._original_rows("readings"):
            self.lengths["readings"] += len(rows)
            tensors_needed = int((rows["first"] + rows["count"]).max(initial=0))
            self.lengths["tensors"] = max(self.lengths["tensors"], tensors_needed)
        fingerprints_needed = 0
        for rows in self._original_rows("tensors"):
            used = rows["fingerprint"][rows["fingerprint"] != DROPPED]
            fingerprints_needed = max(fingerprints_needed, int(used.max(initial=0)) + 1)
        self.lengths["fingerprints"] = min(fingerprints_needed, self.lengths["fingerprints"])

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        for block in self._original_rows(name):
            rows = block.copy()
            self._shift(name, rows)
            yield rows

    def _original_rows(self, name: str) -> Iterator[np.ndarray]:
        tables, start, stop = self._events
        if name == "readings":
            for block in tables.blocks(name):
                yield block[(block["event"] >= start) & (block["event"] < stop)]
            return
        if name != "events":
            start = 0
            stop = self.lengths[name]
        block_start = 0
        for block in tables.blocks(name):
            if block_start >= stop:
                return
            yield block[max(start - block_start, 0) : stop - block_start]
            block_start += len(block)

    def _shift(self, name: str, rows: np.ndarray) -> None:
        offsets = self._offsets
        for column in TEXT_COLUMNS.get(name, ()):
            rows[column] += offsets["texts"]
        start = self._events.start
        for column in _EVENT_COLUMNS.get(name, ()):
            shifted = rows[column] - start + offsets["events"]
            rows[column] = np.where(rows[column] >= start, shifted, NO_EVENT)
        if name == "events":
            rows["time_ns"] += self._delay_ns
        elif name == "readings":
            rows["first"] += offsets["tensors"]
        elif name == "tensors":
            rows["fingerprint"][rows["fingerprint"] != DROPPED] += offsets["fingerprints"]
            rows["value"][rows["value"] != 0] += offsets["values"]
        elif name == "texts":
            rows["start"] += offsets["heap"]


def _time_of(tables: Tables, seq: int) -> int:
    return int(tables.rows("events", seq, seq + 1)["time_ns"][0])
