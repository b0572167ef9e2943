"""Reads a trace file's tables as NumPy columns, without making an object for each row.

Text columns hold row numbers of the table `texts`. `ColumnReader` applies a function once to each
distinct text of a column, which is what makes this far quicker than loading events.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import DROPPED, NO_EVENT, TEXT_ENCODING

Columns = dict[str, np.ndarray]  # equally long arrays, by name

_READINGS_PER_BATCH = 256  # bounds the memory for the fingerprints of `tensor_hashes`


class TensorHashes(NamedTuple):
    """Columns with a row for each tensor of some readings."""

    readings: np.ndarray  # the index of the tensor's reading
    names: np.ndarray  # a text column
    hashes: np.ndarray  # 0 if the reading's detail was dropped


def stable_hash(*parts: object) -> int:
    """Return a hash of arrays and plain values that is the same in every process.

    It is never 0, so that 0 can stand for a missing value.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(part.tobytes())
        elif isinstance(part, bytes):
            hasher.update(part)
        else:
            hasher.update(ascii(part).encode())
        hasher.update(b"\0")
    return int.from_bytes(hasher.digest()[:8], "little") or 1


def select_rows(columns: Columns, which: np.ndarray) -> Columns:
    """Return some rows of all columns. `which` is a mask, or row numbers."""
    numbers = np.flatnonzero(which) if which.dtype == bool else which
    return {name: column[numbers] for name, column in columns.items()}


def number_by_first_appearance(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's number among the distinct values, and where each of those first is."""
    _, first_places, sorted_numbers = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first_places)
    return np.argsort(order)[sorted_numbers], first_places[order]


class ColumnReader:
    """Gets rows of one file's tables as columns, and interprets the text columns among them."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._heap = tables.rows("heap", 0, tables.length("heap")).tobytes()
        self._text_spans = tables.rows("texts", 0, tables.length("texts"))

    def events(self, kinds: Collection[str]) -> Columns:
        """Return the rows of the table `events` that are of these kinds."""
        return self._rows_with("events", "kind", kinds, seq_column="seq")

    def readings(self, roles: Collection[str]) -> Columns:
        """Return the rows of the table `readings` that have these roles."""
        return self._rows_with("readings", "role", roles, seq_column="event")

    def blocks(self, table: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a table's blocks, each after the number of its first row.

        Unlike `Tables.blocks`, this goes through the block cache, where a later read finds them.
        """
        length = self.tables.length(table)
        size = block_rows(table)
        for start in range(0, length, size):
            yield start, self.tables.rows(table, start, min(start + size, length))

    def texts(self, column: np.ndarray) -> list[str]:
        """Return the text of each row of a text column."""
        if len(column) and column.max() >= len(self._text_spans):
            raise self.tables.missing_rows_error("texts")
        spans = self._text_spans[column].tolist()
        try:
            return [self._heap[at : at + size].decode(*TEXT_ENCODING) for at, size in spans]
        except ValueError as error:
            raise self.damage_error(error) from error

    def map_texts(self, column: np.ndarray, function: Callable[[str], int]) -> np.ndarray:
        """Return `function` of each row of a text column, calling it once for each text."""
        column = column.astype(np.intp)
        if len(column) and column.max() >= len(self._text_spans):
            raise self.tables.missing_rows_error("texts")
        distinct = np.flatnonzero(np.bincount(column))
        results = np.zeros(len(self._text_spans), np.uint64)
        try:
            results[distinct] = [function(text) for text in self.texts(distinct)]
        except ValueError as error:
            raise self.damage_error(error) from error
        return results.take(column)

    def is_one_of(self, column: np.ndarray, texts: Collection[str]) -> np.ndarray:
        """Return a mask of the rows of a text column that have one of these texts."""
        return self.map_texts(column, texts.__contains__).astype(bool)

    def number_texts(self, column: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return each row's number among a column's distinct texts, and those in order of use."""
        # A file may hold the same text twice, so its row numbers will not do.
        known: dict[str, int] = {}
        identities = self.map_texts(column, lambda text: known.setdefault(text, len(known)))
        numbers, first_rows = number_by_first_appearance(identities)
        return numbers, self.texts(column[first_rows])

    def tensor_hashes(self, readings: Columns) -> Iterator[TensorHashes]:
        """Yield the names and hashes of the readings' tensors, for a few readings at a time."""
        for start in range(0, len(readings["first"]), _READINGS_PER_BATCH):
            batch = slice(start, start + _READINGS_PER_BATCH)
            firsts = readings["first"][batch].astype(np.int64)
            counts = readings["count"][batch].astype(np.int64)
            if counts.max() > self.tables.length("tensors"):
                raise self.tables.missing_rows_error("tensors")
            reading_of = np.repeat(np.arange(len(counts)), counts)
            shifts = firsts - (np.cumsum(counts) - counts)
            tensors = self.tables.take("tensors", np.arange(len(reading_of)) + shifts[reading_of])

            has_detail = tensors["fingerprint"] != DROPPED
            fingerprints = self.tables.take("fingerprints", tensors["fingerprint"][has_detail])
            hashes = np.zeros(len(tensors), np.uint64)
            hashes[has_detail] = fingerprints["hash"]
            yield TensorHashes(start + reading_of, tensors["name"], hashes)

    def damage_error(self, cause: ValueError) -> TraceError:
        """Return the error to raise for a text that is not UTF-8, or not JSON."""
        return TraceError(f"{self.tables.path} is damaged: {cause}")

    def _rows_with(
        self, table: str, column: str, texts: Collection[str], *, seq_column: str
    ) -> Columns:
        pieces = [self.tables.rows(table, 0, 0)]
        for _, block in self.blocks(table):
            is_wanted = self.is_one_of(block[column], texts) & (block[seq_column] != NO_EVENT)
            pieces.append(block.take(np.flatnonzero(is_wanted)))
        names = pieces[0].dtype.names or ()
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
