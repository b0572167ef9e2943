"""A rank's calls and roll-up hashes as arrays, with no Python object for each."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TEXT_ENCODING

_READINGS_AT_A_TIME = 256
# The details on which steps, buffers, endings and the pairing of calls depend.
_TELLING = (
    *("grad", "module", "class", "wrapper", "skipped", "optimizer", "raised"),
    *("model", "statistics", "status", "cause", "new_optimizer"),
)

Rows = dict[str, np.ndarray]  # by column


def digest(*parts: object) -> int:
    """The same in every process. Never 0, which stands for no value."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
        found.update(b"\0")
    return int.from_bytes(found.digest()[:8], "little") or 1


@lru_cache(1 << 14)
def _digests_of_details(data: bytes) -> tuple[int, int]:
    """Ranks mostly have the same texts, so a worker parses each once."""
    details = json.loads(data or "{}")
    return digest([details.get(key) for key in _TELLING]), digest(details.get("groups"))


class Columns:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._heap = tables.rows("heap", 0, tables.length("heap")).tobytes()
        self._spans = tables.rows("texts", 0, tables.length("texts"))

    def rows(self, table: str, column: str, texts: Collection[str]) -> Rows:
        """Of `events` or `readings`: those with one of these texts in a column."""
        blocks = [self.tables.rows(table, 0, 0)]
        key = "seq" if table == "events" else "event"
        for _, block in self.blocks(table):
            is_wanted = self.is_one_of(block[column], texts) & (block[key] != NO_EVENT)
            blocks.append(block.take(np.flatnonzero(is_wanted)))
        names = blocks[0].dtype.names or ()
        return {name: np.concatenate([block[name] for block in blocks]) for name in names}

    def blocks(self, table: str) -> Iterator[tuple[int, np.ndarray]]:
        """Each with its first row. They pass through the cache, where a passage finds them."""
        length, size = self.tables.length(table), block_rows(table)
        for start in range(0, length, size):
            yield start, self.tables.rows(table, start, min(start + size, length))

    def is_one_of(self, column: np.ndarray, texts: Collection[str]) -> np.ndarray:
        return self.mapped(column, texts.__contains__).astype(bool)

    def mapped(self, column: np.ndarray, function: Callable[[str], int]) -> np.ndarray:
        """A function of the texts in a column, which is called once for each."""
        return self._mapped(column, lambda data: function(data.decode(*TEXT_ENCODING)), ())

    def details(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Digests of what is telling in each, and of the hyperparameters."""
        found = self._mapped(column, _digests_of_details, (2,))
        return found[:, 0], found[:, 1]

    def numbered(
        self, column: np.ndarray, name_of: Callable[[str], str] = str
    ) -> tuple[np.ndarray, list[str]]:
        """The names in a column in order of appearance, and each row's place in that list."""
        names: dict[str, int] = {}
        numbers = self.mapped(column, lambda text: names.setdefault(name_of(text), len(names)))
        order = np.argsort(np.unique(numbers, return_index=True)[1])
        listed = list(names)
        return np.argsort(order)[numbers], [listed[index] for index in order]

    def tensors(self, readings: Rows) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """A few readings at a time: each tensor's reading, name and hash, if it was not dropped."""
        for start in range(0, len(readings["first"]), _READINGS_AT_A_TIME):
            part = slice(start, start + _READINGS_AT_A_TIME)
            firsts, counts = (readings[name][part].astype(np.int64) for name in ("first", "count"))
            if counts.max() > self.tables.length("tensors"):
                raise self.tables.missing_rows_error("tensors")
            owners = np.repeat(np.arange(len(counts)), counts)
            shifts = firsts - np.cumsum(counts) + counts
            rows = self.tables.take("tensors", np.arange(len(owners)) + shifts[owners])
            has_detail, hashes = rows["fingerprint"] != DROPPED, np.zeros(len(rows), np.uint64)
            kept = rows["fingerprint"][has_detail]
            hashes[has_detail] = self.tables.take("fingerprints", kept)["hash"]
            yield start + owners, rows["name"], hashes

    def _mapped(
        self, column: np.ndarray, function: Callable[[bytes], Any], shape: tuple[int, ...]
    ) -> np.ndarray:
        column = column.astype(np.intp)
        if len(column) and column.max() >= len(self._spans):
            raise self.tables.missing_rows_error("texts")
        rows, heap = np.flatnonzero(np.bincount(column)), self._heap
        results = np.zeros((len(self._spans), *shape), np.uint64)
        starts, sizes = (self._spans[name][rows].tolist() for name in ("start", "size"))
        try:
            found = [function(heap[at : at + n]) for at, n in zip(starts, sizes, strict=True)]
        except ValueError as error:
            raise TraceError(f"{self.tables.path} is damaged: {error}") from error
        results[rows] = found or 0
        return results.take(column, axis=0)


def chosen(rows: Rows, which: np.ndarray) -> Rows:
    """`which` is a mask, or row numbers."""
    numbers = np.flatnonzero(which) if which.dtype == bool else which
    return {name: column[numbers] for name, column in rows.items()}
