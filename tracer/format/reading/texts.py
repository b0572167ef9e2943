"""The texts that a trace's rows refer to by number. Each is decoded once."""

import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.reading.validation import LAYOUT, fits
from ranktrace._tracer.format.schema import TEXT_ENCODING

Value = TypeVar("Value")


class RowCache(dict[int, Value], Generic[Value]):
    """By row. Looking up a known one runs no Python code, which counts for millions of rows."""

    def __init__(self, make: Callable[[int], Value]) -> None:
        self._make = make

    def __missing__(self, row: int) -> Value:
        value = self[row] = self._make(row)
        return value


class TextTable:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.plain = RowCache(self._decode)
        self.layouts = RowCache(lambda row: self.parsed(row, LAYOUT, "a layout") or {})

    def parsed(self, row: int, form: Any, meaning: str) -> Any:
        """None for an empty text."""
        try:
            value = json.loads(self._decode(row) or "null")
        except (ValueError, RecursionError) as error:
            raise self._tables.damaged(f"text {row} is not JSON") from error
        if value is not None and not fits(value, form):
            raise self._tables.damaged(f"text {row} is not {meaning}")
        return value

    def _decode(self, row: int) -> str:
        start, size = self._tables.rows("texts", row, row + 1).item()
        data = self._tables.rows("heap", start, start + size).tobytes()
        try:
            return data.decode(*TEXT_ENCODING)
        except UnicodeDecodeError as error:
            raise self._tables.damaged(f"text {row} is not UTF-8") from error
