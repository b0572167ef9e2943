"""Records a batch's samples as their dataset stores them, before any transform.

That identifies a sample under any augmentation, in any dataset object, and also if a worker
process loads it: the sampler's indices and the dataset are both in the main process.
"""

from typing import Any

import numpy as np

from ranktrace._tracer.format.event_details import SamplesDetails
from ranktrace._tracer.format.sample_statistics import LABEL_BITS
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples import readings, summaries
from ranktrace._tracer.runtime.samples.datasets import IndexedDataset, StoredSamples
from ranktrace._tracer.runtime.samples.stored_data import (
    StoredData,
    array_of,
    element_count,
    entry_of,
    hash_of_leaves,
    leaves_of,
    stored_data,
)
from ranktrace._tracer.runtime.tensors.named import NamedTensor

# An entry with fewer numbers is a label or an id, which means nothing outside its dataset.
_MIN_ELEMENTS_OF_DATA = 4
_HASHED_ELEMENTS = 256  # of each array in a list
_MAX_MEASURED_SAMPLES = 256
_MAX_BATCH_TENSORS = 16
_LABEL_MASK = np.uint64((1 << LABEL_BITS) - 1)


def record_stored_samples(
    recorder: Recorder,
    dataset: IndexedDataset,
    indices: list[int],
    most: int,
    batch: list[NamedTensor],
    *,
    is_measured: bool,
) -> None:
    """Add a `samples` event, with up to `most` samples, to the batch that was just loaded."""
    wanted = indices[:most]
    located = dataset.locate(wanted)
    if not located:
        return
    hashes = np.zeros(len(wanted), np.uint64)
    for samples in located:
        data = stored_data(samples.dataset, samples.length)
        columns, elements = _identifying_columns(data, samples.indices[0])
        if not columns:
            return
        parts = [_column_hashes(column, samples.indices) for column in columns]
        if elements < _MIN_ELEMENTS_OF_DATA:
            parts.append(np.full(len(samples.indices), _hash_of_context(data), np.uint64))
        hashes[samples.positions] = summaries.joint_hashes(parts)
    # Of several datasets in a chain, the last stands for all.
    measured = None
    if is_measured and elements >= _MIN_ELEMENTS_OF_DATA:
        measured = _numbers_in(columns[0], samples)

    labels = _labels_in(batch, len(indices))
    if labels:
        label_hashes = [_column_hashes(label, list(range(len(wanted)))) for label in labels]
        hashes = (hashes & ~_LABEL_MASK) | (summaries.joint_hashes(label_hashes) & _LABEL_MASK)
    details: SamplesDetails = {
        "count": len(indices),
        "shape": _shape_of(entry_of(columns[0], samples.indices[0])),
        "elements": elements,
        "has_text": any(_has_text(column[samples.indices[0]]) for column in columns),
        "indexed": any(np.array_equal(label, indices) for label in labels),
    }
    event = recorder.event(Kind.SAMPLES, details=details, stack=())
    recorder.add_fingerprints(event, Role.SAMPLE_HASH, [readings.rows_of_sample_hashes(hashes)])
    if measured is not None:
        statistics = readings.rows_of_arrays(summaries.statistics(measured))
        recorder.add_fingerprints(event, Role.SAMPLE_STATISTICS, [statistics])


def _identifying_columns(data: StoredData, index: int) -> tuple[list[Any], int]:
    """Return the columns with the largest entries and their size, or all if none holds data.

    Dicts are left out: they are caches, or tables with other keys than a sample's index.
    """
    sized = []
    for column in data.columns.values():
        if type(column) is not dict:
            leaves = list(leaves_of(column[index]))
            if leaves:
                sized.append((column, element_count(leaves)))
    largest = max((size for _, size in sized), default=0)
    if largest < _MIN_ELEMENTS_OF_DATA:
        return [column for column, _ in sized], largest
    return [column for column, size in sized if size == largest], largest


def _hash_of_context(data: StoredData) -> int:
    """Return a hash of what gives an id or a file name its meaning."""
    return hash_of_leaves([*data.settings, *data.other_arrays.values()], _HASHED_ELEMENTS)


def _column_hashes(column: Any, indices: list[int]) -> np.ndarray:
    if array_of(column) is not None:
        return summaries.sample_hashes(_rows_of(column, indices))
    hashes = [hash_of_leaves(list(leaves_of(column[each])), _HASHED_ELEMENTS) for each in indices]
    return np.array(hashes, np.uint64)


def _rows_of(array: np.ndarray, indices: list[int]) -> np.ndarray:
    """Return a few elements of some rows. The rest of a mapped file is not touched."""
    thinning = summaries.thinning(array.shape[1:], array.dtype.kind == "f")
    rows: np.ndarray = array[(slice(None), *thinning)][indices]
    return rows


def _numbers_in(column: Any, samples: StoredSamples) -> np.ndarray | None:
    """Return a column's entries as one array, or None if they are no arrays of one shape."""
    indices = samples.indices[:_MAX_MEASURED_SAMPLES]
    if array_of(column) is not None:
        return _rows_of(column, indices)
    entries = []
    for index in indices:
        array = _largest_array(column[index])
        if array is None:
            return None
        entries.append(array[summaries.thinning(array.shape, array.dtype.kind == "f")])
    if len({entry.shape for entry in entries}) > 1:
        return None
    return np.stack(entries)


def _largest_array(entry: Any) -> np.ndarray | None:
    arrays = [leaf for leaf in leaves_of(entry) if type(leaf) is np.ndarray]
    return max(arrays, key=np.size, default=None)


def _has_text(entry: Any) -> bool:
    return any(type(leaf) is str for leaf in leaves_of(entry))


def _shape_of(entry: Any) -> list[int]:
    array = _largest_array(entry)
    return [] if array is None else list(array.shape)


def _labels_in(batch: list[NamedTensor], count: int) -> list[np.ndarray]:
    """Return the batch's tensors that have a row for each sample, but for the largest of all."""
    arrays = []
    for named in batch[:_MAX_BATCH_TENSORS]:
        array = array_of(named.tensor)
        if array is not None and array.ndim:
            arrays.append(array)
    largest = max(arrays, key=np.size, default=None)
    return [array for array in arrays if array is not largest and len(array) == count]
