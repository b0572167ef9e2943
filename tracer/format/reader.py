"""One process's trace as plain records: texts looked up, JSON parsed, nothing interpreted."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .dtypes import as_numbers, storage_dtype
from .errors import TraceError
from .schema import DROPPED, NO_EVENT, TEXT_ENCODING
from .tables import Tables
from .vocabulary import Note

Key = tuple[str, str]  # a tensor's owner and name
Slot = tuple[str, str, tuple[int, ...]]


class Location(NamedTuple):
    file: str
    line: int
    function: str


class Record(NamedTuple):
    """One row of `events`. Equal details are one shared object: do not change them."""

    seq: int
    time_ns: int
    step: int  # provisional
    thread: int
    phase: int
    kind: str
    parent: int
    link: int
    subject: str
    details: dict[str, Any]
    stack: tuple[Location, ...]


class Tensor(NamedTuple):
    name: str
    layout: dict[str, Any]
    fingerprint: np.void
    tiny: bytes | None = None  # its bytes, and zeros after them

    @property
    def hash(self) -> int:
        return int(self.fingerprint["hash"])

    @property
    def norm(self) -> float:
        return float(self.fingerprint["norm"])

    @property
    def values(self) -> np.ndarray | None:
        """None unless it is tiny."""
        if self.tiny is None:
            return None
        shape, dtype = self.layout["shape"], self.layout["dtype"]
        stored = np.frombuffer(self.tiny, storage_dtype(dtype), math.prod(shape))
        return as_numbers(stored, dtype).reshape(shape)

    @property
    def value(self) -> float | None:
        """None unless it is one real number."""
        values = self.values
        is_real = values is not None and values.size == 1 and values.dtype.kind != "c"
        return float(values.item()) if values is not None and is_real else None

    @property
    def is_finite(self) -> bool:
        return not self.fingerprint["nonfinite"]

    @property
    def is_zero(self) -> bool:
        return self.norm == 0 and self.is_finite

    def same_as(self, other: "Tensor") -> bool:
        return self.hash == other.hash and self.layout == other.layout


@dataclass(frozen=True, slots=True)
class Reading:
    """Tensors read together: one event, one role, one owner, one set of replicas."""

    event: int
    role: str
    owner: str
    replicas: tuple[int, ...]  # the ranks declared to hold the same values; empty if undeclared
    rollup: int  # equal for equal names and values, so that most comparisons end here
    count: int
    _first: int
    _file: "TraceFile"

    @property
    def slot(self) -> Slot:
        """What tells it from the other readings of its event."""
        return self.role, self.owner, self.replicas

    @property
    def has_detail(self) -> bool:
        """False if its tensors were dropped to keep the run within its size."""
        first = self._file.tables.rows("tensors", self._first, self._first + 1)
        return bool(first["fingerprint"][0] != DROPPED)

    def tensors(self) -> dict[str, Tensor]:
        """Empty without detail."""
        return self._file.tensors(self._first, self.count)

    def shapes(self) -> dict[str, list[int]]:
        """Without reading a fingerprint. Empty without detail."""
        return self._file.shapes(self._first, self.count)

    def column(self, field: str) -> dict[Key, Any]:
        """One field of each fingerprint, which is far quicker to get than the tensors."""
        return self._file.column(self._first, self.count, self.owner, field)


class TraceFile:
    def __init__(self, path: Path) -> None:
        """`path` is a finished file or a folder of segments."""
        self.path = path
        self.tables = Tables(path)
        self._texts: dict[int, str] = {}
        self._keys: dict[tuple[str, bytes], list[Key]] = {}
        self._parsed: dict[int, Any] = {}

    def note(self, key: str) -> Any:
        """The last value written under `key`, or None."""
        return self._json(self._notes[key]) if key in self._notes else None

    def named_notes(self, prefix: Note) -> list[str]:
        return [key.removeprefix(prefix) for key in self._notes if key.startswith(prefix)]

    def records(self) -> Iterator[Record]:
        stacks: dict[int, tuple[Location, ...]] = {}
        for block in self.tables.blocks("events"):
            for row in block[block["seq"] != NO_EVENT].tolist():
                *head, kind, parent, link, subject, details, stack = row
                if stack not in stacks:
                    stacks[stack] = tuple(Location(*frame) for frame in self._json(stack) or ())
                head += (self.text(kind), parent, link, self.text(subject))
                yield Record._make([*head, self._json(details) or {}, stacks[stack]])

    def readings(self) -> Iterator[Reading]:
        groups: dict[int, tuple[int, ...]] = {}
        for block in self.tables.blocks("readings"):
            rows = block[block["event"] != NO_EVENT].tolist()
            for event, role, owner, replicas, count, first, rollup in rows:
                if replicas not in groups:
                    groups[replicas] = tuple(self._json(replicas) or ())
                names = (self.text(role), self.text(owner))
                yield Reading(event, *names, groups[replicas], rollup, count, first, self)

    def tensors(self, first: int, count: int) -> dict[str, Tensor]:
        rows, fingerprints = self._detail(first, count)
        found = {}
        for (name, layout, _, value), fingerprint in zip(rows.tolist(), fingerprints, strict=True):
            tiny = self.tables.rows("values", value - 1, value).tobytes() if value else None
            found[self.text(name)] = Tensor(self.text(name), self._json(layout), fingerprint, tiny)
        return found

    def shapes(self, first: int, count: int) -> dict[str, list[int]]:
        rows = self.tables.rows("tensors", first, first + count).tolist()
        return {
            self.text(name): self._json(layout).get("shape", [])
            for name, layout, fingerprint, _ in rows
            if fingerprint != DROPPED
        }

    def column(self, first: int, count: int, owner: str, field: str) -> dict[Key, Any]:
        rows, fingerprints = self._detail(first, count)
        names = rows["name"].tobytes()
        if (owner, names) not in self._keys:
            self._keys[owner, names] = [(owner, self.text(row)) for row in rows["name"].tolist()]
        return dict(zip(self._keys[owner, names], fingerprints[field].tolist(), strict=True))

    def _detail(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.tables.rows("tensors", first, first + count)
        rows = rows[:0] if len(rows) and rows["fingerprint"][0] == DROPPED else rows
        return rows, self.tables.take("fingerprints", rows["fingerprint"])

    @cached_property
    def _notes(self) -> dict[str, int]:
        rows = self.tables.rows("notes", 0, self.tables.length("notes"))
        return {self.text(key): value for key, value in rows.tolist()}

    def text(self, row: int) -> str:
        if row not in self._texts:
            start, size = self.tables.rows("texts", row, row + 1)[0].tolist()
            data = self.tables.rows("heap", start, start + size).tobytes()
            try:
                self._texts[row] = data.decode(*TEXT_ENCODING)
            except UnicodeDecodeError as error:
                raise TraceError(f"{self.path} is damaged: text {row} is not UTF-8") from error
        return self._texts[row]

    def _json(self, row: int) -> Any:
        if row not in self._parsed:
            try:
                self._parsed[row] = json.loads(self.text(row) or "null")
            except ValueError as error:
                raise TraceError(f"{self.path} is damaged: text {row} is not JSON") from error
        return self._parsed[row]
