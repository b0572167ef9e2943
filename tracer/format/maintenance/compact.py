"""Turns a process's segments into one compressed file, outside training.

`write_tables` also serves the other files of this folder, which write traces of the same form.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_traces
from ranktrace._tracer.format.hdf5.chunks import compress_chunk
from ranktrace._tracer.format.hdf5.file_image import new_file
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import NOTE, TABLES, TEXT, TEXT_ENCODING
from ranktrace._tracer.format.writing.writer import to_json

# A file that loses its end should lose what is needed least. All other tables refer to the texts,
# and fingerprints, which are most of a file, lie in the order of their steps.
_ORDER = ("heap", "texts", "notes", "events", "readings", "tensors", "values", "fingerprints")

# Given a table's name, yields its rows in blocks of any size.
BlockSource = Callable[[str], Iterable[np.ndarray]]


def compact(tables: Tables, target: Path, notes: Mapping[str, Any]) -> None:
    """Write `tables` and some last notes to `target`."""
    lengths = {name: tables.length(name) for name in TABLES}
    mode = mode_for_traces([tables.path], target.parent)
    write_tables_and_notes(target, lengths, tables.blocks, notes, mode)


def write_tables_and_notes(
    target: Path,
    lengths: Mapping[str, int],
    blocks: BlockSource,
    notes: Mapping[str, Any],
    mode: int = EVERYONE,
) -> None:
    """Write a finished file as `write_tables` does, and append `notes` to its own."""
    extra = note_rows(lengths, notes)

    def blocks_and_notes(name: str) -> Iterator[np.ndarray]:
        yield from blocks(name)
        yield extra[name]

    all_lengths = {name: lengths[name] + len(extra[name]) for name in TABLES}
    write_tables(target, all_lengths, blocks_and_notes, mode=mode)


def write_tables(
    target: Path,
    lengths: Mapping[str, int],
    blocks: BlockSource,
    origin: Sequence[int] | None = None,
    mode: int = EVERYONE,
) -> None:
    """Write a compressed trace file, which appears whole or not at all.

    With `origin`, the rows of each table in earlier segments, the file stands for a segment.
    """
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            output = _ErrorDeferringFile(stream)
            with new_file(output) as file:
                if origin is not None:
                    file.attrs["origin"] = np.array(origin, "<u8")
                for name in _ORDER:
                    _write_table(file, name, lengths[name], blocks(name))
            if output.error:
                raise output.error
            stream.flush()
            os.fsync(stream.fileno())
        draft.rename(target)
    finally:
        draft.unlink(missing_ok=True)


def note_rows(lengths: Mapping[str, int], notes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the rows that add `notes` to tables of these lengths, by table."""
    heap = bytearray()
    spans: list[tuple[int, int]] = []
    pairs = []
    for key, value in notes.items():
        key_row = lengths["texts"] + len(spans)
        pairs.append((key_row, key_row + 1))
        for text in (key, to_json(value)):
            data = text.encode(*TEXT_ENCODING)
            spans.append((lengths["heap"] + len(heap), len(data)))
            heap += data
    rows = {name: np.empty(0, dtype) for name, dtype in TABLES.items()}
    rows["notes"] = np.array(pairs, NOTE)
    rows["texts"] = np.array(spans, TEXT)
    rows["heap"] = np.frombuffer(bytes(heap), "u1")
    return rows


class _ErrorDeferringFile:
    """Holds back write errors until libhdf5 is done, since it segfaults after a failed write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.error: OSError | None = None  # the first

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any) -> Any:
            try:
                return getattr(self._stream, name)(*args)
            except OSError as error:
                self.error = self.error or error
                return 0

        return call


def _write_table(file: h5py.File, name: str, length: int, blocks: Iterable[np.ndarray]) -> None:
    if not length:
        file.create_dataset(name, (0,), TABLES[name])
        return
    chunk_rows = min(length, block_rows(name))
    filters = {"shuffle": True, "compression": "gzip", "compression_opts": 1}
    table = file.create_dataset(name, (length,), TABLES[name], chunks=(chunk_rows,), **filters)
    start = 0
    for rows in _regroup(blocks, chunk_rows):
        if name == "fingerprints" and len(rows) == block_rows(name):
            table.id.write_direct_chunk((start,), compress_chunk(rows))
        else:
            table[start : start + len(rows)] = rows
        start += len(rows)


def _regroup(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yield the same rows in blocks of `size`, and then the rest."""
    pending: list[np.ndarray] = []
    count = 0
    for block in filter(len, blocks):
        pending.append(block)
        count += len(block)
        if count < size:
            continue
        rows = np.concatenate(pending) if len(pending) > 1 else np.ascontiguousarray(block)
        for start in range(0, count - size + 1, size):
            yield rows[start : start + size]
        count %= size
        pending = [rows[-count:]] if count else []
    if pending:
        yield np.concatenate(pending)
