"""One process's trace as plain records: texts looked up, JSON parsed, nothing interpreted."""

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
from ranktrace._tracer.format.reading.validation import DETAILS, RANKS, STACK, form_of_note
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT
from ranktrace._tracer.format.secrets.redaction import Secrets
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

ReadingSlot = tuple[str, str, tuple[int, ...]]


class EventRow(NamedTuple):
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


@dataclass(slots=True, unsafe_hash=True)  # not frozen, which is five times as slow to construct
class Reading:
    """Tensors read together: one event, one role, one owner, one set of replicas."""

    event: int
    role: str
    owner: str
    replicas: tuple[int, ...]  # the ranks declared to hold the same values; empty if undeclared
    rollup: int  # equal for equal names and values, so that most comparisons end here
    count: int
    row: int
    _file: "TraceFile"

    @property
    def slot(self) -> ReadingSlot:
        """What tells it from the other readings of its event."""
        return self.role, self.owner, self.replicas

    @property
    def has_detail(self) -> bool:
        """False if its tensors were dropped to keep the run within its size."""
        return not self.count or bool(len(self._file.tensor_rows(self.row)))

    @property
    def digest(self) -> Digest:
        return self._file.digests.of(self.row)

    @property
    def value(self) -> float | None:
        """Of the first tensor, if that is one real number."""
        digest = self.digest
        tiny = self._file.tiny(digest.first_value)
        return number_in(tiny, digest.contents.layouts[0]) if tiny else None

    def tensors(self) -> dict[str, RecordedTensor]:
        """Empty without detail."""
        return self._file.tensors(self.row)

    def fingerprints(self) -> np.ndarray:
        """In the tensors' order. Empty without detail."""
        numbers = self._file.tensor_rows(self.row)["fingerprint"]
        return self._file.tables.take("fingerprints", numbers)

    def shapes(self) -> dict[str, list[int]]:
        """Without reading a fingerprint. Empty without detail."""
        return self._file.shapes(self.row)

    def column(self, field: str) -> dict[TensorKey, Any]:
        """One field of each fingerprint, which is far quicker to get than the tensors."""
        return self._file.column(self.row, self.owner, field)


class TraceFile:
    def __init__(self, source: Path | Tables) -> None:
        """A path is that of a finished file or of a folder of segments."""
        self.tables = source if isinstance(source, Tables) else Tables(source)
        texts = TextTable(self.tables)
        self.digests = Digests(self.tables, texts)
        self._texts, self._layouts, self._parsed = texts.plain, texts.layouts, texts.parsed
        self._details = RowCache(
            lambda row: self.secrets.hide_facts(
                texts.parsed(row, DETAILS, "an event's details") or {}
            )
        )
        self._groups = RowCache(
            lambda row: tuple(texts.parsed(row, RANKS, "a list of ranks") or ())
        )
        self._stacks = RowCache(
            lambda row: self.shown_stack(texts.parsed(row, STACK, "a stack") or ())
        )
        self._read_notes: dict[str, Any] = {}
        self._keys: dict[tuple[str, bytes], list[TensorKey]] = {}

    @property
    def path(self) -> Path:
        return self.tables.path

    def has_event(self, *kinds: str) -> bool:
        """Without parsing any."""
        for rows in self.tables.blocks("events"):
            if any(self.text(kind) in kinds for kind in np.unique(rows["kind"]).tolist()):
                return True
        return False

    def note(self, key: str) -> Any:
        """The last value written under `key`, or None."""
        if key in self._notes and key not in self._read_notes:
            self._read_notes[key] = self.secrets.hide_facts(self._note_as_written(key))
        return self._read_notes.get(key)

    @cached_property
    def secrets(self) -> Secrets:
        """Early versions wrote them as they were, so they are also hidden when they are read."""
        secrets = Secrets()
        for key in (Note.LAUNCH, Note.PROCESS):
            secrets.learn_from(self._note_as_written(key) if key in self._notes else None)
        return secrets

    def named_notes(self, prefix: Note) -> list[str]:
        return [key.removeprefix(prefix) for key in self._notes if key.startswith(prefix)]

    def shown_stack(self, frames: Iterable[Sequence[Any]]) -> tuple[Location, ...]:
        return shown_stack(frames, *self._libraries_and_loops)

    @cached_property
    def _libraries_and_loops(self) -> tuple[set[str], set[str]]:
        return set(self.named_notes(Note.LIBRARY)), set(self.named_notes(Note.LOOP))

    def text(self, row: int) -> str:
        return self._texts[row]

    def records(self, rows: range | None = None) -> Iterator[EventRow]:
        texts, details, stacks = self._texts, self._details, self._stacks
        for _, block in self._blocks("events", rows):
            for (
                seq,
                time_ns,
                step,
                thread,
                phase,
                kind,
                parent,
                link,
                subject,
                facts,
                stack,
            ) in block:
                if seq != NO_EVENT:
                    yield EventRow(
                        seq, time_ns, step, thread, phase, texts[kind], parent, link,
                        texts[subject], details[facts], stacks[stack],
                    )  # fmt: skip

    def readings(self, rows: range | None = None) -> Iterator[Reading]:
        texts, groups = self._texts, self._groups
        for start, block in self._blocks("readings", rows):
            for row, (event, role, owner, group, count, _, rollup) in enumerate(block, start):
                if event != NO_EVENT:
                    yield Reading(
                        event, texts[role], texts[owner], groups[group], rollup, count, row, self
                    )

    def tensors(self, reading: int) -> dict[str, RecordedTensor]:
        rows, texts = self.tensor_rows(reading), self._texts
        fingerprints = self.tables.take("fingerprints", rows["fingerprint"])
        return {
            texts[name]: RecordedTensor(
                texts[name], self._layouts[layout], fingerprint, self.tiny(value)
            )
            for (name, layout, _, value), fingerprint in zip(
                rows.tolist(), fingerprints, strict=True
            )
        }

    def shapes(self, reading: int) -> dict[str, list[int]]:
        rows = self.tensor_rows(reading).tolist()
        return {self._texts[name]: self._layouts[at].get("shape", []) for name, at, *_ in rows}

    def column(self, reading: int, owner: str, field: str) -> dict[TensorKey, Any]:
        rows = self.tensor_rows(reading)
        names = rows["name"].tobytes()
        if (owner, names) not in self._keys:
            self._keys[owner, names] = [(owner, self.text(row)) for row in rows["name"].tolist()]
        values = self.tables.take("fingerprints", rows["fingerprint"])[field].tolist()
        return dict(zip(self._keys[owner, names], values, strict=True))

    def tensor_rows(self, reading: int) -> np.ndarray:
        """None of them if they were dropped."""
        *_, count, first, _ = self.tables.rows("readings", reading, reading + 1).item()
        rows = self.tables.rows("tensors", first, first + count)
        return rows[:0] if count and rows["fingerprint"][0] == DROPPED else rows

    def tiny(self, value: int) -> bytes | None:
        return self.tables.rows("values", value - 1, value).tobytes() if value else None

    def _note_as_written(self, key: str) -> Any:
        return self._parsed(self._notes[key], form_of_note(key), f"a note '{key[:100]}'")

    def _blocks(self, table: str, rows: range | None) -> Iterator[tuple[int, list[Any]]]:
        rows, size = range(self.tables.length(table)) if rows is None else rows, block_rows(table)
        for start in rows[::size]:
            yield start, self.tables.rows(table, start, min(start + size, rows.stop)).tolist()

    @cached_property
    def _notes(self) -> dict[str, int]:
        rows = self.tables.rows("notes", 0, self.tables.length("notes"))
        return {self.text(key): value for key, value in rows.tolist()}
