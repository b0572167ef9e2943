"""The state that an optimizer's code uses beside its own: globals and attributes of its class."""

import contextlib
import copy
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from ranktrace._replay.subjects.update.optimizers import groups_of, is_torchs_own, number
from ranktrace._tracer.runtime.process.stacks import is_users_class

GROUP = "group"  # the first part of the key of a number that is in a parameter group


class OuterVariable:
    """A global, an attribute of a class, or a variable of an enclosing function."""

    def __init__(self, holder: Any, attribute: str, name: str) -> None:
        self._holder = holder  # a module's globals, a class or a cell
        self._attribute = attribute
        self.name = name

    def get(self) -> Any:
        if isinstance(self._holder, dict):
            return self._holder.get(self._attribute)
        try:
            return getattr(self._holder, self._attribute)
        except ValueError:  # a cell that is still empty
            return None

    def set(self, value: Any) -> None:
        if isinstance(self._holder, dict):
            self._holder[self._attribute] = value
        else:
            setattr(self._holder, self._attribute, value)


def outer_variables(kind: type) -> list[OuterVariable]:
    """Return the variables that the methods of a class name, leaving out torch's classes."""
    variables = []
    for base in kind.__mro__[:-1]:
        if is_torchs_own(base):
            continue
        for name, member in vars(base).items():
            if inspect.isfunction(member):
                variables += _variables_of(inspect.unwrap(member))
            elif not name.startswith("__") and not hasattr(member, "__get__"):
                variables.append(OuterVariable(base, name, name))
    return variables


def _variables_of(function: Any) -> list[OuterVariable]:
    variables = []
    for name in function.__code__.co_names:
        if name in function.__globals__:
            variables.append(OuterVariable(function.__globals__, name, name))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables.append(OuterVariable(cell, "cell_contents", name))
    return variables


def numbers_of(optimizer: Any) -> dict[tuple[Any, ...], Any]:
    """Return the numbers that an optimizer can read, to see which the program changes."""
    found: dict[tuple[Any, ...], Any] = {}
    for index, group in enumerate(groups_of(optimizer)):
        _add_numbers(found, (GROUP, index), group)
    values = {variable.name: variable.get() for variable in outer_variables(type(optimizer))}
    _add_numbers(found, ("outer",), values)
    if hasattr(optimizer, "param_groups"):
        _add_numbers(found, ("attribute",), vars(optimizer))
    for name, value in {**values, **vars(optimizer)}.items():
        inner = _contents(value)
        if isinstance(inner, dict):
            _add_numbers(found, ("inside", name), inner)
    return found


def _add_numbers(found: dict[Any, Any], place: tuple[Any, ...], values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if not isinstance(key, str):
            return  # a table by parameter, which may be long
        if isinstance(value, tuple):
            found[*place, key] = tuple(map(number, value))
        elif number(value) is not None:
            found[*place, key] = number(value)


@contextlib.contextmanager
def outer_state_restored(variables: list[OuterVariable]) -> Iterator[list[str]]:
    """Undo what the block does to these variables, and to the containers that they hold.

    The list that is yielded gets the names of the numbers among them that were changed.
    """
    values = [variable.get() for variable in variables]
    containers = [_contents(value) for value in values]
    contents = [copy.copy(container) for container in containers]
    changed: list[str] = []
    try:
        yield changed
    finally:
        for variable, value in zip(variables, values, strict=True):
            if variable.get() is not value:
                variable.set(value)
                changed.append(variable.name)
        for container, items in zip(containers, contents, strict=True):
            if isinstance(container, list):
                container[:] = items
            elif container is not None:
                container.clear()
                container.update(items)


def outer_tensors(variables: list[OuterVariable]) -> list[torch.Tensor]:
    """Return the tensors that these variables hold, directly or in a container."""
    tensors = []
    for variable in variables:
        value = variable.get()
        container = _contents(value) or [value]
        items = container.values() if isinstance(container, dict) else container
        tensors += [item for item in items if isinstance(item, torch.Tensor)]
    return tensors


def _contents(value: Any) -> Any:
    """Return a container itself, the attributes of a user's object, and None for anything else."""
    kind = type(value)
    if issubclass(kind, list | dict | set):
        return value
    if is_users_class(kind) or kind is types.SimpleNamespace:
        return getattr(value, "__dict__", None)
    return None
