"""Finds the whole numbers that a function can see: its constants, defaults, closure and the like.

The probe `schedulers` applies this to learning-rate functions, because a schedule's length is among
those numbers however it is written. Nothing of the user's is called: no function, no property and
no `__getattr__`.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

# The search stays close to the function, since its globals may lead to the whole program.
_MAX_VALUES = 300
_MAX_ITEMS = 16  # of each list
_MAX_DEPTH = 5
# Smaller numbers occur in any formula, and larger ones are not counts of steps.
_PLAUSIBLE_LENGTHS = range(3, 2**31)


def bound_numbers(function: object) -> list[int]:
    """Return the numbers, sorted. Only attributes, keys and globals that the code names count."""
    found: set[int] = set()
    names = {"__call__"}
    seen: dict[int, object] = {}  # holds the values, so that no id is used twice

    def visit(value: Any, depth: int) -> None:
        if type(value) is int or (type(value) is float and value.is_integer()):
            if int(value) in _PLAUSIBLE_LENGTHS:
                found.add(int(value))
        elif id(value) not in seen and len(seen) < _MAX_VALUES and depth <= _MAX_DEPTH:
            seen[id(value)] = value
            for part in _parts(value, names):
                visit(part, depth + 1)

    visit(function, 0)
    return sorted(found)


def _parts(value: Any, names: set[str]) -> Iterator[object]:
    """Yield what a value refers to. `names` holds the identifiers in the code seen so far."""
    kind = type(value)
    if kind is FunctionType:
        yield from _parts_of_function(value, names)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is list or kind is tuple:
        yield from value[:_MAX_ITEMS]
    elif kind is not str and kind is not float and value is not None:
        # A method that is found here may name further attributes, so `names` grows meanwhile.
        done: set[str] = set()
        while pending := sorted(names - done):
            done.update(pending)
            for name in pending:
                if issubclass(kind, dict):
                    yield dict.get(value, name)
                yield inspect.getattr_static(value, name, None)


def _parts_of_function(function: FunctionType, names: set[str]) -> Iterator[object]:
    code = function.__code__
    names.update(code.co_names)
    for constant in code.co_consts:
        if type(constant) is not str:
            yield constant
        elif constant.isidentifier():  # perhaps the key of a dictionary
            names.add(constant)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield cell.cell_contents
    for name in code.co_names:
        yield dict.get(function.__globals__, name)
