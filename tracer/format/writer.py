"""Appends one process's events, fingerprints and notes to a folder of segments."""

import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .schema import NO_EVENT, TABLES, TEXT_ENCODING, TINY_BYTES
from .segment import Mark, Segment
from .vocabulary import Phase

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

_TABLE_INDEX = {name: index for index, name in enumerate(TABLES)}
_EVENT = struct.Struct("<qqIHHIqqIII")
_READING = struct.Struct("<qIIIIQQ")
_TENSOR = struct.Struct("<IIQQ")
_NOTE = struct.Struct("<II")
_TEXT = struct.Struct("<QI")

to_json = json.JSONEncoder(separators=(",", ":")).encode


class _State(NamedTuple):
    """Replaced in one assignment, so that a KeyboardInterrupt cannot leave it half updated."""

    segment: Segment | None
    segments: int
    mark: Mark
    committed: tuple[int, ...]
    pending: tuple[bytearray, ...]


class Writer:
    """Nothing counts until `commit`. Not thread-safe."""

    def __init__(self, folder: Path, largest_segment: float = math.inf) -> None:
        """Detail is dropped a segment at a time, so a small size limit needs small segments."""
        folder.mkdir(parents=True)
        self._most_growth = min(largest_segment / _FIRST_BYTES, _MOST_GROWTH)
        self._folder = folder
        self._state = _State(None, 0, Mark(), (0,) * len(TABLES), _no_rows())
        self._texts: dict[str, int] = {}
        self._fingerprints: dict[
            tuple[int, str], tuple[int, int]
        ] = {}  # rows there and in `values`

    def add_event(
        self,
        kind: str,
        phase: Phase,
        *,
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
        seq, text = self._next_row("events"), self._text
        columns = (text(kind), parent, link, text(subject), text(details), text(stack))
        return self._add("events", _EVENT.pack(seq, time_ns, step, thread, phase, *columns))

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
        """`tensors` holds each fingerprint's name and layout. Layouts and replicas are JSON.

        `values` holds the bytes of the tiny ones, by their position.
        """
        text, hashes = self._text, fingerprints["hash"]
        stored, size = memoryview(fingerprints.tobytes()), fingerprints.itemsize
        if len(self._fingerprints) > _MOST_FINGERPRINTS:
            self._fingerprints.clear()
        rows = bytearray()
        for index, ((name, layout), value) in enumerate(zip(tensors, hashes.tolist(), strict=True)):
            known = self._fingerprints.get((value, layout))
            if known is None:
                row = self._add("fingerprints", stored[index * size : (index + 1) * size])
                tiny = values.get(index) if values else None
                kept = 0 if tiny is None else 1 + self._add("values", tiny.ljust(TINY_BYTES, b"\0"))
                known = self._fingerprints[value, layout] = (row, kept)
            rows += _TENSOR.pack(text(name), text(layout), *known)
        names = "\0".join([name for name, _ in tensors]).encode(*TEXT_ENCODING)
        digest = hashlib.blake2b(hashes.tobytes() + names, digest_size=8).digest()
        columns = (len(tensors), self._add("tensors", rows), int.from_bytes(digest, "little"))
        self._add(
            "readings", _READING.pack(event, text(role), text(owner), text(replicas), *columns)
        )

    def add_note(self, key: str, value: Any) -> None:
        self._add("notes", _NOTE.pack(self._text(key), self._store_text(to_json(value))))

    def commit(self) -> None:
        """Hand everything added so far to the kernel, where it survives this process."""
        state = self._state
        if not any(state.pending):
            return
        if state.segment is None or not state.segment.fits(state.mark, state.pending):
            state = self._next_segment()
        assert state.segment is not None
        mark = state.segment.append(state.mark, state.pending)
        committed = tuple(
            total + after - before
            for total, after, before in zip(
                state.committed, mark.rows, state.mark.rows, strict=True
            )
        )
        self._state = _State(state.segment, state.segments, mark, committed, _no_rows())

    def close(self) -> None:
        """Release the file. What is not committed is dropped."""
        state = self._state
        self._state = state._replace(segment=None, pending=_no_rows())
        if state.segment is not None:
            state.segment.close()

    def _next_segment(self) -> _State:
        old = self._state
        self._fingerprints.clear()  # so that no later commit depends on an old segment's detail
        growth = min(2**old.segments, self._most_growth)
        capacity = {name: math.ceil(rows * growth) for name, rows in _FIRST_CAPACITY.items()}
        for (name, dtype), chunk in zip(TABLES.items(), old.pending, strict=True):
            capacity[name] = max(capacity[name], 2 * len(chunk) // dtype.itemsize)
        segment = Segment(self._folder / f"{old.segments:06}.h5", capacity, old.committed)
        self._state = old._replace(segment=segment, segments=old.segments + 1, mark=Mark())
        if old.segment is not None:
            old.segment.close()
        return self._state

    def _next_row(self, table: str) -> int:
        index, state = _TABLE_INDEX[table], self._state
        return state.committed[index] + len(state.pending[index]) // TABLES[table].itemsize

    def _add(self, table: str, rows: bytes | bytearray | memoryview) -> int:
        first = self._next_row(table)
        self._state.pending[_TABLE_INDEX[table]].extend(rows)
        return first

    def _text(self, text: str) -> int:
        row = self._texts.get(text)
        if row is None:
            if len(self._texts) > _MOST_TEXTS:
                self._texts.clear()
            row = self._texts[text] = self._store_text(text)
        return row

    def _store_text(self, text: str) -> int:
        data = text.encode(*TEXT_ENCODING)
        return self._add("texts", _TEXT.pack(self._add("heap", data), len(data)))


def _no_rows() -> tuple[bytearray, ...]:
    return tuple([bytearray() for _ in TABLES])
