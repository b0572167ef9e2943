"""Reads all of a batch, or of a forward pass's arguments: tensors, and a hash of everything else.

It runs none of the user's code, and what it cannot read it lists.
"""

import marshal
import sys
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, is_readable
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.batches.class_info import (
    ClassInfo,
    ValueForm,
    attributes_of,
    class_info,
)
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.fingerprints import rows_of_hashes
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 64
# Work is counted in items, each of which takes some microseconds. An attribute of an object gets
# a smaller budget, because it may refer to a tokenizer, a replay buffer or the whole dataset.
_BUDGET, _BUDGET_OF_AN_ATTRIBUTE = 65_536, 4096
_SCALARS_PER_ITEM, _TEXT_BYTES_PER_ITEM, _TENSOR_BYTES_PER_ITEM = 64, 4 << 10, 64 << 10
_LARGEST_ARRAY = 256 << 20  # a larger one is a dataset, and may be mapped from a file
_MOST_HASHES = 32  # further fields share one
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on which objects are shared
_PLAIN_ROLES = {Role.BATCH: Role.PLAIN_BATCH, Role.INPUT: Role.PLAIN_INPUT}
_TENSOR_DTYPES = frozenset(map(np.dtype, "?BHILbhilefdFD"))


class BatchContents(NamedTuple):
    tensors: list[NamedTensor]  # by their path: `0`, `batch.ids`
    hashes: dict[str, int]  # of all that is no tensor, by the outermost field
    unread: list[str]  # names of classes


def read_contents(recorder: Recorder, span: Span, role: Role, value: object) -> list[NamedTensor]:
    """Record a batch or a call's arguments, and return the tensors."""
    if recorder.pauses:
        return []
    contents = contents_of(value)
    span.outcome["unread"] = contents.unread
    span.read(role, contents.tensors)
    # Generation passes its cache to every call, and no finding rests on that.
    is_for_training = role is Role.BATCH or (span.subject and torch.is_grad_enabled())
    if contents.unread and is_for_training and recorder.is_first_time((Kind.GAP, role)):
        whole = "a batch" if role is Role.BATCH else f"the inputs of {span.subject}"
        cause = f"a part of {whole} cannot be read ({', '.join(contents.unread)})"
        recorder.event(Kind.GAP, details={"cause": cause, "unread": role})
    if contents.hashes:
        recorder.add_fingerprints(span.seq, _PLAIN_ROLES[role], [rows_of_hashes(contents.hashes)])
    return contents.tensors


def contents_of(value: object) -> BatchContents:
    if (tensors := _only_tensors(value)) is not None:
        return BatchContents(tensors, {}, [])
    walk = _Walk()
    with MetadataUnobserved():
        walk.visit_within(_BUDGET, value, "", 0)
    if class_info(type(value)).form is ValueForm.NOT_DATA:
        walk.unread.append(type(value).__name__)
    return BatchContents(walk.tensors, _hashes(walk.plain), sorted(set(walk.unread)))


def _only_tensors(value: object) -> list[NamedTensor] | None:
    """A quick way for the usual batch or arguments: one flat container of dense tensors."""
    entries: Iterable[tuple[object, object]]
    if type(value) is dict:
        entries = value.items()
    elif type(value) is list or type(value) is tuple:
        entries = enumerate(value)
    else:
        return None
    tensors = []
    for key, item in entries:
        if type(item) is not torch.Tensor or type(key) not in (str, int) or not is_readable(item):
            return None
        tensors.append(NamedTensor(str(key), item))
    return tensors if len(tensors) <= _BUDGET else None


class _TooLargeError(Exception):
    pass


class _Walk:
    def __init__(self) -> None:
        self.tensors: list[NamedTensor] = []
        self.plain: list[tuple[str, bytes]] = []  # each value's path and bytes
        self.unread: list[str] = []
        self._budget = _BUDGET
        self._names: set[str] = set()
        self._enclosing: set[int] = set()  # ids, to notice cycles
        self._is_in_object = False

    def visit_within(self, budget: int, value: object, name: str, depth: int) -> None:
        """A value that exceeds the budget is left out whole, and its neighbours are still read."""
        tensors, plain, unread = len(self.tensors), len(self.plain), len(self.unread)
        reserved = max(self._budget - budget, 0)
        self._budget -= reserved
        try:
            self._visit(value, name, depth)
        except _TooLargeError:
            del self.tensors[tensors:], self.plain[plain:], self.unread[unread:]
            self.unread.append(type(value).__name__)
        finally:
            self._budget += reserved

    def _spend(self, items: int) -> None:
        if items > self._budget:
            raise _TooLargeError
        self._budget -= items

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if value is None or id(value) in self._enclosing:
            return
        info = class_info(type(value))
        if info.form is ValueForm.TENSOR:
            self._visit_tensor(value, name, depth)
        elif info.form is ValueForm.PLAIN:
            self._add_plain(name, [info.read(value)])
        elif info.form is ValueForm.IMAGE:
            self._visit_image(value, name)
        elif info.form is ValueForm.UNREADABLE or depth > _DEEPEST:
            self.unread.append(type(value).__name__)
        elif info.form is not ValueForm.NOT_DATA:
            self._enclosing.add(id(value))
            try:
                self._visit_container(value, info, name, depth)
            finally:
                self._enclosing.remove(id(value))

    def _visit_container(self, value: Any, info: ClassInfo, name: str, depth: int) -> None:
        if info.form is ValueForm.OBJECT:
            self._visit_attributes(attributes_of(value), info, name, depth)
        elif info.form is ValueForm.ARRAY:
            self._visit_array(value, name, depth)
        elif info.form is ValueForm.USER_DICT:
            self._visit(attributes_of(value).get("data"), name, depth)
        else:
            items = self._visit_items(value, info, name, depth)
            if info.instance_dict is not None:  # a subclass may hold more than its items
                known = set(map(id, items))
                rest = {k: v for k, v in attributes_of(value).items() if id(v) not in known}
                self._visit_attributes(rest, info, name, depth)

    def _visit_items(self, value: Any, info: ClassInfo, name: str, depth: int) -> list[Any]:
        # The builtin iterator knows the length, and no override is asked for it.
        self._spend(info.read(value).__length_hint__() // _SCALARS_PER_ITEM)
        if info.form is ValueForm.DICT:
            copy = dict(dict.items(value)) if type(value) is not dict else value.copy()
            keys, items = list(copy), list(copy.values())
            if depth and _are_scalars(items) and _are_scalars(keys):
                self._add_plain(name, keys + items)
            else:
                self._visit_entries(map(_key_name, keys, range(len(keys))), items, name, depth)
            return items
        items = list(info.read(value))
        if not _are_scalars(items):
            if info.form is ValueForm.SET:  # its order depends on addresses
                self.unread.append(type(value).__name__)
            else:
                self._visit_entries(map(str, range(len(items))), items, name, depth)
        elif info.form is ValueForm.SET:
            self._add_plain(name, sorted(items, key=repr))
        else:
            self._add_plain(name, items)
        return items

    def _visit_entries(self, keys: Iterable[str], items: list[Any], name: str, depth: int) -> None:
        self._spend(len(items))
        for key, item in zip(keys, items, strict=True):
            if depth:
                self._visit(item, _joined(name, key), depth + 1)
            else:
                self.visit_within(_BUDGET, item, _joined(name, key), 1)

    def _visit_attributes(
        self, attributes: dict[str, Any], info: ClassInfo, name: str, depth: int
    ) -> None:
        self._spend(len(attributes))
        storage = _storage_of(attributes, info)
        was_in_object = self._is_in_object
        try:
            for key, item in attributes.items():
                if key == "__orig_class__":  # a generic class leaves its type arguments here
                    continue
                path = name if key == storage else _joined(name, _key_name(key, 0))
                if was_in_object:
                    self._visit(item, path, depth + 1)
                    continue
                # A dataclass declares its tensors as its data, however large they are.
                self._is_in_object = not (info.is_dataclass and type(item) in PLAIN_TYPES)
                self.visit_within(_BUDGET_OF_AN_ATTRIBUTE, item, path, depth + 1)
        finally:
            self._is_in_object = was_in_object

    def _visit_tensor(self, tensor: torch.Tensor, name: str, depth: int) -> None:
        is_plain = type(tensor) in PLAIN_TYPES
        if is_readable(tensor) or (not is_plain and local_pieces([NamedTensor(name, tensor)])):
            if self._is_in_object and tensor.is_cpu and tensor.layout is torch.strided:
                self._spend(tensor.nbytes // _TENSOR_BYTES_PER_ITEM)
            self._add_tensor(name, tensor)
            return
        # A subclass without memory of its own, such as a jagged tensor, wraps plain tensors.
        count = len(self.tensors)
        if not is_plain and depth <= _DEEPEST:
            for key, item in attributes_of(tensor).items():
                if class_info(type(item)).form is ValueForm.TENSOR:
                    self._visit_tensor(item, _joined(name, key), depth + 1)
        if len(self.tensors) == count:
            self.unread.append(type(tensor).__name__)

    def _visit_array(self, value: np.ndarray, name: str, depth: int) -> None:
        array = np.asarray(value)
        if array.nbytes > _LARGEST_ARRAY or (array.dtype.hasobject and array.dtype.names):
            self.unread.append(type(value).__name__)
        elif array.dtype in _TENSOR_DTYPES:
            if self._is_in_object:
                self._spend(array.nbytes // _TENSOR_BYTES_PER_ITEM)
            if not (array.flags.carray and min(array.strides, default=0) >= 0):
                array = array.copy()  # torch would warn about it, or refuse it
            with operators_unobserved():
                self._add_tensor(name, torch.from_numpy(array))
        elif array.dtype.hasobject or array.dtype.kind == "U":
            self._spend(array.size // _SCALARS_PER_ITEM)
            self._visit(array.ravel().tolist(), name, depth + 1)
        else:
            self._add_plain(name, [array.tobytes()])

    def _visit_image(self, image: Any, name: str) -> None:
        attributes = attributes_of(image)
        pixels = attributes.get("_im", attributes.get("im"))
        # Loading an image that was only opened would read and close the user's file.
        if type(pixels).__name__ != "ImagingCore" or attributes.get("tile"):
            self.unread.append(type(image).__name__)
            return
        loaded = sys.modules["PIL.Image"].Image()._new(pixels)
        self._add_plain(name, [loaded.mode, *loaded.size, loaded.tobytes()])

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        name = name or "0"
        while name in self._names:
            name += "'"
        self._names.add(name)
        self.tensors.append(NamedTensor(name, tensor))

    def _add_plain(self, name: str, scalars: list[Any]) -> None:
        if self._is_in_object:
            texts = [each for each in scalars if type(each) in (str, bytes, bytearray)]
            self._spend(sum(map(len, texts)) // _TEXT_BYTES_PER_ITEM)
        if scalars:
            self.plain.append((name or "0", marshal.dumps(scalars, _MARSHAL_VERSION)))


def _are_scalars(values: list[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _key_name(key: Any, position: int) -> str:
    """A key that has no text of its own goes by its position."""
    if type(key) is tuple:  # such as the type of an edge in a heterogeneous graph
        return ".".join(_key_name(part, position) for part in key)
    info = class_info(type(key))
    if info.form is ValueForm.PLAIN:
        return str(info.read(key))
    return str(position)


def _storage_of(attributes: dict[str, Any], info: ClassInfo) -> str | None:
    """The attribute in which an object keeps its fields, so that `_store._mapping.x` is `x`."""
    for key, item in attributes.items():
        is_internal = info.is_mapping or (type(key) is str and key.startswith("_"))
        if is_internal and class_info(type(item)).is_mapping:
            return key
    return None


def _hashes(plain: list[tuple[str, bytes]]) -> dict[str, int]:
    """A hash leaves out its field's name, so a field equals the argument that it is passed as."""
    digests: dict[str, Any] = {}
    for name, data in plain:
        field, _, path = name.partition(".")
        # Any other key may be a piece of the user's text, which must not be stored.
        is_name = field.isidentifier() or field.isdigit()
        if field not in digests and (not is_name or len(digests) >= _MOST_HASHES):
            field, path = "(other fields)", name
        if field not in digests:
            digests[field] = blake2b(digest_size=8)
        digests[field].update(marshal.dumps(path, _MARSHAL_VERSION))
        digests[field].update(data)
    return {field: int.from_bytes(each.digest(), "little") for field, each in digests.items()}
