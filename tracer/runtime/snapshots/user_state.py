"""Finds the state that the user's program keeps for itself: in variables, and on its own objects.

A snapshot and its restoration find it alike, so equal names mean the same place.
"""

import ctypes
import inspect
import sys
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from torch.nn import Module

from ranktrace._tracer.runtime.process.stacks import is_users_class, users_frames
from ranktrace._tracer.torch_private.tensors import module_tables

_MOST_LOOKED_AT, _MOST_ITEMS, _DEEPEST = 50_000, 4096, 5
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


class UserVariable(NamedTuple):
    owner: str  # a function, a Python module or a model
    name: str
    value: Any
    holder: Any  # a frame or a container
    key: Any

    def rebind(self, value: Any) -> bool:
        """Make the place hold another object, unless it is in a tuple."""
        if isinstance(self.holder, FrameType):
            self.holder.f_locals[self.key] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), 0)
        elif not isinstance(self.holder, tuple):
            self.holder[self.key] = value
        return not isinstance(self.holder, tuple)


def find_user_variables(models: Iterable[tuple[str, Module]]) -> list[UserVariable]:
    """Breadth first, so that a dataset cannot use up the search. It runs none of their code."""
    roots = [*_variables(), *(UserVariable(label, "", root, (), 0) for label, root in models)]
    pending, found, seen = deque((root, 0) for root in roots), [], set()
    budget = _MOST_LOOKED_AT
    while pending:
        place, depth = pending.popleft()
        found.append(place)
        kind = type(place.value)
        if kind in _PLAIN or id(place.value) in seen or depth >= _DEEPEST or budget <= 0:
            continue
        seen.add(id(place.value))
        for holder, key, item in _contents(place.value):
            budget -= 1
            # Numbers in a list are data or a log, and no counters.
            is_data = type(item) in _PLAIN and not issubclass(type(holder), dict)
            if isinstance(key, str | int) and not is_data:
                inner = UserVariable(
                    place.owner, f"{place.name}.{key}".lstrip("."), item, holder, key
                )
                pending.append((inner, depth + (not issubclass(type(item), Module))))
    return found


def _contents(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple | deque):
        base = next(each for each in (list, tuple, deque) if issubclass(kind, each))
        items = list(islice(base.__iter__(value), _MOST_ITEMS))  # another thread may change it
        is_data = len(items) > 16 and type(items[0]) in _PLAIN and items[0] is not None
        yield from ((value, at, item) for at, item in enumerate(() if is_data else items))
        return
    tables = [value] if issubclass(kind, dict) else []
    if issubclass(kind, Module):
        tables += module_tables(value)
    if kind is SimpleNamespace or issubclass(kind, UserDict) or is_users_class(kind):
        tables.append(_attributes(value))
    for table in tables:
        for key, item in list(islice(dict.items(table), _MOST_ITEMS)):
            if not any(item is each for each in tables) and key != "training":
                yield table, key, item


def _attributes(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _variables() -> Iterator[UserVariable]:
    modules: dict[int, dict[str, Any]] = {}
    for frame in users_frames():
        modules[id(frame.f_globals)] = frame.f_globals
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            function = frame.f_code.co_qualname
            for name, value in _locals(frame).items():
                yield UserVariable(function, name, value, frame, name)
    for variables in modules.values():
        for name, value in list(variables.items()):
            if not name.startswith("__"):
                yield UserVariable(str(variables.get("__name__")), name, value, variables, name)


def _locals(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before 3.13 the frame keeps this copy of its variables, and with it their tensors.
    # More references than ours and the frame's mean that the program holds it too.
    if sys.version_info < (3, 13) and sys.getrefcount(variables) <= 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            variables.pop(name, None)
    return copy
