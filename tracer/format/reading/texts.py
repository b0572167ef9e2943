"""Decodes the texts that a trace's rows refer to by number, and parses those that are JSON."""

import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.reading.validation import is_valid
from ranktrace._tracer.format.schema import TEXT_ENCODING

Value = TypeVar("Value")


class RowCache(dict[int, Value], Generic[Value]):
    """Computes a value for each row once. A hit runs no Python code, which counts for millions."""

    def __init__(self, compute: Callable[[int], Value]) -> None:
        self._compute = compute

    def __missing__(self, row: int) -> Value:
        value = self[row] = self._compute(row)
        return value


class TextTable:
    """The table `texts` of one trace."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._path = tables.path
        self.plain = RowCache(self._decode)
        self.layouts = RowCache(lambda row: self.parsed(row, "layout", "a layout") or {})

    def parsed(self, row: int, schema: str, meaning: str) -> Any:
        """Return a text's JSON, or None if it is empty.

        `schema` is a name from json_schemas.py, and `meaning` says in an error what was expected.
        """
        value = self._parse(row)
        if value is not None and not is_valid(value, schema, self._path):
            raise self._tables.damaged(f"text {row} is not {meaning}")
        return value

    def details(self, row: int) -> dict[str, Any]:
        """Return an event's details. Any object will do, since releases differ in their keys."""
        value = self._parse(row)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise self._tables.damaged(f"text {row} is not an event's details")
        return value

    def _parse(self, row: int) -> Any:
        try:
            # Not with msgspec, which refuses the NaN that a hyperparameter may be.
            return json.loads(self._decode(row) or "null")
        except (ValueError, RecursionError) as error:
            raise self._tables.damaged(f"text {row} is not JSON") from error

    def _decode(self, row: int) -> str:
        start, size = self._tables.rows("texts", row, row + 1).item()
        data = self._tables.rows("heap", start, start + size).tobytes()
        try:
            return data.decode(*TEXT_ENCODING)
        except UnicodeDecodeError as error:
            raise self._tables.damaged(f"text {row} is not UTF-8") from error
