"""Finds the state that the user's program keeps for itself: in variables, and on its own objects.

A snapshot and its restoration search in the same way, so equal names mean the same variable. The
search runs none of the user's code.
"""

import ctypes
import inspect
import sys
import time
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from torch.nn import Module

from ranktrace._tracer.runtime.process.stacks import is_users_class, users_frames
from ranktrace._tracer.torch_private.modules import module_tables

# Limits that keep a dataset or a long log from making the search slow.
_MAX_VALUES = 50_000
_MAX_ITEMS = 4096  # of each container
_MAX_DEPTH = 5  # not counting submodules
_MAX_MIXED_LIST_LENGTH = 16  # a longer list that begins with a scalar is data
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
# To the dictionary of a frame's locals: the frame's, ours, and the argument of `getrefcount`.
_OWN_REFERENCES = 3
_SECONDS_IN_A_YEAR = 365 * 86400


class UserVariable(NamedTuple):
    """A variable, an attribute or an item, with what is needed to assign to it."""

    owner: str  # a function, a Python module or a model
    name: str  # a path, such as `stats.best`
    value: Any
    holder: Any  # a frame or a container
    key: Any  # within the holder

    def rebind(self, value: Any) -> bool:
        """Assign another object, and return whether that was possible. In a tuple it is not."""
        if isinstance(self.holder, tuple):
            return False
        if isinstance(self.holder, FrameType):
            self.holder.f_locals[self.key] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), 0)
        else:
            self.holder[self.key] = value
        return True


def find_user_variables(models: Iterable[tuple[str, Module]]) -> list[UserVariable]:
    """Return all that is reachable from the user's frames and from these labelled models.

    The search is breadth first, so that one large container cannot use it up.
    """
    roots = list(_frame_variables())
    roots += [UserVariable(label, "", model, (), 0) for label, model in models]
    pending = deque((root, 0) for root in roots)
    found = []
    seen = set()
    budget = _MAX_VALUES
    while pending:
        variable, depth = pending.popleft()
        found.append(variable)
        value = variable.value
        if type(value) in _SCALARS or id(value) in seen or depth >= _MAX_DEPTH or budget <= 0:
            continue
        seen.add(id(value))
        for holder, key, item in _contents(value):
            budget -= 1
            # Numbers in a list are data or a log, and not counters.
            is_data = type(item) in _SCALARS and not issubclass(type(holder), dict)
            if isinstance(key, str | int) and not is_data:
                name = f"{variable.name}.{key}".lstrip(".")
                item_depth = depth if issubclass(type(item), Module) else depth + 1
                pending.append((UserVariable(variable.owner, name, item, holder, key), item_depth))
    return found


def is_timestamp(number: float) -> bool:
    """Return whether a number is a time. Restoring it would bring a replay's limits forward."""
    now = time.time()
    return now - _SECONDS_IN_A_YEAR < number < now + _SECONDS_IN_A_YEAR


def _contents(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the holder, key and value of each item or attribute."""
    kind = type(value)
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            items = list(islice(base.__iter__(value), _MAX_ITEMS))  # another thread may change it
            if not _is_data(items):
                for index, item in enumerate(items):
                    yield value, index, item
            return

    tables = [value] if issubclass(kind, dict) else []
    if issubclass(kind, Module):
        tables += module_tables(value)
    if kind is SimpleNamespace or issubclass(kind, UserDict) or is_users_class(kind):
        tables.append(attributes_of(value))
    for table in tables:
        for key, item in list(islice(dict.items(table), _MAX_ITEMS)):
            is_table = any(item is other for other in tables)
            if not is_table and key != "training":
                yield table, key, item


def _is_data(items: list[Any]) -> bool:
    if len(items) <= _MAX_MIXED_LIST_LENGTH:
        return False
    return type(items[0]) in _SCALARS and items[0] is not None


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own dictionary of attributes, without running any of its code."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _frame_variables() -> Iterator[UserVariable]:
    """Yield the locals of the user's running functions, innermost first, and then their globals."""
    globals_by_id: dict[int, dict[str, Any]] = {}
    for frame in users_frames():
        globals_by_id[id(frame.f_globals)] = frame.f_globals
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function, and not a module or class
            function = frame.f_code.co_qualname
            for name, value in locals_of(frame).items():
                yield UserVariable(function, name, value, frame, name)
    for variables in globals_by_id.values():
        for name, value in list(variables.items()):
            if not name.startswith("__"):
                yield UserVariable(str(variables.get("__name__")), name, value, variables, name)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a running function's variables."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before 3.13 the frame keeps this dictionary, and with it the variables' tensors. It is emptied
    # unless the program holds it too.
    if sys.version_info < (3, 13) and sys.getrefcount(variables) <= _OWN_REFERENCES:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            variables.pop(name, None)
    return copy
