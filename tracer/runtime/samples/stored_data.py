"""Finds the arrays and lists in which a dataset keeps its samples, without running its code.

A *column* is an attribute with one entry for each sample, such as the images, labels or paths.
"""

import array as stdlib_array
import functools
import marshal
import os
from collections import UserDict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.host import raw_view
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, is_readable
from ranktrace._tracer.format.dtypes import storage_dtype
from ranktrace._tracer.format.vocabulary import HIDDEN_KEY
from ranktrace._tracer.runtime.batches.class_info import ValueForm, attributes_of, class_info
from ranktrace._tracer.runtime.samples.summaries import thinning
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

_MAX_GROUPED_COLUMNS = 8  # in one tuple or dict, as in a TensorDataset or a tokenizer's output
# Only the start of a larger array is read, since it may be mapped from a file.
_MAX_BYTES_OF_OTHER_ARRAY = 16 << 20
_MAX_DEPTH = 4
_MAX_ITEMS = 16  # of each container in an entry, unless they are plain numbers
_MAX_NUMBERS = 4096
_MAX_TEXT_LENGTH = 4096  # characters or bytes; of a longer text, only some are read
_BYTE_STRINGS = (bytes, bytearray, memoryview, stdlib_array.array)
_NUMBERS = frozenset({bool, int, float})
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on which objects are shared


class StoredData(NamedTuple):
    """The attributes of a dataset that hold data, by name."""

    columns: dict[str, Any]  # arrays, lists, and dicts whose keys are the indices
    other_arrays: dict[str, np.ndarray]  # such as a series from which windows are cut
    settings: list[object]  # whole numbers and text, such as a seed, an offset or a folder


def stored_data(dataset: object, length: int) -> StoredData:
    """Sort the attributes of a dataset that wraps no other."""
    data = StoredData({}, {}, [])
    for name, value in _attributes(dataset, length):
        _sort_in(data, name, value, length)
    return data


def longest_attribute(dataset: object) -> int:
    """Return the length of a dataset's longest array or list, or 0 if none can be a column."""
    lengths = []
    is_series = False
    for _, value in _attributes(dataset, length=-1):
        array = array_of(value)
        if array is not None and array.ndim:
            lengths.append(len(array))
            is_series = array.ndim == 1
        elif type(value) in (list, tuple):
            lengths.append(len(value))
    # A lone vector is a series or a text, from which samples are cut.
    return 0 if is_series and len(lengths) == 1 else max(lengths, default=0)


def _attributes(dataset: Any, length: int) -> Iterator[tuple[str, Any]]:
    """Yield attributes, or the members of those that group a few. A list is its own attribute."""
    if type(dataset) in (list, tuple) or array_of(dataset) is not None:
        yield "", dataset
        return
    for name, value in attributes_of(dataset).items():
        if issubclass(type(value), UserDict):
            value = attributes_of(value).get("data")
        is_small = type(value) in (list, tuple, dict) and len(value) <= _MAX_GROUPED_COLUMNS
        if is_small and type(value) is not dict and len(value) != length:
            for position, member in enumerate(value):
                yield f"{name}[{position}]", member
        elif is_small and type(value) is dict and all(type(key) is str for key in value):
            for position, member in enumerate(value.values()):  # a key may be the user's data
                yield f"{name}[{HIDDEN_KEY}{position}]", member
        else:
            yield str(name), value


def _sort_in(data: StoredData, name: str, value: Any, length: int) -> None:
    """Add a value to the part of `data` where it belongs, if there is one."""
    array = array_of(value)
    if array is not None and array.ndim:
        if len(array) == length:
            data.columns[name] = array
        elif array.nbytes <= _MAX_BYTES_OF_OTHER_ARRAY:
            data.other_arrays[name] = array
        else:
            data.other_arrays[name] = array[: max(_MAX_BYTES_OF_OTHER_ARRAY // array[:1].nbytes, 1)]
    elif _is_other_column(value, length):
        data.columns[name] = value
    elif type(value) is str or (type(value) is int and value != length):
        data.settings.append(_plain_value(value))
    elif issubclass(type(value), os.PathLike) and class_info(type(value)).form is ValueForm.PLAIN:
        data.settings.append(class_info(type(value)).read(value))


def _is_other_column(value: Any, length: int) -> bool:
    if type(value) is np.ndarray:  # of strings or objects
        return value.ndim > 0 and len(value) == length
    if type(value) is dict:
        return type(next(iter(value), None)) is int
    return type(value) in (list, tuple) and len(value) == length


def entry_of(column: Any, index: int) -> Any:
    """Return what a column holds for a sample. A dict that serves as a cache may hold nothing."""
    return column.get(index) if type(column) is dict else column[index]


def array_of(value: Any) -> np.ndarray | None:
    """Return a view of a tensor or array of real numbers on the host, and otherwise None."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        array = np.asarray(value)
    elif kind in PLAIN_TYPES:
        with MetadataUnobserved():
            is_dense = value.layout is torch.strided and not value.is_quantized
            if not (value.is_cpu and is_dense and is_readable(value) and value.numel()):
                return None
            dtype = _numpy_dtype(value.dtype)
            if dtype.itemsize != value.itemsize:
                return None
            array = raw_view(value).view(dtype)
    else:
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return storage_dtype(dtype_name(dtype))


def leaves_of(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the arrays, lists of numbers and plain values in an entry of a column."""
    array = array_of(value)
    info = class_info(type(value))
    items: list[Any] = []
    if array is not None:
        yield array
    elif info.form is ValueForm.PLAIN:
        yield _plain_value(value)
    elif info.form is ValueForm.SEQUENCE:
        items = list(islice(info.read(value), _MAX_NUMBERS))
    elif info.form is ValueForm.DICT:
        items = list(islice(dict.values(value), _MAX_ITEMS))
    elif info.form in (ValueForm.OBJECT, ValueForm.USER_DICT):
        items = list(attributes_of(value).values())

    if items and _NUMBERS.issuperset(map(type, items)):
        yield items
    elif depth:
        for item in items[:_MAX_ITEMS]:
            yield from leaves_of(item, depth - 1)


def _plain_value(value: Any) -> Any:
    """Return a PLAIN value. Of a long text, take its length, its ends and some of the rest."""
    kind = type(value)
    if issubclass(kind, str) and str.__len__(value) > _MAX_TEXT_LENGTH:
        length = str.__len__(value)
        return str(length) + "".join(str.__getitem__(value, part) for part in _excerpts(length))
    if issubclass(kind, _BYTE_STRINGS):
        with memoryview(value) as view:
            if view.nbytes > _MAX_TEXT_LENGTH:
                size = b"%d" % view.nbytes
                if not view.c_contiguous:
                    return size
                with view.cast("B") as raw:
                    return size + b"".join(raw[part].tobytes() for part in _excerpts(len(raw)))
    return class_info(kind).read(value)


def _excerpts(length: int) -> list[slice]:
    size = _MAX_TEXT_LENGTH // 4
    return [slice(size), slice(size, -size, length // (2 * size)), slice(-size, None)]


def hash_of_leaves(leaves: list[Any], most: int) -> int:
    """Return a hash of what `leaves_of` gave, with at most `most` elements of each array."""
    hasher = blake2b(digest_size=8)
    for leaf in leaves:
        if type(leaf) is np.ndarray:
            hasher.update(marshal.dumps(leaf.shape, _MARSHAL_VERSION))
            hasher.update(leaf[thinning(leaf.shape, True, most)].tobytes())
        else:
            hasher.update(marshal.dumps(leaf, _MARSHAL_VERSION))
    return int.from_bytes(hasher.digest(), "little")


def element_count(leaves: list[Any]) -> int:
    """Return how many numbers there are in the arrays and lists that `leaves_of` gave."""
    count = 0
    for leaf in leaves:
        if type(leaf) is np.ndarray:
            count += leaf.size
        elif type(leaf) is list:
            count += len(leaf)
    return count
