"""Turns a process's segments into one compressed file, outside training."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .schema import NOTE, TABLES, TEXT, TEXT_ENCODING
from .segment import stamp
from .tables import Tables, block_rows
from .writer import to_json


def compact(tables: Tables, target: Path, notes: Mapping[str, Any]) -> None:
    """Write `tables` and some last notes to `target`, which appears whole or not at all."""
    extra = _note_rows(tables, notes)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w+b") as stream:
            output = _Output(stream)
            with h5py.File(output, "w", libver=("v110", "v110")) as file:
                stamp(file)
                for name in TABLES:
                    _copy_table(tables, name, extra.get(name), file)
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


def _copy_table(tables: Tables, name: str, extra: np.ndarray | None, file: h5py.File) -> None:
    length = tables.length(name) + (0 if extra is None else len(extra))
    if not length:
        file.create_dataset(name, (0,), TABLES[name])
        return
    packing = {"shuffle": True, "compression": "gzip", "compression_opts": 1}
    chunk = min(length, block_rows(name))
    table = file.create_dataset(name, (length,), TABLES[name], chunks=(chunk,), **packing)
    start = 0
    for block in tables.blocks(name):
        table[start : start + len(block)] = block
        start += len(block)
    if start < length:
        table[start:] = extra


def _note_rows(tables: Tables, notes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    texts = [
        text.encode(*TEXT_ENCODING)
        for key, value in notes.items()
        for text in (key, to_json(value))
    ]
    spans, start = [], tables.length("heap")
    for text in texts:
        spans.append((start, len(text)))
        start += len(text)
    first = tables.length("texts")
    pairs = [(row, row + 1) for row in range(first, first + len(texts), 2)]
    return {
        "notes": np.array(pairs, NOTE),
        "texts": np.array(spans, TEXT),
        "heap": np.frombuffer(b"".join(texts), "u1"),
    }
