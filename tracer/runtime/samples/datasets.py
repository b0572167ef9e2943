"""Numbers the program's datasets, and follows indices through datasets that wrap others."""

import bisect
import itertools
import numbers
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ranktrace._tracer.format.event_details import DatasetDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.batches.class_info import attributes_of
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples.stored_data import array_of, longest_attribute
from ranktrace._tracer.runtime.snapshots.user_state import find_user_variables

_MAX_WRAPPERS = 6
# A search for the datasets that one wraps ends after this many references to them.
_MAX_PART_REFERENCES = 4096
# A search of the variables takes up to a tenth of a second.
_MAX_SEARCHES = 8
_MAX_INTRODUCED_PER_SEARCH = 32


class DatasetCatalog:
    """Gives each dataset a number, and introduces it in the trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers: IdentityMap[object, int] = IdentityMap()
        self._next_number = itertools.count(1)

    def number_of(self, dataset: object) -> int | None:
        """Return the number that tells two loaders of one dataset from loaders of similar ones."""
        if not can_be_tracked(dataset):
            return None
        if self._numbers.get(dataset) is None:
            self._numbers[dataset] = next(self._next_number)
        return self._numbers.get(dataset)

    def introduce_those_in_reach(self, loaded: object) -> None:
        """Introduce a new loader's dataset and those in variables, of which some may go unread."""
        recorder = self._recorder
        if recorder.is_muted or not can_be_tracked(loaded):
            return
        found = {id(loaded): loaded}
        for search in range(_MAX_SEARCHES):
            if recorder.is_first_time((Kind.DATASET, "search", search)):
                for variable in find_user_variables([]):
                    if issubclass(type(variable.value), (Dataset, type(loaded))):
                        found[id(variable.value)] = variable.value
                break
        for dataset in itertools.islice(found.values(), _MAX_INTRODUCED_PER_SEARCH):
            self._introduce(dataset)

    def _introduce(self, dataset: object) -> None:
        number = self.number_of(dataset)
        if number is None or not self._recorder.is_first_time((Kind.DATASET, number)):
            return
        parts = map(self.number_of, _all_parts(dataset))
        details: DatasetDetails = {
            "class": type(dataset).__name__,
            "number": number,
            "length": _apparent_length(dataset, _MAX_WRAPPERS) or None,
            "parts": [part for part in parts if part],
        }
        origin = self._recorder.origins.get(dataset) or ()
        self._recorder.event_when_open(Kind.DATASET, "", details, stack=origin)


class StoredSamples(NamedTuple):
    """Some samples of a batch, in the dataset that stores them."""

    dataset: object
    length: int
    indices: list[int]  # in that dataset
    positions: list[int]  # in the batch


def can_be_tracked(dataset: object) -> bool:
    """A list cannot be referenced weakly, and a tensor that is cannot be swapped."""
    return not isinstance(dataset, torch.Tensor) and bool(type(dataset).__weakrefoffset__)


class IndexedDataset(NamedTuple):
    """A loader's dataset, with the length that it had when the pass began."""

    dataset: object
    length: int

    def locate(self, indices: list[int]) -> list[StoredSamples]:
        """Return where the samples with these indices are stored, or nothing if that is unknown."""
        positions = list(range(len(indices)))
        return _locate(StoredSamples(self.dataset, self.length, indices, positions), _MAX_WRAPPERS)


def _locate(samples: StoredSamples, depth: int) -> list[StoredSamples]:
    dataset, length, indices, positions = samples
    if not depth or min(indices) < 0 or max(indices) >= length:
        return []
    attributes = attributes_of(dataset)
    parts = _parts(dataset)
    if not parts:
        return [samples]

    if isinstance(dataset, ConcatDataset):
        ends = attributes.get("cumulative_sizes", [])
        return _locate_in_chain(parts, ends, dict(zip(positions, indices, strict=True)), depth)
    if len(parts) > 1:
        return []
    if isinstance(dataset, Subset):
        inner = _looked_up(attributes.get("indices"), length, indices)
    elif _apparent_length(parts[0], depth) == length:  # it adds a transform
        inner = indices
    else:  # the program's own kind of subset, if it has one list of numbers
        tables = [_looked_up(value, length, indices) for value in attributes.values()]
        tables = [table for table in tables if table]
        inner = tables[0] if len(tables) == 1 else []
    return _locate_in_part(parts[0], inner, positions, depth) if inner else []


def _locate_in_part(
    part: object, indices: list[int], positions: list[int], depth: int
) -> list[StoredSamples]:
    length = _apparent_length(part, depth) or max(indices) + 1
    return _locate(StoredSamples(part, length, indices, positions), depth - 1)


def _apparent_length(dataset: object, depth: int) -> int:
    """Return a dataset's length as its attributes suggest it, or 0. `len` would run its code."""
    attributes = attributes_of(dataset)
    if isinstance(dataset, ConcatDataset):
        return int(max(attributes.get("cumulative_sizes", []), default=0))
    if isinstance(dataset, Subset):
        indices = attributes.get("indices", ())
        is_plain = type(indices) in (list, tuple, range) or array_of(indices) is not None
        return len(indices) if is_plain else 0
    length = longest_attribute(dataset)
    parts = _parts(dataset)
    if len(parts) == 1 and depth and not length:
        return _apparent_length(parts[0], depth - 1)
    return length


def _locate_in_chain(
    parts: list[object], ends: Sequence[int], index_at: dict[int, int], depth: int
) -> list[StoredSamples]:
    if len(ends) != len(parts) or max(index_at.values()) >= ends[-1]:
        return []
    positions_by_part: dict[int, list[int]] = {}
    for position, index in index_at.items():
        positions_by_part.setdefault(bisect.bisect_right(ends, index), []).append(position)
    located = []
    for part, positions in positions_by_part.items():
        start = ends[part - 1] if part else 0
        inner = [index_at[position] - start for position in positions]
        found = _locate_in_part(parts[part], inner, positions, depth)
        if not found:
            return []
        located += found
    return located


def _looked_up(table: Any, length: int, indices: list[int]) -> list[int]:
    """Return some entries of a sequence of `length` whole numbers, and nothing for other values."""
    array = array_of(table)
    if array is not None:
        is_table = array.shape == (length,) and np.issubdtype(array.dtype, np.integer)
        return array[indices].tolist() if is_table else []
    if type(table) not in (list, tuple, range) or len(table) != length:
        return []
    entries = [table[index] for index in indices]
    if all(isinstance(entry, numbers.Integral) for entry in entries):
        return [int(entry) for entry in entries]
    return []


def _parts(dataset: object) -> list[object]:
    """Return the datasets that one wraps directly."""
    attributes = attributes_of(dataset)
    if isinstance(dataset, Subset):  # it also takes a list, or any other object with an index
        return [attributes.get("dataset")]
    if isinstance(dataset, ConcatDataset):
        return list(attributes.get("datasets", []))
    parts: list[object] = []
    for value in attributes.values():
        if issubclass(type(value), Dataset):
            parts.append(value)
        elif type(value) in (list, tuple) and value and issubclass(type(value[0]), Dataset):
            parts += value
    return parts


def _all_parts(dataset: object) -> list[object]:
    """Return each dataset once, nearest first. A shard may refer to its parent and its siblings."""
    found = {id(dataset): dataset}
    pending = deque([(dataset, _MAX_WRAPPERS)])
    references_left = _MAX_PART_REFERENCES
    while pending and references_left:
        wrapper, depth = pending.popleft()
        for part in _parts(wrapper)[:references_left]:
            references_left -= 1
            if id(part) not in found:
                found[id(part)] = part
                if depth > 1:
                    pending.append((part, depth - 1))
    return list(found.values())[1:]
