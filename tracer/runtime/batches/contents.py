"""Reads all of a batch, or of a forward pass's arguments: tensors, and a hash of everything else.

None of the user's code runs. What cannot be read, or would take too long, is listed as unread.
"""

import marshal
import sys
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, is_readable
from ranktrace._tracer.format.event_details import BatchOutcome, ForwardOutcome, GapDetails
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
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces, tensors_in
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MAX_DEPTH = 64  # well within Python's recursion limit

# Work is counted in items, each of which takes some microseconds. An attribute of an object gets
# a smaller budget, because it may refer to a tokenizer, a replay buffer or the whole dataset.
_BUDGET = 65_536
_ATTRIBUTE_BUDGET = 4096
_SCALARS_PER_ITEM = 64
_TEXT_BYTES_PER_ITEM = 4 << 10
_TENSOR_BYTES_PER_ITEM = 64 << 10

_MAX_ARRAY_BYTES = 256 << 20  # a larger array is a dataset, and may be mapped from a file
_MAX_HASHED_FIELDS = 32  # further fields share one hash
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on which objects are shared
_ROLES_OF_HASHES = {Role.BATCH: Role.PLAIN_BATCH, Role.INPUT: Role.PLAIN_INPUT}
_TORCH_COMPATIBLE_DTYPES = frozenset(map(np.dtype, "?BHILbhilefdFD"))


class BatchContents(NamedTuple):
    """Everything that was found in a batch."""

    tensors: list[NamedTensor]  # named by their path: `0`, `batch.ids`
    hashes: dict[str, int]  # of all that is not a tensor, by the outermost field
    unread: list[str]  # names of classes


def read_contents(
    recorder: Recorder, span: Span[BatchOutcome | ForwardOutcome], role: Role, value: object
) -> list[NamedTensor]:
    """Record a batch or a forward pass's arguments, and return the tensors in it."""
    if recorder.capture is not None and role is Role.INPUT:  # the graph's replays read them
        span.outcome["unread"] = []
        span.read(role, tensors_in(value))
    if recorder.pauses:
        return []
    contents = contents_of(value)
    span.outcome["unread"] = contents.unread
    span.read(role, contents.tensors)
    if contents.unread:
        _record_unread(recorder, span, role, contents.unread)
    if contents.hashes:
        rows = rows_of_hashes(contents.hashes)
        recorder.add_fingerprints(span.seq, _ROLES_OF_HASHES[role], [rows])
    return contents.tensors


def contents_of(value: object) -> BatchContents:
    """Return the tensors in a value, the hashes of the rest, and what could not be read."""
    tensors = _flat_tensors(value)
    if tensors is not None:
        return BatchContents(tensors, {}, [])
    walker = _BatchWalker()
    with MetadataUnobserved():
        walker.visit_within(_BUDGET, value, "", 0)
    if class_info(type(value)).form is ValueForm.NOT_DATA:
        walker.unread.append(type(value).__name__)
    return BatchContents(walker.tensors, _hash_fields(walker.plain), sorted(set(walker.unread)))


def _record_unread(recorder: Recorder, span: Span, role: Role, unread: list[str]) -> None:
    """Record one gap for the first batch, and one for the first inputs, with an unread part."""
    # Generation passes its cache to every call, and no finding rests on that.
    is_for_training = role is Role.BATCH or (span.subject and torch.is_grad_enabled())
    if is_for_training and recorder.is_first_time((Kind.GAP, role)):
        whole = "a batch" if role is Role.BATCH else f"the inputs of {span.subject}"
        cause = f"a part of {whole} cannot be read ({', '.join(unread)})"
        recorder.event(Kind.GAP, details=GapDetails(cause=cause, unread=role))


def _flat_tensors(value: object) -> list[NamedTensor] | None:
    """Take the fast path for one flat container of dense tensors. Return None for anything else."""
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


class _OverBudgetError(Exception):
    pass


class _BatchWalker:
    """Visits a value depth first. Each `name` is a value's path, and `depth` is 0 at the top."""

    def __init__(self) -> None:
        self.tensors: list[NamedTensor] = []
        self.plain: list[tuple[str, bytes]] = []  # the path and bytes of each other value
        self.unread: list[str] = []
        self._budget = _BUDGET
        self._tensor_names: set[str] = set()
        self._ancestor_ids: set[int] = set()  # to notice cycles
        self._is_in_object = False  # where the size of tensors and text counts as work

    def visit_within(self, budget: int, value: object, name: str, depth: int) -> None:
        """Visit a value, or leave it out whole if it exceeds `budget`, so that others are read."""
        tensor_count = len(self.tensors)
        plain_count = len(self.plain)
        unread_count = len(self.unread)
        reserved = max(self._budget - budget, 0)
        self._budget -= reserved
        try:
            self._visit(value, name, depth)
        except _OverBudgetError:
            del self.tensors[tensor_count:]
            del self.plain[plain_count:]
            del self.unread[unread_count:]
            self.unread.append(type(value).__name__)
        finally:
            self._budget += reserved

    def _spend(self, items: int) -> None:
        if items > self._budget:
            raise _OverBudgetError
        self._budget -= items

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if value is None or id(value) in self._ancestor_ids:
            return
        info = class_info(type(value))
        if info.form is ValueForm.TENSOR:
            self._visit_tensor(value, name, depth)
        elif info.form is ValueForm.PLAIN:
            self._add_plain(name, [info.read(value)])
        elif info.form is ValueForm.IMAGE:
            self._visit_image(value, name)
        elif info.form is ValueForm.UNREADABLE or depth > _MAX_DEPTH:
            self.unread.append(type(value).__name__)
        elif info.form is not ValueForm.NOT_DATA:
            self._ancestor_ids.add(id(value))
            try:
                self._visit_container(value, info, name, depth)
            finally:
                self._ancestor_ids.remove(id(value))

    def _visit_container(self, value: Any, info: ClassInfo, name: str, depth: int) -> None:
        if info.form is ValueForm.OBJECT:
            self._visit_attributes(attributes_of(value), info, name, depth)
        elif info.form is ValueForm.ARRAY:
            self._visit_array(value, name, depth)
        elif info.form is ValueForm.USER_DICT:
            self._visit(attributes_of(value).get("data"), name, depth)
        else:
            # The builtin iterator knows the length, so no override is asked for it.
            self._spend(info.read(value).__length_hint__() // _SCALARS_PER_ITEM)
            if info.form is ValueForm.DICT:
                items = self._visit_dict(value, name, depth)
            else:
                items = self._visit_sequence_or_set(value, info, name, depth)
            if info.instance_dict is not None:  # a subclass may hold more than its items
                item_ids = set(map(id, items))
                rest = {k: v for k, v in attributes_of(value).items() if id(v) not in item_ids}
                self._visit_attributes(rest, info, name, depth)

    def _visit_dict(self, value: Any, name: str, depth: int) -> list[Any]:
        """Visit a dictionary's values, and return them."""
        copy = value.copy() if type(value) is dict else dict(dict.items(value))
        keys = list(copy)
        items = list(copy.values())
        if depth > 0 and _are_scalars(items) and _are_scalars(keys):
            self._add_plain(name, keys + items)
        else:
            self._visit_entries(map(_key_name, keys, range(len(keys))), items, name, depth)
        return items

    def _visit_sequence_or_set(
        self, value: Any, info: ClassInfo, name: str, depth: int
    ) -> list[Any]:
        """Visit a container's items, and return them."""
        items = list(info.read(value))
        is_set = info.form is ValueForm.SET
        if _are_scalars(items):
            self._add_plain(name, sorted(items, key=repr) if is_set else items)
        elif is_set:  # its order depends on addresses
            self.unread.append(type(value).__name__)
        else:
            self._visit_entries(map(str, range(len(items))), items, name, depth)
        return items

    def _visit_entries(self, keys: Iterable[str], items: list[Any], name: str, depth: int) -> None:
        self._spend(len(items))
        for key, item in zip(keys, items, strict=True):
            if depth > 0:
                self._visit(item, _join(name, key), depth + 1)
            else:  # a field that is too large must not cost the others
                self.visit_within(_BUDGET, item, _join(name, key), 1)

    def _visit_attributes(
        self, attributes: dict[str, Any], info: ClassInfo, name: str, depth: int
    ) -> None:
        self._spend(len(attributes))
        storage = _storage_attribute(attributes, info)
        was_in_object = self._is_in_object
        try:
            for key, item in attributes.items():
                if key == "__orig_class__":  # a generic class leaves its type arguments here
                    continue
                path = name if key == storage else _join(name, _key_name(key, 0))
                if was_in_object:
                    self._visit(item, path, depth + 1)
                    continue
                # A dataclass declares its tensors as its data, however large they are.
                self._is_in_object = not (info.is_dataclass and type(item) in PLAIN_TYPES)
                self.visit_within(_ATTRIBUTE_BUDGET, item, path, depth + 1)
        finally:
            self._is_in_object = was_in_object

    def _visit_tensor(self, tensor: torch.Tensor, name: str, depth: int) -> None:
        is_subclass = type(tensor) not in PLAIN_TYPES
        if is_readable(tensor) or (is_subclass and local_pieces([NamedTensor(name, tensor)])):
            if self._is_in_object and tensor.is_cpu and tensor.layout is torch.strided:
                self._spend(tensor.nbytes // _TENSOR_BYTES_PER_ITEM)
            self._add_tensor(name, tensor)
            return
        # A subclass without memory of its own, such as a jagged tensor, wraps plain tensors.
        count_before = len(self.tensors)
        if is_subclass and depth <= _MAX_DEPTH:
            for key, item in attributes_of(tensor).items():
                if class_info(type(item)).form is ValueForm.TENSOR:
                    self._visit_tensor(item, _join(name, key), depth + 1)
        if len(self.tensors) == count_before:
            self.unread.append(type(tensor).__name__)

    def _visit_array(self, value: np.ndarray, name: str, depth: int) -> None:
        array = np.asarray(value)
        if array.nbytes > _MAX_ARRAY_BYTES or (array.dtype.hasobject and array.dtype.names):
            self.unread.append(type(value).__name__)
        elif array.dtype in _TORCH_COMPATIBLE_DTYPES:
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
        while name in self._tensor_names:
            name += "'"
        self._tensor_names.add(name)
        self.tensors.append(NamedTensor(name, tensor))

    def _add_plain(self, name: str, scalars: list[Any]) -> None:
        if self._is_in_object:
            texts = [scalar for scalar in scalars if type(scalar) in (str, bytes, bytearray)]
            self._spend(sum(map(len, texts)) // _TEXT_BYTES_PER_ITEM)
        if scalars:
            self.plain.append((name or "0", marshal.dumps(scalars, _MARSHAL_VERSION)))


def _are_scalars(values: list[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _key_name(key: Any, position: int) -> str:
    """Return a dictionary's key as text, or its position if it has no text of its own."""
    if type(key) is tuple:  # such as the type of an edge in a heterogeneous graph
        return ".".join(_key_name(part, position) for part in key)
    info = class_info(type(key))
    if info.form is ValueForm.PLAIN:
        return str(info.read(key))
    return str(position)


def _storage_attribute(attributes: dict[str, Any], info: ClassInfo) -> str | None:
    """Return the attribute in which an object keeps its fields, so `_store._mapping.x` is `x`."""
    for key, item in attributes.items():
        is_internal = info.is_mapping or (type(key) is str and key.startswith("_"))
        if is_internal and class_info(type(item)).is_mapping:
            return key
    return None


def _hash_fields(plain: list[tuple[str, bytes]]) -> dict[str, int]:
    """Return one hash for each outermost field.

    A hash leaves out its field's name, so a batch's field equals the argument that it is passed as.
    """
    hashers: dict[str, Any] = {}
    for name, data in plain:
        field, _, path = name.partition(".")
        # Any other key may be a piece of the user's text, which must not be stored.
        is_name = field.isidentifier() or field.isdigit()
        if field not in hashers and (not is_name or len(hashers) >= _MAX_HASHED_FIELDS):
            field = "(other fields)"
            path = name
        if field not in hashers:
            hashers[field] = blake2b(digest_size=8)
        hashers[field].update(marshal.dumps(path, _MARSHAL_VERSION))
        hashers[field].update(data)
    return {field: int.from_bytes(hasher.digest(), "little") for field, hasher in hashers.items()}
