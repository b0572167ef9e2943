"""Copies a process's trace for `trace pack`: without secrets, and perhaps without seeds or source.

The recorder has hidden the secrets that it recognised. The copy is searched again, also for those
that the packing user's environment reveals, since it is about to leave the machine.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.compact import write_tables_and_notes
from ranktrace._tracer.format.maintenance.sample_hashes import SampleHashHider
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import TABLES, TEXT, TEXT_ENCODING
from ranktrace._tracer.format.secrets.redaction import QUOTING_KEYS, Secrets
from ranktrace._tracer.format.secrets.seeds import SeedHider
from ranktrace._tracer.format.tensor_files import TensorFile
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.format.writing.writer import to_json

# Only JSON that holds one of these keys is worth parsing.
_SENSITIVE_KEYS = [json.dumps(key).encode() for key in (*QUOTING_KEYS, "seed")]
_NOTES_WITH_COMMANDS = (Note.LAUNCH, Note.PROCESS)


def secrets_of(file: TraceFile, environment: Mapping[str, str]) -> Secrets:
    """Return the secrets to hide in a copy: any in the trace's commands, and the environment's."""
    secrets = Secrets()
    # Replaced notes count too: a replay's trace has those of the run that it was made from.
    for key_row, value_row in file.tables.rows("notes", 0, file.tables.length("notes")).tolist():
        if file.text(key_row) in _NOTES_WITH_COMMANDS:
            secrets.learn_from(_parse_or_none(file.text(value_row)))
    secrets.learn((), environment)
    return secrets


def copy_trace(
    file: TraceFile,
    target: Path,
    changed_notes: Mapping[str, Any],
    secrets: Secrets,
    seeds: SeedHider | None,
    samples: SampleHashHider | None,
) -> None:
    """Write a redacted copy of a trace, in which `changed_notes` replace the trace's own.

    Every text is written anew, so that nothing stays of a note that was replaced.
    """
    tables = file.tables
    stored_notes = tables.rows("notes", 0, tables.length("notes")).tolist()
    notes = {}
    for key_row, _ in stored_notes:
        key = file.text(key_row)
        if key not in changed_notes:
            notes[key] = secrets.hide_in_fields(file.note(key))
    for key, note in changed_notes.items():
        notes[key] = secrets.hide_in_fields(note)
    for key in _NOTES_WITH_COMMANDS:
        if seeds and key in notes:
            notes[key] = seeds.hide_in_note(notes[key])

    rewritten = _redacted_texts(file, {value_row for _, value_row in stored_notes}, secrets, seeds)
    rewritten["notes"] = np.empty(0, TABLES["notes"])
    lengths = {name: tables.length(name) for name in TABLES}
    lengths |= {name: len(rows) for name, rows in rewritten.items()}

    def blocks(name: str) -> Iterable[np.ndarray]:
        if samples and name == "readings":
            return samples.readings(file)
        if samples and name == "fingerprints":
            return samples.fingerprints(file)
        return [rewritten[name]] if name in rewritten else tables.blocks(name)

    write_tables_and_notes(target, lengths, blocks, notes)


def tensor_file_without_secrets(tensor_file: TensorFile, secrets: Secrets, folder: Path) -> Path:
    """Return the file's own path if its index has no secret, or else that of a redacted copy.

    The copy is made in `folder`, which must be empty.
    """
    index = tensor_file.read_index()
    hidden = secrets.hide_everywhere(index)
    if to_json(hidden) == to_json(index):
        return tensor_file.path
    tensor_file.copy_to(folder, 0, hidden)
    (copy,) = folder.iterdir()
    return copy


def _redacted_texts(
    file: TraceFile, blank_rows: set[int], secrets: Secrets, seeds: SeedHider | None
) -> dict[str, np.ndarray]:
    """Return the tables `texts` and `heap` of the copy. Each text keeps its row."""
    tables = file.tables
    heap = bytearray()
    spans = np.zeros(tables.length("texts"), TEXT)
    bytes_read = 0
    for row, (start, size) in enumerate(tables.rows("texts", 0, len(spans)).tolist()):
        bytes_read += size
        if bytes_read > tables.length("heap"):  # a crafted file could make the copy huge
            raise TraceError(f"{file.path} is damaged: its texts overlap")
        data = b"" if row in blank_rows else tables.rows("heap", start, start + size).tobytes()
        if data.startswith(b"{") and any(key in data for key in _SENSITIVE_KEYS):
            details = _parse_or_none(file.text(row))
            hidden = secrets.hide_in_fields(details)
            if seeds:
                hidden = seeds.hide_in_details(hidden)
            if hidden is not details:
                data = to_json(hidden).encode(*TEXT_ENCODING)
        spans[row] = (len(heap), len(data))
        heap += data
    return {"texts": spans, "heap": np.frombuffer(heap, "u1")}


def _parse_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
