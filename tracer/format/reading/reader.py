"""One process's trace as plain records: texts are looked up and JSON is parsed, but no more.

`TraceFile` is what the analyzer reads. It yields the rows of `events` and `readings`, and loads a
reading's tensors only when they are asked for. analyzer/trace/events.py joins the rows into calls.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.locations import Location, shown_stack
from ranktrace._tracer.format.reading.digests import Digest, Digests, TensorKey
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.reading.texts import RowCache, TextTable
from ranktrace._tracer.format.reading.validation import note_schema
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT
from ranktrace._tracer.format.tensor import RecordedTensor, number_in
from ranktrace._tracer.format.vocabulary import Note

__all__ = [
    "EventRow",
    "Location",
    "Reading",
    "ReadingSlot",
    "RecordedTensor",
    "TensorKey",
    "TraceFile",
]

ReadingSlot = tuple[str, str, tuple[int, ...]]  # a reading's role, owner and replicas

_LONGEST_QUOTED_KEY = 100  # in a message; a crafted file's may be huge


class EventRow(NamedTuple):
    """One row of `events`. Equal details are one shared object: do not change them."""

    seq: int
    time_ns: int
    step: int  # as the recorder predicted it
    thread: int
    phase: int
    kind: str
    parent: int
    link: int
    subject: str
    details: dict[str, Any]
    stack: tuple[Location, ...]


@dataclass(slots=True, unsafe_hash=True)  # not frozen, which is five times as slow to construct
class Reading:
    """Tensors that were read together: one event, one role, one owner, one set of replicas.

    A reading's *detail* is its tensors' names and fingerprints. That may have been dropped to keep
    the run within its size. Then `rollup` and `count` are left, and the methods return nothing.
    """

    event: int
    role: str
    owner: str  # the label of the model or optimizer that the tensors belong to, or empty
    replicas: tuple[int, ...]  # the ranks declared to hold the same values; empty if undeclared
    rollup: int  # a hash of all names and values, so that most comparisons end here
    count: int  # of tensors
    row: int
    _file: "TraceFile"

    @property
    def slot(self) -> ReadingSlot:
        """What tells this reading from the others of its event."""
        return self.role, self.owner, self.replicas

    @property
    def has_detail(self) -> bool:
        return not self.count or bool(len(self._file.tensor_rows(self.row)))

    @property
    def digest(self) -> Digest:
        """A summary of the tensors that stays in memory."""
        return self._file.digests.of(self.row)

    @property
    def value(self) -> float | None:
        """The first tensor's value, if that is one real number."""
        digest = self.digest
        tiny = self._file.tiny(digest.first_value)
        return number_in(tiny, digest.contents.layouts[0]) if tiny else None

    def tensors(self) -> dict[str, RecordedTensor]:
        """Return the tensors by name."""
        return self._file.tensors(self.row)

    def fingerprints(self) -> np.ndarray:
        """Return the fingerprints, in the tensors' order."""
        numbers = self._file.tensor_rows(self.row)["fingerprint"]
        return self._file.tables.take("fingerprints", numbers)

    def shapes(self) -> dict[str, list[int]]:
        """Return the tensors' shapes by name, without reading a fingerprint."""
        return self._file.shapes(self.row)

    def column(self, field: str) -> dict[TensorKey, Any]:
        """Return one field of each fingerprint, which is far quicker to get than the tensors."""
        return self._file.column(self.row, self.owner, field)


class TraceFile:
    """The trace of one process, finished or live."""

    def __init__(self, source: Path | Tables) -> None:
        """A path is that of a finished file or of a folder of segments."""
        self.tables = source if isinstance(source, Tables) else Tables(source)
        self._texts = TextTable(self.tables)
        self.digests = Digests(self.tables, self._texts)
        self._details = RowCache(self._texts.details)
        self._replicas = RowCache(self._parse_replicas)
        self._stacks = RowCache(self._parse_stack)
        self._parsed_notes: dict[str, Any] = {}
        # By owner and the packed text rows of the names, which most readings share.
        self._tensor_keys: dict[tuple[str, bytes], list[TensorKey]] = {}

    @property
    def path(self) -> Path:
        return self.tables.path

    def text(self, row: int) -> str:
        """Return a row of the table `texts`."""
        return self._texts.plain[row]

    # Notes

    def note(self, key: str) -> Any:
        """Return the last value that was written under `key`, or None."""
        if key in self._note_rows and key not in self._parsed_notes:
            self._parsed_notes[key] = self._parse_note(key)
        return self._parsed_notes.get(key)

    def named_notes(self, prefix: Note) -> list[str]:
        """Return the names after a prefix, such as the paths of all `source:` notes."""
        return [key.removeprefix(prefix) for key in self._note_rows if key.startswith(prefix)]

    # Events

    def records(self, rows: range | None = None) -> Iterator[EventRow]:
        """Yield the rows of `events` in a range, or all, except those that were dropped."""
        texts, details, stacks = self._texts.plain, self._details, self._stacks
        for _, block in self._blocks("events", rows):
            for row in block:
                seq, time_ns, step, thread, phase, kind, parent, link, subject, detail, stack = row
                if seq != NO_EVENT:
                    yield EventRow(
                        seq, time_ns, step, thread, phase, texts[kind], parent, link,
                        texts[subject], details[detail], stacks[stack],
                    )  # fmt: skip

    def has_event(self, *kinds: str) -> bool:
        """Return whether there is an event of one of these kinds, without parsing any."""
        for rows in self.tables.blocks("events"):
            if any(self.text(kind) in kinds for kind in np.unique(rows["kind"]).tolist()):
                return True
        return False

    @property
    def last_event_seconds(self) -> float:
        """The time of the last row of `events`, in seconds since the epoch; 0 without one."""
        last = self.tables.last_row("events")
        return 0.0 if last is None else max(int(last["time_ns"]), 0) / 1e9

    @property
    def last_predicted_step(self) -> int:
        """The step of the last row of `events`, as the recorder predicted it; 0 without one."""
        last = self.tables.last_row("events")
        return 0 if last is None else int(last["step"])

    def shown_stack(self, frames: Iterable[Sequence[Any]]) -> tuple[Location, ...]:
        """Return recorded frames as locations, without a package's frame that is of no interest."""
        return shown_stack(frames, self._library_files, self._loop_lines)

    # Readings. The methods that take a reading's row are those behind `Reading`.

    def readings(self, rows: range | None = None) -> Iterator[Reading]:
        """Yield the rows of `readings` in a range, or all, except those that were dropped."""
        texts, replicas = self._texts.plain, self._replicas
        for start, block in self._blocks("readings", rows):
            for row, (event, role, owner, ranks, count, _, rollup) in enumerate(block, start):
                if event != NO_EVENT:
                    yield Reading(
                        event, texts[role], texts[owner], replicas[ranks], rollup, count, row, self
                    )

    def tensors(self, reading: int) -> dict[str, RecordedTensor]:
        rows = self.tensor_rows(reading)
        fingerprints = self.tables.take("fingerprints", rows["fingerprint"])
        texts, layouts = self._texts.plain, self._texts.layouts
        tensors = {}
        for (name_row, layout, _, value), fingerprint in zip(
            rows.tolist(), fingerprints, strict=True
        ):
            name = texts[name_row]
            tensors[name] = RecordedTensor(name, layouts[layout], fingerprint, self.tiny(value))
        return tensors

    def shapes(self, reading: int) -> dict[str, list[int]]:
        texts, layouts = self._texts.plain, self._texts.layouts
        rows = self.tensor_rows(reading).tolist()
        return {texts[name]: layouts[layout].get("shape", []) for name, layout, _, _ in rows}

    def column(self, reading: int, owner: str, field: str) -> dict[TensorKey, Any]:
        rows = self.tensor_rows(reading)
        names = rows["name"].tobytes()
        keys = self._tensor_keys.get((owner, names))
        if keys is None:
            keys = [(owner, self.text(name)) for name in rows["name"].tolist()]
            self._tensor_keys[owner, names] = keys
        values = self.tables.take("fingerprints", rows["fingerprint"])[field].tolist()
        return dict(zip(keys, values, strict=True))

    def tensor_rows(self, reading: int) -> np.ndarray:
        """Return a reading's rows of `tensors`, or none if they were dropped."""
        *_, count, first, _ = self.tables.rows("readings", reading, reading + 1).item()
        rows = self.tables.rows("tensors", first, first + count)
        is_dropped = count and rows["fingerprint"][0] == DROPPED
        return rows[:0] if is_dropped else rows

    def tiny(self, value: int) -> bytes | None:
        """Return the bytes of a tiny tensor, given the column `value` of its row."""
        return self.tables.rows("values", value - 1, value).tobytes() if value else None

    def _parse_note(self, key: str) -> Any:
        meaning = f"a note '{key[:_LONGEST_QUOTED_KEY]}'"
        return self._texts.parsed(self._note_rows[key], note_schema(key), meaning)

    def _parse_replicas(self, row: int) -> tuple[int, ...]:
        return tuple(self._texts.parsed(row, "ranks", "a list of ranks") or ())

    def _parse_stack(self, row: int) -> tuple[Location, ...]:
        return self.shown_stack(self._texts.parsed(row, "stack", "a stack") or ())

    def _blocks(self, table: str, rows: range | None) -> Iterator[tuple[int, list[Any]]]:
        """Yield a table's rows as lists of tuples, each list with the number of its first row."""
        if rows is None:
            rows = range(self.tables.length(table))
        size = block_rows(table)
        for start in rows[::size]:
            yield start, self.tables.rows(table, start, min(start + size, rows.stop)).tolist()

    @cached_property
    def _note_rows(self) -> dict[str, int]:
        """By a note's key, the row of `texts` with its last value."""
        rows = self.tables.rows("notes", 0, self.tables.length("notes"))
        return {self.text(key): value for key, value in rows.tolist()}

    @cached_property
    def _library_files(self) -> set[str]:
        return set(self.named_notes(Note.LIBRARY))

    @cached_property
    def _loop_lines(self) -> set[str]:
        return set(self.named_notes(Note.LOOP))
