"""One process's trace as plain records: texts looked up, JSON parsed, nothing interpreted."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import TraceError
from .fingerprint import scalar
from .schema import TEXT_ENCODING
from .tables import Tables
from .vocabulary import Note

Slot = tuple[str, str, tuple[int, ...]]


class Location(NamedTuple):
    file: str
    line: int
    function: str


class Record(NamedTuple):
    """One row of `events`. Equal details are one shared object: do not change them."""

    seq: int
    time_ns: int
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

    @property
    def hash(self) -> int:
        return int(self.fingerprint["hash"])

    @property
    def norm(self) -> float:
        return float(self.fingerprint["norm"])

    @property
    def value(self) -> float | None:
        """None unless it has exactly one element."""
        shape = self.layout.get("whole_shape", self.layout.get("shape"))
        return scalar(self.fingerprint) if shape is not None and set(shape) <= {1} else None

    @property
    def is_zero(self) -> bool:
        return self.norm == 0 and not self.fingerprint["nonfinite"]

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

    def tensors(self) -> dict[str, Tensor]:
        return self._file.tensors(self._first, self.count)


class TraceFile:
    def __init__(self, path: Path) -> None:
        """`path` is a finished file or a folder of segments."""
        self.path = path
        self.tables = Tables(path)
        self._texts: dict[int, str] = {}
        self._parsed: dict[int, Any] = {}

    def note(self, key: str) -> Any:
        """The last value written under `key`, or None."""
        return self._json(self._notes[key]) if key in self._notes else None

    def named_notes(self, prefix: Note) -> list[str]:
        return [key.removeprefix(prefix) for key in self._notes if key.startswith(prefix)]

    def records(self) -> Iterator[Record]:
        stacks: dict[int, tuple[Location, ...]] = {}
        for block in self.tables.blocks("events"):
            for row in block.tolist():
                seq, time_ns, _, thread, phase, kind, parent, link, subject, details, stack = row
                if stack not in stacks:
                    stacks[stack] = tuple(Location(*frame) for frame in self._json(stack) or ())
                head = (seq, time_ns, thread, phase, self._text(kind), parent, link)
                yield Record(*head, self._text(subject), self._json(details) or {}, stacks[stack])

    def readings(self) -> Iterator[Reading]:
        groups: dict[int, tuple[int, ...]] = {}
        for block in self.tables.blocks("readings"):
            for event, role, owner, replicas, count, first, rollup in block.tolist():
                if replicas not in groups:
                    groups[replicas] = tuple(self._json(replicas) or ())
                names = (self._text(role), self._text(owner))
                yield Reading(event, *names, groups[replicas], rollup, count, first, self)

    def tensors(self, first: int, count: int) -> dict[str, Tensor]:
        found = {}
        for name, layout, row in self.tables.rows("tensors", first, first + count).tolist():
            # A copy, or one row would keep its whole block in memory.
            fingerprint = self.tables.rows("fingerprints", row, row + 1).copy()[0]
            found[self._text(name)] = Tensor(self._text(name), self._json(layout), fingerprint)
        return found

    @cached_property
    def _notes(self) -> dict[str, int]:
        rows = self.tables.rows("notes", 0, self.tables.length("notes"))
        return {self._text(key): value for key, value in rows.tolist()}

    def _text(self, row: int) -> str:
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
                self._parsed[row] = json.loads(self._text(row) or "null")
            except ValueError as error:
                raise TraceError(f"{self.path} is damaged: text {row} is not JSON") from error
        return self._parsed[row]
