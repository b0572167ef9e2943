"""Copies a process's trace for others to see: without secrets, and perhaps without its source."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.compact import note_rows, write_tables
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import TABLES, TEXT, TEXT_ENCODING
from ranktrace._tracer.format.secrets.redaction import QUOTING_KEYS, Secrets
from ranktrace._tracer.format.secrets.seeds import SeedHider
from ranktrace._tracer.format.tensor_files import TensorFile
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.format.writing.writer import to_json

_MARKS = [json.dumps(key).encode() for key in (*QUOTING_KEYS, "seed")]


def copy_trace(
    file: TraceFile, target: Path, changed_notes: Mapping[str, Any], seeds: SeedHider | None = None
) -> None:
    """Every text is written anew, so that nothing stays of a note that was replaced."""
    tables = file.tables
    rows = tables.rows("notes", 0, tables.length("notes")).tolist()
    for key, value in rows:  # a replay's trace also has those of the run that it was made from
        if file.text(key) in (Note.LAUNCH, Note.PROCESS):
            file.secrets.learn_from(_parsed(file.text(value)))
    keys = dict.fromkeys(file.text(key) for key, _ in rows)
    notes = {key: file.note(key) for key in keys if key not in changed_notes}
    notes |= {key: file.secrets.hide_facts(note) for key, note in changed_notes.items()}
    for key in (Note.LAUNCH, Note.PROCESS):
        if seeds and key in notes:
            notes[key] = seeds.hide_in_note(notes[key])

    own = _texts(file, {value for _, value in rows}, seeds)
    own["notes"] = np.empty(0, TABLES["notes"])
    lengths = {name: len(own[name]) if name in own else tables.length(name) for name in TABLES}
    extra = note_rows(lengths, notes)

    def blocks(name: str) -> Iterable[np.ndarray]:
        yield from [own[name]] if name in own else tables.blocks(name)
        yield extra[name]

    write_tables(target, {name: lengths[name] + len(extra[name]) for name in TABLES}, blocks)


def tensor_file_without_secrets(bundle: TensorFile, secrets: Secrets, folder: Path) -> Path:
    """Itself if it has none, or else a copy in `folder`, which must be empty."""
    index = bundle.read_index()
    hidden = secrets.hide_everywhere(index)
    if to_json(hidden) == to_json(index):
        return bundle.path
    bundle.copy_to(folder, 0, hidden)
    return next(folder.iterdir())


def _texts(file: TraceFile, blank: set[int], seeds: SeedHider | None) -> dict[str, np.ndarray]:
    tables, heap, read = file.tables, bytearray(), 0
    spans = np.zeros(tables.length("texts"), TEXT)
    for row, (start, size) in enumerate(tables.rows("texts", 0, len(spans)).tolist()):
        if (read := read + size) > tables.length("heap"):
            raise TraceError(f"{file.path} is damaged: its texts overlap")
        data = b"" if row in blank else tables.rows("heap", start, start + size).tobytes()
        if data.startswith(b"{") and any(mark in data for mark in _MARKS):
            details = _parsed(file.text(row))
            hidden = file.secrets.hide_facts(details)
            if seeds:
                hidden = seeds.hide_in_details(hidden)
            if hidden is not details:
                data = to_json(hidden).encode(*TEXT_ENCODING)
        spans[row] = len(heap), len(data)
        heap += data
    return {"texts": spans, "heap": np.frombuffer(heap, "u1")}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
