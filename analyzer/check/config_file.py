"""Finds, reads and validates `trace.toml`, or the `[tool.trace]` table of `pyproject.toml`.

The commands and the Python API call `load_config`. docs/check.md describes the keys.
"""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ranktrace._analyzer.check.config import CheckConfig, Override
from ranktrace._analyzer.check.expectations import EXPECTATION_RULES, expectation_rules
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.check.user_rules import load_user_rules
from ranktrace._analyzer.rules import rules_and_experiments
from ranktrace._tracer.format.errors import TraceError

_SETTINGS_FILES = ("trace.toml", ".trace.toml", "ranktrace.toml", ".ranktrace.toml")
_VALID_TABLES = ("tool.trace", "tool.ranktrace")
# Our name in any spelling, so that a misspelt table is refused and not silently skipped.
_OUR_NAME = re.compile(r"(rank[-_]?)?trace", re.IGNORECASE)
# Signs of our table in a pyproject.toml that cannot be parsed.
_OUR_TABLE = re.compile(r"tools?\W+(rank[-_]?)?trace\b|^\s*\[tool\]", re.MULTILINE | re.IGNORECASE)

_Texts = str | list[str]  # a single text may be given without brackets


class _ExpectTable(msgspec.Struct, rename="kebab"):
    frozen: _Texts = msgspec.field(default_factory=list)
    replicated: _Texts = msgspec.field(default_factory=list)
    micro_batches: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _OverrideTable(msgspec.Struct):
    tensors: _Texts = msgspec.field(default_factory=list)
    ignore: _Texts = msgspec.field(default_factory=list)
    severity: dict[str, Any] = msgspec.field(default_factory=dict)


class _SettingsTable(msgspec.Struct):
    select: _Texts = msgspec.field(default_factory=list)
    ignore: _Texts = msgspec.field(default_factory=list)
    severity: dict[str, Any] = msgspec.field(default_factory=dict)
    overrides: list[_OverrideTable] = msgspec.field(default_factory=list)
    expect: _ExpectTable = msgspec.field(default_factory=_ExpectTable)


# What to say of a value of the wrong type. msgspec's own messages speak of JSON's types.
_NOT_TEXTS = "'{key}' must be a list of texts in quotes, not {value!r}"
_WRONG_TYPE = {
    "severity": "'severity' must be a table, not {value!r}",
    "overrides": "write each of 'overrides' as [[overrides]]",
    "micro-batches": "'micro-batches' must be a whole number from 1 up, not {value!r}",
}


class _SettingsError(Exception):
    """A mistake in the settings. `load_config` adds the name of the file to its message."""


def load_config(path: Path | None = None, rule_files: Sequence[Path] = ()) -> CheckConfig:
    """Return the settings in `path`, or else the nearest in the current folder or above it.

    `rule_files` hold the user's own rules, which the settings may name too.
    """
    user_rules = load_user_rules(rule_files)
    files = [path] if path else _candidate_files()
    for file in files:
        table = _read_table(file)
        if table is None:
            continue
        try:
            return _build_config(table, user_rules)
        except _SettingsError as error:
            raise TraceError(f"{file}: {error}") from error
    if path:
        raise TraceError(f"{path} has no [tool.trace] table")
    return CheckConfig(own_rules=user_rules)


def _candidate_files() -> Iterator[Path]:
    """Yield the files that may hold settings, the nearest first."""
    for folder in [Path.cwd(), *Path.cwd().parents]:
        found = [folder / name for name in _SETTINGS_FILES if os.path.isfile(folder / name)]
        if len(found) > 1:
            raise TraceError(f"both {found[0]} and {found[1].name} hold settings; keep one")
        yield from found
        if _may_hold_settings(folder / "pyproject.toml"):
            yield folder / "pyproject.toml"


def _may_hold_settings(pyproject: Path) -> bool:
    """Return whether a pyproject.toml is readable, and is valid or seems to be meant for us.

    Another project's broken file, further up, must not stop a recording.
    """
    if not os.path.isfile(pyproject) or not os.access(pyproject, os.R_OK):
        return False
    text = _read_text(pyproject)
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return bool(_OUR_TABLE.search(text))
    return True


def _read_text(file: Path) -> str:
    """Decode UTF-8, or the UTF-16 that Windows tools write, with or without a byte order mark."""
    data = file.read_bytes()
    # The keys are ASCII, so a comment in another encoding, such as Latin-1, is harmless.
    return data.decode(json.detect_encoding(data), "replace")


def _read_table(file: Path) -> Any:
    """Return the table of settings in a file, or None for a pyproject.toml without one."""
    try:
        document = tomllib.loads(_read_text(file))
    except OSError as error:
        raise TraceError(f"cannot read {file}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise TraceError(f"{file} is not valid TOML: {error}") from error
    if file.name == "pyproject.toml":
        return _tool_table(file, document)
    if list(document) == ["tool"]:  # copied out of a pyproject.toml
        return _tool_table(file, document) or document
    return document


def _tool_table(file: Path, document: dict[str, Any]) -> Any:
    """Return `[tool.trace]`, or None if there is none. A misplaced or misspelt one is refused."""
    tables = {}
    for key, value in document.items():
        if _OUR_NAME.fullmatch(key):
            tables[key] = value
        elif key.lower() in ("tool", "tools") and isinstance(value, dict):
            for name in filter(_OUR_NAME.fullmatch, value):
                tables[f"{key}.{name}"] = value[name]
    for name in tables:
        if name not in _VALID_TABLES:
            raise TraceError(f"{file}: write [tool.trace] in place of [{name}]")
    if len(tables) > 1:
        raise TraceError(f"{file} has both [tool.trace] and [tool.ranktrace]; keep one")
    return tables.get("tool.trace", tables.get("tool.ranktrace"))


def _build_config(table: Any, user_rules: list[Rule]) -> CheckConfig:
    _validate(table, _SettingsTable, "the settings")
    settings = msgspec.convert(table, _SettingsTable)
    names = [rule.name for rule in rules_and_experiments() + user_rules]
    names += [*EXPECTATION_RULES, *Category]
    select = _rule_names(settings.select, names)
    for_all_tensors = _OverrideTable(ignore=settings.ignore, severity=settings.severity)
    overrides = [_build_override(each, names) for each in [for_all_tensors, *settings.overrides]]
    expected = expectation_rules(
        frozen=_as_list(settings.expect.frozen),
        replicated=_as_list(settings.expect.replicated),
        micro_batches=settings.expect.micro_batches,
    )
    return CheckConfig(select, overrides, expected + user_rules)


def _validate(table: Any, schema: type[msgspec.Struct], name: str) -> None:
    """Check a table key by key, so that the message can name the key that is wrong."""
    if not isinstance(table, dict):
        raise _SettingsError(f"{name} must be a table, not {table!r}")
    types = {field.encode_name: field.type for field in msgspec.structs.fields(schema)}
    for key, value in table.items():
        if key not in types:
            raise _unknown("key", key, list(types))
        if key == "expect":
            _validate(value, _ExpectTable, "'expect'")
        elif key == "overrides" and isinstance(value, list):
            for override in value:
                _validate(override, _OverrideTable, "'overrides'")
        try:
            msgspec.convert(value, types[key])
        except msgspec.ValidationError as error:
            message = _WRONG_TYPE.get(key, _NOT_TEXTS)
            raise _SettingsError(message.format(key=key, value=value)) from error


def _build_override(table: _OverrideTable, valid_names: list[str]) -> Override:
    severities = {}
    for name, severity in table.severity.items():
        if name not in valid_names:
            raise _unknown("rule", name, valid_names)
        if severity not in list(Severity):
            raise _unknown("severity", str(severity), list(Severity))
        severities[name] = Severity(severity)
    return Override(_as_list(table.tensors), _rule_names(table.ignore, valid_names), severities)


def _rule_names(texts: _Texts, valid_names: list[str]) -> list[str]:
    names = _as_list(texts)
    for name in names:
        if name not in valid_names:
            raise _unknown("rule", name, valid_names)
    return names


def _as_list(texts: _Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _unknown(noun: str, word: str, valid: Sequence[str]) -> _SettingsError:
    (nearest,) = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0)
    return _SettingsError(f"there is no {noun} '{word}'; did you mean '{nearest}'?")
