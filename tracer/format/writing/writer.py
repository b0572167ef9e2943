"""Appends one process's events, fingerprints and notes to a folder of segments.

The recorder calls this for every event and every reading, so rows are packed with `struct` and not
with NumPy, and whatever repeats from step to step is worked out once.
"""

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
from ranktrace._tracer.format.writing.reading_header import ReadingHeader
from ranktrace._tracer.format.writing.segment import (
    Runner,
    Segment,
    SegmentPosition,
    run_now,
    start_position,
)

SegmentLimit = float | Callable[[], float]  # bytes; a function is asked for each new segment

# Rows in the first segment. Each later one is twice as large, up to _MOST_GROWTH times this.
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
# A table that grows only now and then keeps at least this share of its usual capacity.
_LEAST_SHARE = 1 / 16
# Memory stays flat because old texts and fingerprints are forgotten, and stored again if needed.
_MOST_TEXTS = 8192
_MOST_FINGERPRINTS = 32768

_EVENTS, _READINGS, _TENSORS, _FINGERPRINTS, _VALUES, _NOTES, _TEXTS, _HEAP = range(len(TABLES))
_ROW_SIZES = [dtype.itemsize for dtype in TABLES.values()]
_FINGERPRINT_BYTES = FINGERPRINT.itemsize
_NO_ROWS = [bytearray()] * len(TABLES)

# These follow the dtypes in schema.py. A row of `tensors` is packed in two halves: the first is the
# same in every step, and the second is the same for equal tensors.
_pack_event = struct.Struct("<qqIHHIqqIII").pack
_pack_reading = struct.Struct("<qIIIIQQ").pack
_pack_name_and_layout = struct.Struct("<II").pack
_pack_fingerprint_and_value = struct.Struct("<QQ").pack
_pack_note = struct.Struct("<II").pack
_pack_text = struct.Struct("<QI").pack

to_json = json.JSONEncoder(separators=(",", ":")).encode


class _State:
    """The open segment, how far it is filled, and each table's rows that await the next commit.

    The writer replaces it in one assignment, so a KeyboardInterrupt cannot leave it half updated.
    """

    __slots__ = ("pending", "position", "segment")

    def __init__(
        self, segment: Segment | None, position: SegmentPosition, pending: list[bytearray]
    ) -> None:
        self.segment = segment
        self.position = position
        self.pending = pending


class _TextRows(dict[str, int]):
    """The row of each text in the table `texts`. A text is stored when it is first looked up."""

    def __init__(self, store: Callable[[str], int]) -> None:
        self._store = store

    def __missing__(self, text: str) -> int:
        if len(self) > _MOST_TEXTS:
            self.clear()
        row = self[text] = self._store(text)
        return row


class _PreparedHeader:
    """A reading's header in one writer's row numbers, and what was last written under it."""

    __slots__ = ("columns", "first_halves", "last", "layout_hashes", "names", "texts", "tiny")

    def __init__(self, header: ReadingHeader, texts: _TextRows) -> None:
        tensors = header.tensors
        self.texts = texts
        self.columns = (texts[header.owner], texts[header.replicas], len(tensors))  # of `readings`
        self.first_halves = [
            _pack_name_and_layout(texts[name], texts[layout]) for name, layout in tensors
        ]
        self.layout_hashes = [hash(layout) for _, layout in tensors]
        self.names = "\0".join([name for name, _ in tensors]).encode(*TEXT_ENCODING)
        # By a tiny tensor's position, where its bytes start among the reading's values.
        self.tiny = {position: TINY_BYTES * order for order, position in enumerate(header.tiny)}
        # The segment's number, the hashes, the rows of `tensors`, and the roll-up hash.
        self.last = (-1, b"", b"", 0)


class Writer:
    """Writes one process's trace. Nothing counts until `commit`. Not thread-safe."""

    def __init__(
        self, folder: Path, largest_segment: SegmentLimit = math.inf, run: Runner = run_now
    ) -> None:
        """Detail is dropped a segment at a time, so a small size limit needs small segments."""
        self._run = run
        run(lambda: folder.mkdir(parents=True), 0)
        self._folder = folder
        self._mode = EVERYONE
        self._largest_segment = largest_segment
        self._segments = 0
        self._state = _State(None, start_position((0,) * len(TABLES)), _no_rows())
        self._texts = _TextRows(self._store_text)
        # The second half of a row of `tensors`, by the sum of a tensor's and its layout's hashes.
        self._second_halves: dict[int, bytes] = {}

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
        """Add a row of `events`, and return its sequence number. `details` and `stack` are JSON."""
        seq = self._next_row(_EVENTS)
        texts = self._texts
        self._state.pending[_EVENTS] += _pack_event(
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
        """Add a reading whose header is not used again. `values` go by their tensors' positions."""
        tiny = sorted((values or {}).items())
        header = ReadingHeader(tensors, owner, replicas, [position for position, _ in tiny])
        padded = b"".join(value.ljust(TINY_BYTES, b"\0") for _, value in tiny)
        self.add_rows(event, role, header, fingerprints.tobytes(), padded)

    def add_rows(
        self, event: int, role: str, header: ReadingHeader, fingerprints: bytes, values: bytes
    ) -> None:
        """Add a reading, from each tensor's packed fingerprint and each tiny one's padded bytes."""
        prepared: _PreparedHeader | None = header.prepared
        if prepared is None or prepared.texts is not self._texts:  # or prepared for another writer
            prepared = header.prepared = _PreparedHeader(header, self._texts)
        hashes = hashes_in(fingerprints)
        packed_hashes = hashes.tobytes()
        last_segment, last_hashes, tensor_rows, rollup = prepared.last
        if packed_hashes != last_hashes or last_segment != self._segments:
            tensor_rows = self._store_fingerprints(prepared, hashes, fingerprints, values)
            digest = blake2b(packed_hashes + prepared.names, digest_size=8).digest()
            rollup = int.from_bytes(digest, "little")
            prepared.last = (self._segments, packed_hashes, tensor_rows, rollup)
        first_tensor = self._next_row(_TENSORS)
        pending = self._state.pending
        pending[_TENSORS] += tensor_rows
        pending[_READINGS] += _pack_reading(
            event, self._texts[role], *prepared.columns, first_tensor, rollup
        )

    def add_note(self, key: str, value: Any) -> None:
        """Add a note, which replaces any earlier one with that key."""
        row = _pack_note(self._texts[key], self._store_text(to_json(value)))
        self._state.pending[_NOTES] += row

    @property
    def segments(self) -> int:
        """How many segments have been started."""
        return self._segments

    def restrict_like(self, original: str) -> None:
        """Limit the trace to those who can read a file. Call it before adding any of that file."""
        self._run(lambda: self._restrict(mode_for_copy(original, self._folder)), 0)

    def commit(self) -> None:
        """Hand everything added so far to the kernel, where it survives this process."""
        state = self._state
        if not any(state.pending):
            return
        while True:
            if state.segment is not None:
                position = state.segment.append(state.position, state.pending)
                if position is not None:
                    self._state = _State(state.segment, position, _no_rows())
                    return
            state = self._start_segment()

    def close(self) -> None:
        """Release the file, once the runner has done all jobs. What is not committed is dropped."""
        state = self._state
        self._state = _State(None, state.position, _no_rows())
        if state.segment is not None:
            state.segment.close()

    def _restrict(self, mode: int) -> None:
        if self._mode & mode != self._mode:
            self._mode &= mode
            for path in self._folder.glob("*.h5"):
                restrict(path, mode)

    def _store_fingerprints(
        self, prepared: _PreparedHeader, hashes: memoryview, fingerprints: bytes, values: bytes
    ) -> bytes:
        """Store the fingerprints and values that are new. Return the rows of `tensors`."""
        known = self._second_halves
        if len(known) > _MOST_FINGERPRINTS:
            known.clear()
        pending = self._state.pending
        new_fingerprints = pending[_FINGERPRINTS]
        row = self._next_row(_FINGERPRINTS)
        tiny = prepared.tiny
        second_halves = []
        for position, key in enumerate(map(add, hashes, prepared.layout_hashes)):
            second_half = known.get(key)
            if second_half is None:
                value = 0
                if position in tiny:
                    pending[_VALUES] += values[tiny[position] : tiny[position] + TINY_BYTES]
                    value = self._next_row(_VALUES)  # its row plus 1
                start = position * _FINGERPRINT_BYTES
                new_fingerprints += fingerprints[start : start + _FINGERPRINT_BYTES]
                second_half = known[key] = _pack_fingerprint_and_value(row, value)
                row += 1
            second_halves.append(second_half)
        return b"".join(map(add, prepared.first_halves, second_halves))

    def _start_segment(self) -> _State:
        old = self._state
        totals, _, _ = old.position
        self._second_halves.clear()  # so that no later commit depends on an old segment's detail
        path = self._folder / f"{self._segments:06}.h5"
        segment = Segment(path, self._next_capacity(), totals, self._run)
        self._run(lambda: restrict(path, self._mode), 0)
        new = _State(segment, start_position(totals), old.pending)
        self._segments += 1
        self._state = new
        if old.segment is not None:
            old.segment.mark_followed()
            self._run(old.segment.close, 0)
        return new

    def _next_capacity(self) -> dict[str, int]:
        """Return the rows of each table in the next segment, with room for what is pending."""
        state = self._state
        totals, _, commits = state.position
        limit = self._largest_segment
        largest = limit() if callable(limit) else limit
        growth = min(2**self._segments, largest / _FIRST_BYTES, _MOST_GROWTH)
        if state.segment is not None and commits and growth < 1:
            capacity = _capacity_in_proportion(state.segment.rows_used(totals, commits), growth)
        else:
            capacity = {name: math.ceil(rows * growth) for name, rows in _FIRST_CAPACITY.items()}
        for name, pending, row_size in zip(TABLES, state.pending, _ROW_SIZES, strict=True):
            capacity[name] = max(capacity[name], 2 * len(pending) // row_size)
        return capacity

    def _next_row(self, table: int) -> int:
        state = self._state
        committed_rows = state.position[0]
        return committed_rows[table] + len(state.pending[table]) // _ROW_SIZES[table]

    def _store_text(self, text: str) -> int:
        data = text.encode(*TEXT_ENCODING)
        start = self._next_row(_HEAP)
        row = self._next_row(_TEXTS)
        pending = self._state.pending
        pending[_HEAP] += data
        pending[_TEXTS] += _pack_text(start, len(data))
        return row


def _capacity_in_proportion(rows_used: Mapping[str, int], growth: float) -> dict[str, int]:
    """Return capacities in the proportions of the last segment's rows, so that tables fill evenly.

    Under a small size limit, the overhead of many half-empty files would otherwise use it up.
    """
    bytes_used = sum(rows_used[name] * dtype.itemsize for name, dtype in TABLES.items())
    capacity = {}
    for name, count in rows_used.items():
        least = _FIRST_CAPACITY[name] * _LEAST_SHARE
        capacity[name] = math.ceil(growth * max(count * _FIRST_BYTES / bytes_used, least))
    return capacity


def _no_rows() -> list[bytearray]:
    return list(map(bytearray.copy, _NO_ROWS))
