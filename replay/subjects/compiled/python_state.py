"""Finds the Python objects that a call can reach, and puts them back as they were.

A call may count its calls, append to a list or rebind a buffer, and the training must not see that
happen more than once. The search follows containers, attributes, closures, and the globals that
the user's functions name. It runs none of the user's code.
"""

import contextlib
import copy
import functools
import io
import random
import sys
import threading
import weakref
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.runtime.process.stacks import is_users_class
from ranktrace._tracer.torch_private.modules import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    WRAPPED_MODULE_ATTRIBUTES,
)

# A model has tens of objects for each module. Only a dataset comes near these limits.
_MAX_OBJECTS = 200_000
_MAX_SEARCHED_ITEMS = 10_000
_MAX_ARRAY_BYTES = 1 << 20

_PLAIN_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes})
_UNNAMED_KEYS = {BUFFERS, CHILDREN, PARAMETERS, "cell_contents", *WRAPPED_MODULE_ATTRIBUTES}
_STANDARD_RECORDS = (SimpleNamespace, Namespace, UserDict, UserList)
_TORCH_STATE = ("torch.nn.", "torch.optim.", "torch.ao.", "torch.amp.", "torch.distributions.")
_THREAD_OBJECTS = (threading.Thread, threading.Condition, threading.Event, type(threading.Lock()))
_ABSENT = object()

Items = list[tuple[Any, Any]]


class _Container:
    """A dict, list, deque or set. Its base class's methods bypass the user's overrides."""

    def __init__(self, target: Any) -> None:
        self._target = target
        bases = (OrderedDict, dict, list, deque, set)
        self._base: Any = next(base for base in bases if issubclass(type(target), base))

    def read(self) -> Items:
        if issubclass(self._base, dict):
            return list(self._base.items(self._target))
        return list(enumerate(self._base.__iter__(self._target)))

    def write(self, items: Items) -> None:
        self._base.clear(self._target)
        for key, value in items:
            if issubclass(self._base, dict):
                self._base.__setitem__(self._target, key, value)
            elif self._base is set:
                set.add(self._target, value)
            else:
                self._base.append(self._target, value)


class _Variables:
    """Some of a namespace's variables. The others are left alone: Dynamo adds its own."""

    def __init__(
        self, names: Iterable[str], get: Callable[[str], Any], put: Callable[[str, Any], None]
    ) -> None:
        self._names = list(names)
        self._get = get
        self._put = put

    def read(self) -> Items:
        return [(name, self._value_of(name)) for name in self._names]

    def write(self, items: Items) -> None:
        for name, value in items:
            if value is not _ABSENT and value is not self._value_of(name):
                self._put(name, value)

    def _value_of(self, name: str) -> Any:
        try:
            return self._get(name)
        except (KeyError, AttributeError, ValueError):  # the last is of an empty cell
            return _ABSENT


class ReachableState:
    """The state that can be reached from `root`, as it is now. Names are paths from there."""

    def __init__(self, root: object, name: str = "") -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.module_names: dict[int, str] = {}  # by id
        self.registered: set[int] = set()  # the ids of the modules' parameters and buffers
        self.counters: dict[str, int] = {}  # the modules' integer attributes
        self._saved: list[tuple[_Container | _Variables, Items]] = []
        self._restorers: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}  # holds the objects, so that no id is used twice
        self._queue: deque[tuple[Any, str]] = deque([(root, name)])
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            self._visit(*self._queue.popleft())

    def substitute(self, replacement_of: Callable[[Any], Any]) -> None:
        """Put `replacement_of(value)` wherever a value is held, until `restore`."""
        for holder, items in self._saved:
            if len(items) <= _MAX_SEARCHED_ITEMS:
                replaced = [(key, _replaced(value, replacement_of)) for key, value in items]
                if not _are_identical(items, replaced):
                    holder.write(replaced)

    def restore(self) -> None:
        """Undo all changes to containers, variables, small arrays and random generators."""
        for holder, items in self._saved:
            if not _are_identical(items, holder.read()):
                holder.write(items)
        for restore in self._restorers:
            restore()

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            while name in self.tensors:
                name += "'"
            self.tensors[name] = value
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, (dict, list, deque, set)):
            self._hold(_Container(value), name)
        elif issubclass(kind, tuple):
            self._follow(list(enumerate(value)), name)
        elif kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif not self._save_opaque(value):
            self._queue.extend((part, name) for part in _parts_of_callable(value))
        if _has_own_state(value):
            self._visit_instance(value, name)

    def _hold(self, holder: _Container | _Variables, name: str) -> None:
        items = holder.read()
        self._saved.append((holder, items))
        self._follow(items, name)

    def _follow(self, items: Items, name: str) -> None:
        if len(items) > _MAX_SEARCHED_ITEMS:
            return
        for position, (key, value) in enumerate(items):
            if type(value) not in _PLAIN_VALUES:
                self._queue.append((value, _joined(name, key if type(key) is str else position)))

    def _visit_function(self, function: Any) -> None:
        is_users = _is_users(function.__globals__)
        variables = function.__code__.co_freevars
        for variable, cell in zip(variables, function.__closure__ or (), strict=True):
            holder = _attributes(cell, ["cell_contents"])
            if is_users:
                self._hold(holder, variable)
            else:  # a library's decorator, of which only what it wraps belongs to the program
                self._follow([item for item in holder.read() if callable(item[1])], "")
        if not is_users:
            return
        self._follow(list(enumerate(function.__defaults__ or ())), function.__name__)
        self._hold(_Container(vars(function)), "")
        names = _names_in(function.__code__)
        namespaces = [function.__globals__]
        for value in map(function.__globals__.get, names):
            if type(value) is ModuleType and _is_users(vars(value)):
                namespaces.append(vars(value))
        for namespace in namespaces:
            used = [name for name in names if name in namespace]
            self._hold(_Variables(used, namespace.__getitem__, namespace.__setitem__), "")

    def _visit_class(self, kind: type) -> None:
        if is_users_class(kind):
            put = functools.partial(type.__setattr__, kind)
            self._hold(_Variables(vars(kind), vars(kind).__getitem__, put), kind.__name__)
            self._queue.extend((base, "") for base in kind.__bases__)

    def _visit_instance(self, instance: Any, name: str) -> None:
        kind = type(instance)
        attributes = _dict_of(instance)
        self._hold(_Container(attributes), name)
        self._queue.append((kind, ""))
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                slots = [key for key, it in vars(base).items() if type(it) is MemberDescriptorType]
                self._hold(_attributes(instance, slots), name)
        if issubclass(kind, torch.nn.Module):
            self.module_names[id(instance)] = name
            for table in (PARAMETERS, BUFFERS):
                if isinstance(attributes.get(table), dict):
                    self.registered.update(map(id, attributes[table].values()))
            for key, value in attributes.items():
                if type(value) is int:
                    self.counters[_joined(name, key)] = value

    def _save_opaque(self, value: Any) -> bool:
        """Save an object whose state lies in C, and return whether it is one."""
        kind = type(value)
        restore: Callable[[], object]
        if issubclass(kind, (torch.Generator, np.random.RandomState)):
            restore = functools.partial(value.set_state, value.get_state())
        elif kind is random.Random:
            restore = functools.partial(value.setstate, value.getstate())
        elif kind is np.random.Generator:
            source = value.bit_generator
            restore = functools.partial(setattr, source, "state", copy.deepcopy(source.state))
        elif kind is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            restore = functools.partial(np.copyto, value, value.copy())
        else:
            return False
        self._restorers.append(restore)
        return True


def is_iterator(value: object) -> bool:
    """Whether `next` takes something from this object, which could not be put back."""
    kind = type(value)
    return issubclass(kind, Iterator) and not issubclass(kind, (io.IOBase, torch.nn.Module))


def _has_own_state(value: object) -> bool:
    """Whether an object's attributes belong to the training, and to no other thread."""
    kind = type(value)
    if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer, *_STANDARD_RECORDS)):
        return True
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if package == "torch":
        return module.startswith(_TORCH_STATE)
    if issubclass(kind, type) or is_iterator(value) or package in ("ranktrace", "numpy"):
        return False
    if package in sys.stdlib_module_names and not is_users_class(kind):
        return False
    return not any(issubclass(type(each), _THREAD_OBJECTS) for each in _dict_of(value).values())


def _is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of the user's files."""
    member: Any = SimpleNamespace(__module__=namespace.get("__name__"))
    return is_users_class(member)


def _dict_of(instance: object) -> dict[str, Any]:
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(instance, "__dict__")
        if isinstance(attributes, dict):
            return attributes
    return {}


def _attributes(owner: object, names: list[str]) -> _Variables:
    get = functools.partial(object.__getattribute__, owner)
    return _Variables(names, get, functools.partial(object.__setattr__, owner))


def _parts_of_callable(value: Any) -> list[Any]:
    kind = type(value)
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget]
    if kind is weakref.ref:
        return [value()]
    return []


def _names_in(code: CodeType) -> list[str]:
    """Return the names of globals and attributes that a function or its inner functions use."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant)
    return list(dict.fromkeys(names))


def _joined(name: str, key: str | int) -> str:
    if key in _UNNAMED_KEYS or str(key).startswith("__"):
        return name
    return f"{name}.{key}" if name else str(key)


def _replaced(value: Any, replacement_of: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _PLAIN_VALUES:
        return value
    if kind is not tuple and not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return replacement_of(value)
    parts = [_replaced(part, replacement_of) for part in value]
    if all(new is old for new, old in zip(parts, value, strict=True)):
        return value
    return tuple.__new__(kind, parts)


def _are_identical(ours: Items, theirs: Items) -> bool:
    if len(ours) != len(theirs):
        return False
    for (our_key, our_value), (key, value) in zip(ours, theirs, strict=True):
        if value is not our_value or (key is not our_key and type(key) is not int):
            return False
        if type(key) is int and key != our_key:
            return False
    return True
