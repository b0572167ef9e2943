"""Classifies the objects in a batch, and reads their attributes without running their code."""

import array
import dataclasses
import datetime
import decimal
import enum
import functools
import logging
import pathlib
import struct
import types
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class ValueForm(enum.Enum):
    """How the instances of a class are read."""

    TENSOR = enum.auto()
    ARRAY = enum.auto()  # of NumPy
    PLAIN = enum.auto()  # a string, a number or the like
    SEQUENCE = enum.auto()
    DICT = enum.auto()
    USER_DICT = enum.auto()
    SET = enum.auto()
    IMAGE = enum.auto()  # of Pillow
    OBJECT = enum.auto()  # all of its state is in its attributes
    NOT_DATA = enum.auto()  # skipped silently
    UNREADABLE = enum.auto()  # skipped, and reported as unread


class ClassInfo(NamedTuple):
    """What is needed to read the instances of one class."""

    form: ValueForm
    # Returns the builtin value of a PLAIN, or iterates a container, bypassing any override.
    read: Callable[[Any], Any] = iter
    instance_dict: Any = None  # the descriptor of `__dict__`
    slots: tuple[Any, ...] = ()  # the descriptors of `__slots__`
    is_mapping: bool = False
    is_dataclass: bool = False


_NOT_DATA = (
    # Other probes record these.
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    # Each rank has a device of its own.
    torch.device,
    # Sources of data, and code.
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.utils.data.Sampler,
    logging.Logger,
    weakref.ref,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    functools.partial,
)
# The first base that fits applies, so a subclass comes before its base.
_PLAIN_READERS: dict[type, Callable[[Any], Any]] = {
    enum.Enum: lambda member: object.__getattribute__(member, "_name_"),
    bool: bool,
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    bytes: bytes.__bytes__,
    bytearray: bytearray.copy,
    memoryview: memoryview.tobytes,
    array.array: array.array.tobytes,
    np.generic: np.generic.tobytes,
    pathlib.PurePath: pathlib.PurePath.__str__,
    datetime.datetime: datetime.datetime.isoformat,
    datetime.date: datetime.date.isoformat,
    datetime.timedelta: datetime.timedelta.__str__,
    decimal.Decimal: decimal.Decimal.__str__,
    range: repr,
    torch.dtype: repr,
}
_CONTAINER_FORMS: dict[Any, ValueForm] = {
    list: ValueForm.SEQUENCE,
    tuple: ValueForm.SEQUENCE,
    deque: ValueForm.SEQUENCE,
    set: ValueForm.SET,
    frozenset: ValueForm.SET,
    dict: ValueForm.DICT,
}
_POINTER_BYTES = struct.calcsize("P")


def _classify(kind: type) -> ClassInfo:
    instance_dict, slots = _descriptors(kind)
    if issubclass(kind, _NOT_DATA):
        return ClassInfo(ValueForm.NOT_DATA, instance_dict=instance_dict, slots=slots)
    for base, read in _PLAIN_READERS.items():
        if issubclass(kind, base):
            return ClassInfo(ValueForm.PLAIN, read)
    info = ClassInfo(
        _form_of(kind, len(slots)),
        instance_dict=instance_dict,
        slots=slots,
        is_mapping=issubclass(kind, Mapping),
        is_dataclass=dataclasses.is_dataclass(kind),
    )
    for container, form in _CONTAINER_FORMS.items():
        if issubclass(kind, container):
            return info._replace(form=form, read=container.__iter__)
    return info


# Returns how the instances of a class are read.
class_info: Callable[[type], ClassInfo] = functools.lru_cache(512)(_classify)


def attributes_of(value: object) -> dict[str, Any]:
    """Return the attributes that are stored on an object. No property or `__getattr__` runs."""
    info = class_info(type(value))
    attributes: dict[str, Any] = {}
    if info.instance_dict is not None:
        attributes.update(dict.items(info.instance_dict.__get__(value)))
    for slot in info.slots:
        try:
            attributes[slot.__name__] = slot.__get__(value)
        except AttributeError:  # the slot was never set
            continue
    return attributes


def _form_of(kind: type, slot_count: int) -> ValueForm:
    if issubclass(kind, torch.Tensor):
        return ValueForm.TENSOR
    if issubclass(kind, np.ndarray):
        return ValueForm.ARRAY
    if issubclass(kind, UserDict):
        return ValueForm.USER_DICT
    bases = {(base.__module__, base.__name__) for base in kind.__mro__}
    if ("PIL.Image", "Image") in bases:
        return ValueForm.IMAGE
    # Reading a key-value cache anew for each generated token would take quadratic time.
    if ("transformers.cache_utils", "Cache") in bases:
        return ValueForm.UNREADABLE
    if kind is types.SimpleNamespace or not _has_state_in_c(kind, slot_count):
        return ValueForm.OBJECT
    return ValueForm.UNREADABLE


def _descriptors(kind: type) -> tuple[Any, tuple[Any, ...]]:
    """Return the descriptor of a class's `__dict__`, or None, and those of its slots."""
    instance_dict = None
    slots = []
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items():
            is_member = type(member) is types.MemberDescriptorType
            if name == "__dict__" and (is_member or type(member) is types.GetSetDescriptorType):
                instance_dict = member
            elif is_member and "__slots__" in vars(base):
                slots.append(member)
    return instance_dict, tuple(slots)


def _has_state_in_c(kind: type, slot_count: int) -> bool:
    """Return whether instances are larger than their attributes explain, as `pickle` tests it."""
    pointers = slot_count
    if kind.__dictoffset__ > 0:
        pointers += 1
    if kind.__weakrefoffset__ > 0:
        pointers += 1
    explained = object.__basicsize__ + pointers * _POINTER_BYTES
    return kind.__basicsize__ > explained or kind.__itemsize__ > 0
