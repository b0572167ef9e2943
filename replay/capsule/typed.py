"""Turns dataclasses into JSON and back, and refuses JSON of any other shape.

In a union of dataclasses, the key `kind` holds the name of the class in lower case.
"""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

Record = TypeVar("Record")

_INT64 = range(-(2**63), 2**63)


class Malformed(Exception):
    """The message says what is wrong, and may follow a colon."""


def to_plain(value: Any, kind: Any = None) -> Any:
    """Fields that have their default are left out."""
    if dataclasses.is_dataclass(value):
        record: Any = type(value)
        hints = _hints(record)
        plain = {
            field.name: to_plain(item, hints[field.name])
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) != _default(field)
        }
        return {"kind": _tag(record)} | plain if len(_choices(kind)) > 1 else plain
    inner = (_parts(kind)[1] or [None])[0]
    return [to_plain(item, inner) for item in value] if isinstance(value, list | tuple) else value


def from_plain(kind: type[Record], value: Any, where: str) -> Record:
    """Keys that are not known are passed over, so that a later release can add some."""
    return typing.cast(Record, _read(kind, value, where))


def _read(kind: Any, value: Any, where: str) -> Any:
    if kind is Any or (kind is type(value) and (kind is not int or value in _INT64)):
        return value
    if kind is float and type(value) is int and value in _INT64:
        return float(value)
    origin, inner = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return _read_union(kind, value, where)
    if origin in (list, tuple) and type(value) is list:
        return origin(_read(inner[0], item, f"{where}[{at}]") for at, item in enumerate(value))
    if origin is dict and type(value) is dict:
        return {key: _read(inner[1], item, f"a value of {where}") for key, item in value.items()}
    if isinstance(kind, enum.EnumType) and value in list(kind):
        return kind(value)
    if origin is None and (hints := _hints(kind)):
        return _read_record(kind, hints, value, where)
    raise Malformed(f"{where} has the wrong type or an impossible value")


def _read_union(kind: Any, value: Any, where: str) -> Any:
    if value is None and type(None) in _parts(kind)[1]:
        return None
    if len(choices := _choices(kind)) > 1:
        tag = value.get("kind") if type(value) is dict else None
        choices = [choice for choice in choices if _tag(choice) == tag]
    if not choices:
        raise Malformed(f"{where} is of no known kind")
    return _read(choices[0], value, where)


def _read_record(kind: Any, hints: dict[str, Any], value: Any, where: str) -> Any:
    if issubclass(kind, tuple) and type(value) is list:  # a named tuple
        value = dict(zip(hints, value, strict=False))
    if type(value) is not dict:
        raise Malformed(f"{where} is not an object")
    known = (name for name in hints if name in value)
    fields = {name: _read(hints[name], value[name], f"{where}.{name}") for name in known}
    try:
        return kind(**fields)
    except TypeError:
        raise Malformed(f"{where} is incomplete") from None


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _choices(kind: Any) -> list[Any]:
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return [each for each in typing.get_args(kind) if each is not type(None)] if is_union else []


def _tag(kind: type) -> str:
    return kind.__name__.lower()


def _default(field: "dataclasses.Field[Any]") -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
