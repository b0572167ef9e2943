"""Appends one process's events, fingerprints and notes to a folder of segments."""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_copy, restrict
from ranktrace._tracer.format.fingerprint import FINGERPRINT, hashes_in
from ranktrace._tracer.format.schema import NO_EVENT, TABLES, TEXT_ENCODING, TINY_BYTES
from ranktrace._tracer.format.vocabulary import Phase
from ranktrace._tracer.format.writing.heading import ReadingHeader
from ranktrace._tracer.format.writing.segment import (
    EMPTY,
    Runner,
    Segment,
    SegmentPosition,
    run_now,
)

# Rows in the first segment. Later ones double, up to 32 times this.
_FIRST_CAPACITY = {
    "events": 2048,
    "readings": 4096,
    "tensors": 16384,
    "fingerprints": 4096,
    "values": 1024,
    "notes": 256,
    "texts": 2048,
    "heap": 131072,
    "commits": 2048,
}
_FIRST_BYTES = sum(_FIRST_CAPACITY[name] * dtype.itemsize for name, dtype in TABLES.items())
_MOST_GROWTH = 32
# Memory stays flat because old texts and fingerprints are forgotten, and stored again if needed.
_MOST_TEXTS, _MOST_FINGERPRINTS = 8192, 32768

_EVENTS, _READINGS, _TENSORS, _FINGERPRINTS, _VALUES, _NOTES, _TEXTS, _HEAP = range(len(TABLES))
_ROW_SIZES = [dtype.itemsize for dtype in TABLES.values()]
_FINGERPRINT_BYTES = FINGERPRINT.itemsize
_NO_ROWS = [bytearray()] * len(TABLES)
_event_row = struct.Struct("<qqIHHIqqIII").pack
_reading_row = struct.Struct("<qIIIIQQ").pack
_two_texts = struct.Struct("<II").pack  # a note, or the first half of a row of `tensors`
_two_rows = struct.Struct("<QQ").pack  # the second half
_text_row = struct.Struct("<QI").pack

to_json = json.JSONEncoder(separators=(",", ":")).encode

# How far the segment is filled, and each table's rows that wait for the next commit.
# Replaced in one assignment, so that a KeyboardInterrupt cannot leave it half updated.
_State = tuple[Segment | None, SegmentPosition, list[bytearray]]


class _Texts(dict[str, int]):
    """The row of each text, which is stored when it is first looked up."""

    def __init__(self, store: Callable[[str], int]) -> None:
        self._store = store

    def __missing__(self, text: str) -> int:
        if len(self) > _MOST_TEXTS:
            self.clear()
        row = self[text] = self._store(text)
        return row


class _Prepared:
    """A heading in one writer's row numbers, and what was last written under it."""

    __slots__ = ("columns", "last", "names", "salts", "starts", "texts", "tiny")

    def __init__(self, heading: ReadingHeader, texts: _Texts) -> None:
        self.texts = texts
        self.columns = (texts[heading.owner], texts[heading.replicas], len(heading.tensors))
        self.starts = [_two_texts(texts[name], texts[layout]) for name, layout in heading.tensors]
        self.salts = [hash(layout) for _, layout in heading.tensors]
        self.names = "\0".join([name for name, _ in heading.tensors]).encode(*TEXT_ENCODING)
        self.tiny = {position: TINY_BYTES * order for order, position in enumerate(heading.tiny)}
        self.last = (-1, b"", b"", 0)  # the segment's number, hashes, rows of `tensors`, roll-up


class Writer:
    """Nothing counts until `commit`. Not thread-safe. It runs for every event, so it is terse."""

    def __init__(
        self, folder: Path, largest_segment: float = math.inf, run: Runner = run_now
    ) -> None:
        """Detail is dropped a segment at a time, so a small size limit needs small segments."""
        self._run = run
        run(lambda: folder.mkdir(parents=True), 0)
        self._most_growth = min(largest_segment / _FIRST_BYTES, _MOST_GROWTH)
        self._folder, self._segments, self._mode = folder, 0, EVERYONE
        self._state: _State = (None, EMPTY, _no_rows())
        self._texts = _Texts(self._store_text)
        self._stored: dict[int, bytes] = {}  # by hash and layout: rows of fingerprint and value

    def add_event(
        self,
        kind: str,
        phase: Phase,
        time_ns: int,
        step: int = 0,
        thread: int = 0,
        parent: int = NO_EVENT,
        link: int = NO_EVENT,
        subject: str = "",
        details: str = "",
        stack: str = "",
    ) -> int:
        """Return the event's sequence number. `details` and `stack` are JSON."""
        seq, texts = self._next_row(_EVENTS), self._texts
        self._state[2][_EVENTS] += _event_row(
            seq, time_ns, step, thread, phase, texts[kind], parent, link,
            texts[subject], texts[details], texts[stack],
        )  # fmt: skip
        return seq

    def add_reading(
        self,
        event: int,
        role: str,
        tensors: Sequence[tuple[str, str]],
        fingerprints: np.ndarray,
        owner: str = "",
        replicas: str = "",
        values: Mapping[int, bytes] | None = None,
    ) -> None:
        """`add_rows` for a reading that is made once. `values` go by their tensors' positions."""
        tiny = sorted((values or {}).items())
        heading = ReadingHeader(tensors, owner, replicas, [position for position, _ in tiny])
        padded = b"".join(value.ljust(TINY_BYTES, b"\0") for _, value in tiny)
        self.add_rows(event, role, heading, fingerprints.tobytes(), padded)

    def add_rows(
        self, event: int, role: str, heading: ReadingHeader, fingerprints: bytes, values: bytes
    ) -> None:
        """With a row of `fingerprints` for each tensor, and one of `values` for each tiny one."""
        prepared: _Prepared | None = heading.prepared
        if prepared is None or prepared.texts is not self._texts:
            prepared = heading.prepared = _Prepared(heading, self._texts)
        hashes = hashes_in(fingerprints)
        segment, last_hashes, rows, rollup = prepared.last
        if (packed := hashes.tobytes()) != last_hashes or segment != self._segments:
            rows = self._store_fingerprints(prepared, hashes, fingerprints, values)
            digest = blake2b(packed + prepared.names, digest_size=8).digest()
            rollup = int.from_bytes(digest, "little")
            prepared.last = (self._segments, packed, rows, rollup)
        first, pending = self._next_row(_TENSORS), self._state[2]
        pending[_TENSORS] += rows
        pending[_READINGS] += _reading_row(
            event, self._texts[role], *prepared.columns, first, rollup
        )

    def add_note(self, key: str, value: Any) -> None:
        self._state[2][_NOTES] += _two_texts(self._texts[key], self._store_text(to_json(value)))

    @property
    def segments(self) -> int:
        return self._segments

    def restrict_like(self, original: str) -> None:
        """Limit the trace to those who can read a file. Call it before adding any of that file."""
        self._run(lambda: self._restrict(mode_for_copy(original, self._folder)), 0)

    def commit(self) -> None:
        """Hand everything added so far to the kernel, where it survives this process."""
        segment, mark, pending = self._state
        if any(pending):
            while segment is None or (after := segment.append(mark, pending)) is None:
                segment, mark, _ = self._next_segment()
            self._state = (segment, after, _no_rows())

    def close(self) -> None:
        """Release the file, once the runner has done all jobs. What is not committed is dropped."""
        segment, mark, _ = self._state
        self._state = (None, mark, _no_rows())
        if segment is not None:
            segment.close()

    def _restrict(self, mode: int) -> None:
        if self._mode & mode != self._mode:
            self._mode &= mode
            for path in self._folder.glob("*.h5"):
                restrict(path, mode)

    def _store_fingerprints(
        self, prepared: _Prepared, hashes: memoryview, fingerprints: bytes, values: bytes
    ) -> bytes:
        """Those that are new. Returns the rows of `tensors`."""
        stored, pending, size = self._stored, self._state[2], _FINGERPRINT_BYTES
        if len(stored) > _MOST_FINGERPRINTS:
            stored.clear()
        row, ends = self._next_row(_FINGERPRINTS), []
        new_rows, tiny = pending[_FINGERPRINTS], prepared.tiny
        for position, key in enumerate(map(add, hashes, prepared.salts)):
            if (end := stored.get(key)) is None:
                value = 0
                if position in tiny:
                    pending[_VALUES] += values[tiny[position] : tiny[position] + TINY_BYTES]
                    value = self._next_row(_VALUES)
                new_rows += fingerprints[position * size : (position + 1) * size]
                end = stored[key] = _two_rows(row, value)
                row += 1
            ends.append(end)
        return b"".join(map(add, prepared.starts, ends))

    def _next_segment(self) -> _State:
        old, (totals, _, commits), pending = self._state
        number = self._segments
        self._stored.clear()  # so that no later commit depends on an old segment's detail
        growth = min(2**number, self._most_growth)
        capacity = {name: math.ceil(rows * growth) for name, rows in _FIRST_CAPACITY.items()}
        if old is not None and commits and growth < 1:
            capacity = _in_proportion(old.rows_used(totals, commits), growth)
        for name, chunk, size in zip(TABLES, pending, _ROW_SIZES, strict=True):
            capacity[name] = max(capacity[name], 2 * len(chunk) // size)
        path = self._folder / f"{number:06}.h5"
        segment = Segment(path, capacity, totals, self._run)
        self._run(lambda: restrict(path, self._mode), 0)
        self._segments, self._state = number + 1, (segment, (totals, *EMPTY[1:]), pending)
        if old is not None:
            old.mark_followed()
            self._run(old.close, 0)
        return self._state

    def _next_row(self, table: int) -> int:
        _, mark, pending = self._state
        return mark[0][table] + len(pending[table]) // _ROW_SIZES[table]

    def _store_text(self, text: str) -> int:
        data, pending = text.encode(*TEXT_ENCODING), self._state[2]
        start, row = self._next_row(_HEAP), self._next_row(_TEXTS)
        pending[_HEAP] += data
        pending[_TEXTS] += _text_row(start, len(data))
        return row


def _in_proportion(rows: Mapping[str, int], growth: float) -> dict[str, int]:
    """Capacities that fill evenly, or each small file's own overhead would use up a small limit."""
    used = sum(rows[name] * dtype.itemsize for name, dtype in TABLES.items())
    capacity = {}
    for name, count in rows.items():
        least = _FIRST_CAPACITY[name] / 16  # for tables that grow only now and then
        capacity[name] = math.ceil(growth * max(count * _FIRST_BYTES / used, least))
    return capacity


def _no_rows() -> list[bytearray]:
    return list(map(bytearray.copy, _NO_ROWS))
