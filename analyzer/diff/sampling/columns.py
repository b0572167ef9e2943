"""A rank's calls and roll-up hashes as arrays, with no Python object for each."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tracer.format.errors import TraceError
from tracer.format.schema import DROPPED, NO_EVENT, TEXT_ENCODING
from tracer.format.tables import Tables, block_rows

_READINGS_AT_A_TIME = 256
# The details on which steps, shared names and the pairing of calls depend.
_TELLING = (
    *("grad", "module", "class", "wrapper", "skipped", "optimizer", "raised"),
    *("model", "born", "statistics", "status", "cause"),
)

Rows = dict[str, np.ndarray]  # by column


class Details(NamedTuple):
    telling: int
    hyperparameters: int
    group: str | None


def digest(*parts: object) -> int:
    """The same in every process. Never 0, which stands for no value."""
    found = hashlib.blake2b(digest_size=8)
    for part in parts:
        found.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
        found.update(b"\0")
    return int.from_bytes(found.digest(), "little") or 1


@lru_cache(1 << 14)
def details_in(text: str) -> Details:
    """Ranks mostly have the same texts, so a worker parses each once."""
    details = json.loads(text or "{}")
    telling = digest([details.get(key) for key in _TELLING])
    return Details(telling, digest(details.get("groups")), details.get("group"))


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
        if len(column) and column.max() >= len(self._spans):
            raise self.tables.lack_of("texts")
        rows = np.flatnonzero(np.bincount(column))
        results = np.zeros(len(self._spans), np.uint64)
        try:
            results[rows] = [
                function(self._heap[start : start + size].decode(*TEXT_ENCODING))
                for start, size in self._spans.take(rows).tolist()
            ]
        except ValueError as error:
            raise TraceError(f"{self.tables.path} is damaged: {error}") from error
        return results[column]

    def numbered(
        self, column: np.ndarray, name_of: Callable[[str], str | None] = str
    ) -> tuple[np.ndarray, list[str]]:
        """The names in a column in order of appearance, and each row's place in that list."""
        names: dict[str, int] = {}
        numbers = self.mapped(
            column, lambda text: names.setdefault(name_of(text) or "", len(names))
        )
        order = np.argsort(np.unique(numbers, return_index=True)[1])
        listed = list(names)
        return np.argsort(order)[numbers], [listed[index] for index in order]

    def tensors(self, readings: Rows) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """A few readings at a time: each tensor's reading, name and hash, if it was not dropped."""
        for start in range(0, len(readings["first"]), _READINGS_AT_A_TIME):
            part = slice(start, start + _READINGS_AT_A_TIME)
            firsts, counts = (readings[name][part].astype(np.int64) for name in ("first", "count"))
            if counts.max() > self.tables.length("tensors"):
                raise self.tables.lack_of("tensors")
            owners = np.repeat(np.arange(len(counts)), counts)
            shifts = firsts - np.cumsum(counts) + counts
            rows = self.tables.take("tensors", np.arange(len(owners)) + shifts[owners])
            has_detail, hashes = rows["fingerprint"] != DROPPED, np.zeros(len(rows), np.uint64)
            kept = rows["fingerprint"][has_detail]
            hashes[has_detail] = self.tables.take("fingerprints", kept)["hash"]
            yield start + owners, rows["name"], hashes


def chosen(rows: Rows, which: np.ndarray) -> Rows:
    """`which` is a mask, or row numbers."""
    numbers = np.flatnonzero(which) if which.dtype == bool else which
    return {name: column[numbers] for name, column in rows.items()}
