"""Joins stretches of several traces into one file."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_traces
from ranktrace._tracer.format.maintenance.compact import note_rows, write_tables
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TABLES, TEXT_COLUMNS


class EventRange(NamedTuple):
    """The events from `start` up to `stop`, with their readings. All notes go with them."""

    tables: Tables
    start: int
    stop: int


def concatenate(
    stretches: Sequence[EventRange], target: Path, notes: Mapping[str, Any], mode: int = EVERYONE
) -> None:
    """Each stretch's clock goes on from the last event of the one before."""
    parts, lengths, clock = [], dict.fromkeys(TABLES, 0), None
    for stretch in stretches:
        times = [_time(stretch.tables, seq) for seq in (stretch.start, stretch.stop - 1)]
        delay = 0 if clock is None else clock - times[0]
        parts.append(_Part(stretch, dict(lengths), delay))
        lengths = {name: lengths[name] + parts[-1].lengths[name] for name in TABLES}
        clock = times[1] + delay
    extra = note_rows(lengths, notes)
    lengths = {name: lengths[name] + len(extra[name]) for name in TABLES}

    def blocks(name: str) -> Iterator[np.ndarray]:
        return chain(*(part.blocks(name) for part in parts), [extra[name]])

    # By the files' own modes, since a replay works in a private folder whatever it replays.
    for stretch in stretches:
        path = stretch.tables.path
        mode &= mode_for_traces([path], path if path.is_dir() else path.parent)
    write_tables(target, lengths, blocks, mode=mode)


class _Part:
    def __init__(self, stretch: EventRange, offsets: dict[str, int], delay: int) -> None:
        self._stretch, self._offsets, self._delay = stretch, offsets, delay
        tables = stretch.tables
        self.lengths = {name: tables.length(name) for name in TABLES}
        self.lengths |= {"events": stretch.stop - stretch.start, "readings": 0, "tensors": 0}
        for rows in self._rows("readings"):
            self.lengths["readings"] += len(rows)
            last = int((rows["first"] + rows["count"]).max(initial=0))
            self.lengths["tensors"] = max(self.lengths["tensors"], last)
        used = (rows["fingerprint"] for rows in self._rows("tensors"))
        highest = (int(rows[rows != DROPPED].max(initial=0)) + 1 for rows in used)
        self.lengths["fingerprints"] = min(max(highest, default=0), self.lengths["fingerprints"])

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        for block in self._rows(name):
            rows = block.copy()
            for column in TEXT_COLUMNS.get(name, ()):
                rows[column] += self._offsets["texts"]
            self._renumber(name, rows)
            yield rows

    def _rows(self, name: str) -> Iterator[np.ndarray]:
        tables, start, stop = self._stretch
        first, last = (start, stop) if name == "events" else (0, self.lengths[name])
        at = 0
        for block in tables.blocks(name):
            if name == "readings":
                yield block[(block["event"] >= start) & (block["event"] < stop)]
            elif at >= last:
                return
            else:
                yield block[max(first - at, 0) : last - at]
            at += len(block)

    def _renumber(self, name: str, rows: np.ndarray) -> None:
        offsets, start = self._offsets, self._stretch.start
        for column in {"events": ("seq", "parent", "link"), "readings": ("event",)}.get(name, ()):
            moved = rows[column] - start + offsets["events"]
            rows[column] = np.where(rows[column] >= start, moved, NO_EVENT)
        if name == "events":
            rows["time_ns"] += self._delay
        elif name == "readings":
            rows["first"] += offsets["tensors"]
        elif name == "tensors":
            rows["fingerprint"][rows["fingerprint"] != DROPPED] += offsets["fingerprints"]
            rows["value"][rows["value"] != 0] += offsets["values"]
        elif name == "texts":
            rows["start"] += offsets["heap"]


def _time(tables: Tables, seq: int) -> int:
    return int(tables.rows("events", seq, seq + 1)["time_ns"][0])
