"""Reads `trace.toml`, or `[tool.trace]` of `pyproject.toml`. docs/check.md lists the keys."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ranktrace._analyzer.check import expectations
from ranktrace._analyzer.check.config import CheckConfig, Override
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.check.user_rules import load_user_rules
from ranktrace._analyzer.rules import all_rules
from ranktrace._tracer.format.errors import TraceError

_OWN_FILES = ("trace.toml", ".trace.toml", "ranktrace.toml", ".ranktrace.toml")
_OUR_NAME = re.compile(r"(rank[-_]?)?trace", re.IGNORECASE)
_OUR_TABLE = re.compile(r"tools?\W+(rank[-_]?)?trace\b|^\s*\[tool\]", re.MULTILINE | re.IGNORECASE)


def load_config(path: Path | None = None, rule_files: Sequence[Path] = ()) -> CheckConfig:
    """Without `path`, the nearest settings in the current folder or above it."""
    own = load_user_rules(rule_files)
    for file in [path] if path else _candidates():
        table = _read(file)
        if file.name == "pyproject.toml":
            table = _our_table(file, table)
        elif list(table) == ["tool"]:  # copied out of a pyproject.toml
            table = _our_table(file, table) or table
        if table is not None:
            names = [rule.name for rule in all_rules() + own] + [*expectations.NAMES, *Category]
            select, overrides, expected = _Settings(file, names).parse(table)
            return CheckConfig(select, overrides, expectations.rules_for(expected) + own)
    if path:
        raise TraceError(f"{path} has no [tool.trace] table")
    return CheckConfig(own_rules=own)


def _candidates() -> Iterator[Path]:
    for folder in [Path.cwd(), *Path.cwd().parents]:
        own = [folder / name for name in _OWN_FILES if os.path.isfile(folder / name)]
        if len(own) > 1:
            raise TraceError(f"both {own[0]} and {own[1].name} hold settings; keep one")
        yield from own
        # Another project's broken pyproject.toml, further up, must not stop a recording.
        file = folder / "pyproject.toml"
        if os.path.isfile(file) and os.access(file, os.R_OK) and _may_be_meant_for_us(file):
            yield file


def _may_be_meant_for_us(file: Path) -> bool:
    text = _text(file)
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return bool(_OUR_TABLE.search(text))
    return True


def _our_table(file: Path, document: dict[str, Any]) -> Any:
    """None if there is none. One that is misplaced or misspelt is refused."""
    found = {}
    for key, value in document.items():
        if _OUR_NAME.fullmatch(key):
            found[key] = value
        elif key.lower() in ("tool", "tools") and isinstance(value, dict):
            for name in filter(_OUR_NAME.fullmatch, value):
                found[f"{key}.{name}"] = value[name]
    for name in found:
        if name not in ("tool.trace", "tool.ranktrace"):
            raise TraceError(f"{file}: write [tool.trace] in place of [{name}]")
    if len(found) > 1:
        raise TraceError(f"{file} has both [tool.trace] and [tool.ranktrace]; keep one")
    return next(iter(found.values()), None)


def _read(file: Path) -> Any:
    try:
        return tomllib.loads(_text(file))
    except OSError as error:
        raise TraceError(f"cannot read {file}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise TraceError(f"{file} is not valid TOML: {error}") from error


def _text(file: Path) -> str:
    """Windows' tools also write UTF-16. The keys are ASCII, so a comment in Latin-1 is harmless."""
    data = file.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


class _Settings:
    def __init__(self, file: Path, names: Collection[str]) -> None:
        self._file, self._names = file, names

    def parse(self, value: Any) -> tuple[list[str], list[Override], expectations.Expectations]:
        table = self._table(
            value, "the settings", ("select", "ignore", "severity", "overrides", "expect")
        )
        overrides = table.get("overrides", [])
        if not isinstance(overrides, list):
            self._fail("write each of 'overrides' as [[overrides]]")
        specific = [
            self._table(each, "'overrides'", ("tensors", "ignore", "severity"))
            for each in overrides
        ]
        return (
            self._rules(table, "select"),
            [*map(self._override, [table, *specific])],
            self._expectations(table),
        )

    def _override(self, table: dict[str, Any]) -> Override:
        grades = self._table(table.get("severity", {}), "'severity'", self._names, "rule")
        severities = {
            name: Severity(self._known(str(apply_overrides), list(Severity), "severity"))
            for name, apply_overrides in grades.items()
        }
        return Override(self._texts(table, "tensors"), self._rules(table, "ignore"), severities)

    def _expectations(self, parent: dict[str, Any]) -> expectations.Expectations:
        table = self._table(
            parent.get("expect", {}), "'expect'", ("frozen", "replicated", "micro-batches")
        )
        count = table.get("micro-batches")
        if count is not None and (type(count) is not int or count < 1):
            self._fail(f"'micro-batches' must be a whole number from 1 up, not {count!r}")
        return expectations.Expectations(
            self._texts(table, "frozen"), self._texts(table, "replicated"), count
        )

    def _table(
        self, value: Any, where: str, keys: Collection[str], noun: str = "key"
    ) -> dict[str, Any]:
        if not isinstance(value, dict):
            self._fail(f"{where} must be a table, not {value!r}")
        return {self._known(key, keys, noun): item for key, item in value.items()}

    def _rules(self, table: dict[str, Any], key: str) -> list[str]:
        return [self._known(name, self._names, "rule") for name in self._texts(table, key)]

    def _texts(self, table: dict[str, Any], key: str) -> list[str]:
        value = table.get(key, [])
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            self._fail(f"'{key}' must be a list of texts in quotes, not {value!r}")
        return texts

    def _known(self, word: str, valid: Collection[str], noun: str) -> str:
        if word not in valid:
            (nearest,) = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0)
            self._fail(f"there is no {noun} '{word}'; did you mean '{nearest}'?")
        return word

    def _fail(self, problem: str) -> NoReturn:
        raise TraceError(f"{self._file}: {problem}")
