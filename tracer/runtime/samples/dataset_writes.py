"""Notices that loading or using a batch changes what its dataset stores.

The stored samples are hashed before and after each of a dataset's first batches is loaded. One
change proves nothing, since a cache is filled at the first read. So a dataset that has changed is
looked at again when the same samples are read for the second time.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ranktrace._tracer.format.event_details import DatasetWriteDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples.datasets import IndexedDataset
from ranktrace._tracer.runtime.samples.stored_data import (
    array_of,
    element_count,
    entry_of,
    hash_of_leaves,
    leaves_of,
    stored_data,
)
from ranktrace._tracer.runtime.samples.write_finder import WriteFinder
from ranktrace._tracer.runtime.tensors.named import NamedTensor

_FIRST_BATCHES = 3
_SECOND_LOOKS = 16  # an augmentation may leave a sample alone by chance
_WATCHED_PER_BATCH = 16
_SEARCHES = 4
_SEARCHED_PER_BATCH = 2
_MAX_REMEMBERED_INDICES = 1 << 16
_HASHED_ELEMENTS_OF_ENTRY = 1 << 14
_HASHED_ELEMENTS_OF_ARRAY = 1 << 18
_NO_INDEX = -1  # stands for an array that is no column, of which each sample may read any part

# The sample's index, the class of the dataset that stores it, and the attribute.
_Place = tuple[int, type, str]


@dataclass
class DatasetHistory:
    """What is known about one dataset."""

    batches: int = 0
    second_looks: int = 0
    has_changed: bool = False
    changed_samples: set[int] = field(default_factory=set)
    read_samples: set[int] = field(default_factory=set)
    leaf_counts: dict[_Place, int] = field(default_factory=dict)  # when each was first seen
    changed_again: DatasetWriteDetails | None = None
    searches_left: int = 0  # for the line that writes

    @property
    def is_settled(self) -> bool:
        if self.changed_again:
            return not self.searches_left
        if self.batches < _FIRST_BATCHES:
            return False
        return not self.has_changed or self.second_looks >= _SECOND_LOOKS

    def hashes(self, stored: dict[_Place, list[Any]]) -> dict[_Place, int]:
        """Hash stored data, without the fields that reading has added to a record."""
        hashes = {}
        for place, leaves in stored.items():
            original = leaves[: self.leaf_counts.setdefault(place, len(leaves))]
            is_entry = place[0] != _NO_INDEX
            most = _HASHED_ELEMENTS_OF_ENTRY if is_entry else _HASHED_ELEMENTS_OF_ARRAY
            hashes[place] = hash_of_leaves(original, most)
        return hashes


@dataclass
class WatchedBatch:
    """The hashes of what a dataset stores for some samples of one batch."""

    history: DatasetHistory
    indices: list[int]
    repeated: set[int]  # those that an earlier read changed, and `_NO_INDEX` if none is new
    first_reads: set[int] = field(default_factory=set)
    hashes: dict[_Place, int] = field(default_factory=dict)
    finder: WriteFinder | None = None

    def end_search(self) -> None:
        """Stop looking for the line that writes. This must be called even if loading fails."""
        if self.finder:
            self.finder.stop()


class DatasetWrites:
    """Compares what datasets store before and after a batch is loaded, and after it is used."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._histories: IdentityMap[object, DatasetHistory] = IdentityMap()

    def history_of(self, owner: object) -> DatasetHistory:
        """Return what is known about the dataset that `owner` stands for. It refers to neither."""
        history = self._histories.get(owner)
        if history is None:
            history = self._histories[owner] = DatasetHistory()
        return history

    def is_watching(self, history: DatasetHistory) -> bool:
        """Return whether more can be learned about a dataset."""
        return not (self._recorder.pauses or self._recorder.is_muted or history.is_settled)

    def before_loading(
        self, history: DatasetHistory, dataset: IndexedDataset, indices: list[int]
    ) -> WatchedBatch | None:
        """Begin to watch a batch, if it is among the first or repeats samples that changed."""
        if history.changed_again:
            history.searches_left -= 1
            searched = indices[:_SEARCHED_PER_BATCH]
            finder = WriteFinder(lambda: history.hashes(_stored_leaves(dataset, searched)))
            finder.start()
            return WatchedBatch(history, searched, set(), finder=finder)

        history.batches += 1
        repeated = history.changed_samples.intersection(indices)
        unread = [index for index in indices if index not in history.read_samples]
        if len(history.read_samples) < _MAX_REMEMBERED_INDICES:
            history.read_samples.update(unread)
        watched = [*sorted(repeated), *unread][:_WATCHED_PER_BATCH]
        if history.has_changed and not unread:
            repeated.add(_NO_INDEX)
        if repeated:
            history.second_looks += 1
        elif history.batches > _FIRST_BATCHES:
            return None
        batch = WatchedBatch(history, watched or indices[:1], repeated, {*unread, _NO_INDEX})
        batch.hashes = history.hashes(_stored_leaves(dataset, batch.indices))
        return batch

    def after_loading(
        self, loader: str, dataset: IndexedDataset, watched: WatchedBatch, batch: list[NamedTensor]
    ) -> bool:
        """Record a change, and return whether the loop can make one through views in the batch."""
        if watched.finder:
            self._record_line(loader, watched.history, watched.finder.found)
            return False
        leaves = _stored_leaves(dataset, watched.indices)
        self._compare(loader, watched, watched.history.hashes(leaves), by_loop=False)
        return not watched.history.changed_again and _shares_memory(batch, leaves)

    def after_use(self, loader: str, dataset: IndexedDataset, watched: WatchedBatch) -> None:
        """Record a change that the loop has made since it got the batch."""
        hashes = watched.history.hashes(_stored_leaves(dataset, watched.indices))
        self._compare(loader, watched, hashes, by_loop=True)

    def _compare(
        self, loader: str, watched: WatchedBatch, hashes: dict[_Place, int], *, by_loop: bool
    ) -> None:
        history = watched.history
        before = watched.hashes
        watched.hashes = hashes
        for place, value in hashes.items():
            if value == before.get(place):
                continue
            index, kind, attribute = place
            # A cache that drops entries is filled again.
            again = index in watched.repeated and place in before
            details: DatasetWriteDetails = {
                "class": kind.__name__,
                "attribute": attribute,
                "by_loop": by_loop,
                "again": again,
                "line_found": False,
            }
            if again or not history.has_changed:
                self._recorder.event(Kind.DATASET_WRITE, loader, details)
            history.has_changed = True
            if index in watched.first_reads:
                history.changed_samples.add(index)
            if again:
                history.changed_again = details
                history.searches_left = 0 if by_loop else _SEARCHES
                return

    def _record_line(self, loader: str, history: DatasetHistory, stack: Stack) -> None:
        if stack and history.changed_again:
            details: DatasetWriteDetails = {**history.changed_again, "line_found": True}
            self._recorder.event(Kind.DATASET_WRITE, loader, details, stack=stack)
            history.searches_left = 0


def _stored_leaves(dataset: IndexedDataset, indices: list[int]) -> dict[_Place, list[Any]]:
    """Return the data that is stored for some samples. Single numbers may be counters of reads."""
    found: dict[_Place, list[Any]] = {}
    for samples in dataset.locate(indices):
        kind = type(samples.dataset)
        data = stored_data(samples.dataset, samples.length)
        for name, column in data.columns.items():
            for index, position in zip(samples.indices, samples.positions, strict=True):
                leaves = list(leaves_of(entry_of(column, index)))
                if element_count(leaves) > 1:
                    found[indices[position], kind, name] = leaves
        for name, array in data.other_arrays.items():
            if max(array.shape) > samples.length:  # a smaller one is a buffer or a statistic
                found[_NO_INDEX, kind, name] = [array]
    return found


def _shares_memory(batch: list[NamedTensor], stored: dict[_Place, list[Any]]) -> bool:
    arrays = []
    for leaves in stored.values():
        arrays += [leaf for leaf in leaves if type(leaf) is np.ndarray]
    for named in batch[:_WATCHED_PER_BATCH]:
        given = array_of(named.tensor)
        if given is not None and any(np.may_share_memory(given, array) for array in arrays):
            return True
    return False
