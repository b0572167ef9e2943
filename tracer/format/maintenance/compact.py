"""Turns a process's segments into one compressed file, outside training."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ranktrace._tracer.format.filesystem.permissions import EVERYONE, mode_for_traces
from ranktrace._tracer.format.hdf5.chunks import packed
from ranktrace._tracer.format.hdf5.file_image import new_file
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import NOTE, TABLES, TEXT, TEXT_ENCODING
from ranktrace._tracer.format.writing.writer import to_json

# A file that loses its end should lose what is needed least. All other tables refer to the texts,
# and fingerprints, which are most of a file, lie in the order of their steps.
_ORDER = ("heap", "texts", "notes", "events", "readings", "tensors", "values", "fingerprints")


def compact(tables: Tables, target: Path, notes: Mapping[str, Any]) -> None:
    """Write `tables` and some last notes to `target`."""
    extra = note_rows({name: tables.length(name) for name in TABLES}, notes)
    lengths = {name: tables.length(name) + len(extra[name]) for name in TABLES}
    mode = mode_for_traces([tables.path], target.parent)
    write_tables(target, lengths, lambda name: chain(tables.blocks(name), [extra[name]]), mode=mode)


def write_tables(
    target: Path,
    lengths: Mapping[str, int],
    blocks: Callable[[str], Iterable[np.ndarray]],
    origin: Sequence[int] | None = None,
    mode: int = EVERYONE,
) -> None:
    """The file appears whole or not at all. With `origin`, it stands for a segment."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            output = _Output(stream)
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


class _Output:
    """Holds back write errors until libhdf5 is done, since it segfaults after a failed write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        def attempt(*args: Any) -> Any:
            try:
                return getattr(self._stream, name)(*args)
            except OSError as error:
                self.error = self.error or error
                return 0

        return attempt


def _write_table(file: h5py.File, name: str, length: int, blocks: Iterable[np.ndarray]) -> None:
    if not length:
        file.create_dataset(name, (0,), TABLES[name])
        return
    packing = {"shuffle": True, "compression": "gzip", "compression_opts": 1}
    chunk = min(length, block_rows(name))
    table = file.create_dataset(name, (length,), TABLES[name], chunks=(chunk,), **packing)
    start = 0
    for rows in _evenly(blocks, chunk):
        if name == "fingerprints" and len(rows) == block_rows(name):
            table.id.write_direct_chunk((start,), packed(rows))
        else:
            table[start : start + len(rows)] = rows
        start += len(rows)


def _evenly(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same rows in blocks of one size, and then the rest."""
    pending: list[np.ndarray] = []
    count = 0
    for block in filter(len, blocks):
        pending.append(block)
        count += len(block)
        if count >= size:
            rows = np.concatenate(pending) if len(pending) > 1 else np.ascontiguousarray(block)
            yield from (rows[at : at + size] for at in range(0, count - size + 1, size))
            count %= size
            pending = [rows[-count:]] if count else []
    if pending:
        yield np.concatenate(pending)


def note_rows(lengths: Mapping[str, int], notes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """What to append to tables of these lengths."""
    texts = [
        text.encode(*TEXT_ENCODING)
        for key, value in notes.items()
        for text in (key, to_json(value))
    ]
    spans, start = [], lengths["heap"]
    for text in texts:
        spans.append((start, len(text)))
        start += len(text)
    first = lengths["texts"]
    pairs = [(row, row + 1) for row in range(first, first + len(texts), 2)]
    return {name: np.empty(0, dtype) for name, dtype in TABLES.items()} | {
        "notes": np.array(pairs, NOTE),
        "texts": np.array(spans, TEXT),
        "heap": np.frombuffer(b"".join(texts), "u1"),
    }
