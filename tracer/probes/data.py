"""Records passes over a DataLoader, the settings of its sampler, and each batch as it leaves."""

import contextlib
import math
import numbers
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    TensorDataset,
)

from ranktrace._tracer.format.event_details import BatchOutcome, SamplerDetails
from ranktrace._tracer.format.vocabulary import Kind, Role, loader_key
from ranktrace._tracer.runtime.batches.class_info import attributes_of
from ranktrace._tracer.runtime.batches.contents import read_contents
from ranktrace._tracer.runtime.batches.loader_settings import (
    attribute_or_none,
    loader_facts,
    sampler_of,
)
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept, remember_origins
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples.budget import SampleBudget
from ranktrace._tracer.runtime.samples.dataset_writes import (
    DatasetHistory,
    DatasetWrites,
    WatchedBatch,
)
from ranktrace._tracer.runtime.samples.datasets import (
    DatasetCatalog,
    IndexedDataset,
    can_be_tracked,
)
from ranktrace._tracer.runtime.samples.loaded_samples import record_stored_samples
from ranktrace._tracer.runtime.snapshots.rng_marks import MarkedPass
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.tensors import operators_unobserved
from ranktrace._tracer.torch_private.training import (
    LOADER_ITERATOR,
    NEXT_INDEX,
    RESTART_PASS,
    dataset_of,
    own_fetcher,
)

# Only the first batches of each pass get these details, which would make every event large.
_BATCHES_WITH_INDICES = 32
_MAX_INDICES = 1024
_BATCHES_MEASURED = 2
_MAX_SAMPLE_DEPTH = 4


def install(recorder: Recorder) -> None:
    """Observe the iterator that every DataLoader uses, with or without workers."""
    probe = _LoaderProbe(recorder)
    remember_origins(recorder, DataLoader, DistributedSampler, Subset, TensorDataset)
    intercept(recorder, DataLoader, "__init__", probe.construct)
    intercept(recorder, LOADER_ITERATOR, "__init__", probe.start_pass)
    intercept(recorder, LOADER_ITERATOR, RESTART_PASS, probe.restart_pass)
    intercept(recorder, LOADER_ITERATOR, NEXT_INDEX, probe.next_index, commit=False)
    intercept(recorder, LOADER_ITERATOR, "__next__", probe.next_batch)


@dataclass
class _OpenPass:
    """It must not refer to the dataset, which may hold the iterator and would never be freed."""

    loader: str  # its label
    has_sampler: bool = False
    marked: MarkedPass | None = None
    batches: int = 0  # so far
    pending_indices: deque[Any] = field(default_factory=deque)  # of the batches being fetched
    key: str = ""  # see `loader_key`
    length: int | None = None  # of the dataset, if that is read by index
    history: DatasetHistory | None = None  # None with workers, which change only their own copies
    loading: WatchedBatch | None = None  # the batch that is being loaded in this process
    in_use: WatchedBatch | None = None  # the last batch, if it holds views of the dataset

    def dataset(self, iterator: object) -> IndexedDataset | None:
        return IndexedDataset(dataset_of(iterator), self.length) if self.length else None


class _LoaderProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._passes: IdentityMap[object, _OpenPass] = IdentityMap()  # by iterator
        self._datasets = DatasetCatalog(recorder)
        self._budget = SampleBudget(recorder)
        self._writes = DatasetWrites(recorder)

    def construct(self, loader: object, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        self._datasets.introduce_those_in_reach(attribute_or_none(loader, "dataset"))

    def start_pass(self, iterator: object, /, loader: object) -> Observation:
        """`loader` need not be a DataLoader: torch's iterator also takes others, like fastai's."""
        recorder = self._recorder
        recorder.expect_training()
        label = recorder.labels.of(loader)
        sampler = sampler_of(loader)
        details = loader_facts(loader, sampler)
        candidates = (
            attribute_or_none(loader, "generator"),
            attributes_of(sampler).get("generator"),
        )
        generators = [each for each in candidates if isinstance(each, torch.Generator)]
        marked = recorder.marks.begin_pass(loader_key(details), generators, iterator, sampler)
        current = _OpenPass(label, sampler is not None, marked, key=loader_key(details))
        self._passes[iterator] = current
        dataset = attribute_or_none(loader, "dataset")
        details["dataset_number"] = self._datasets.number_of(dataset)
        current.length = details["length"]
        if details["length"] and not details["workers"]:
            # A list or a tensor is known from pass to pass by its loader.
            current.history = self._writes.history_of(
                dataset if can_be_tracked(dataset) else loader
            )
        origin = recorder.origins.get(sampler) or recorder.origins.get(loader)
        if origin and recorder.is_first_time((Kind.SAMPLER, label)):
            sampler_details: SamplerDetails = {"class": details["sampler"]}
            recorder.event_when_open(Kind.SAMPLER, label, sampler_details, stack=origin)
        recorder.event_when_open(Kind.LOADER_PASS, label, details)
        yield from ()

    def restart_pass(
        self, iterator: object, /, loader: object, first_iter: bool = False
    ) -> Observation:
        """A loader with persistent workers resets its iterator instead of making a new one."""
        if not first_iter:
            yield from self.start_pass(iterator, loader)

    def next_index(self, iterator: object, /) -> Observation:
        indices = yield
        current = self._passes.get(iterator)
        if current is None:
            return
        current.pending_indices.append(indices)
        if current.history and self._writes.is_watching(current.history):
            dataset, listed = current.dataset(iterator), _as_numbers(indices)
            if dataset and listed:
                current.loading = self._writes.before_loading(current.history, dataset, listed)

    def next_batch(self, iterator: object, /) -> Observation:
        recorder, thread = self._recorder, self._recorder.thread
        current = self._passes.get(iterator) or _OpenPass("")
        if current.marked and not current.batches:
            recorder.marks.visit(current.marked, "first")
        recorder.expect_batch_or_forward()
        dataset = current.dataset(iterator)
        if dataset and current.in_use:
            self._writes.after_use(current.loader, dataset, current.in_use)
        current.in_use = None
        with recorder.span(Kind.BATCH, current.loader) as span:
            recorder.add_fingerprints(span.seq, Role.RNG_BEFORE, read_generators().fingerprints)
            was_in_loader = thread.in_loader
            thread.in_loader = True  # transforms are modules too, and run for every sample
            try:
                is_measured = current.batches < _BATCHES_MEASURED
                with _measuring_samples(iterator, span) if is_measured else nullcontext():
                    batch = yield
            finally:
                thread.in_loader = was_in_loader
                loaded, current.loading = current.loading, None
                if loaded:
                    loaded.end_search()
            tensors = read_contents(recorder, span, Role.BATCH, batch)
            recorder.add_fingerprints(span.seq, Role.RNG_AFTER, read_generators().fingerprints)
            if current.pending_indices:
                indices = current.pending_indices.popleft()
                if current.has_sampler:
                    with_indices = current.batches < _BATCHES_WITH_INDICES
                    span.outcome |= _index_facts(indices, with_indices)
                if dataset:
                    self._read_dataset(current, dataset, span, indices, tensors)
            if dataset and loaded:
                has_views = self._writes.after_loading(current.loader, dataset, loaded, tensors)
                current.in_use = loaded if has_views else None
            current.batches += 1

    def _read_dataset(
        self,
        current: _OpenPass,
        dataset: IndexedDataset,
        span: Span[BatchOutcome],
        indices: Any,
        batch: list[NamedTensor],
    ) -> None:
        """Record what the dataset stores for a batch."""
        place = (span.stack, current.key)
        allowance = self._budget.allowance(place)
        if allowance:
            listed = _as_numbers(indices)
            self._budget.spend(place, min(len(listed), allowance))
            if listed:
                is_measured = self._budget.wants_statistics(place)
                record_stored_samples(
                    self._recorder, dataset, listed, allowance, batch, is_measured=is_measured
                )


def _index_facts(indices: Any, with_indices: bool) -> BatchOutcome:
    """Describe what a sampler gave: a list, tuple, array or tensor of indices, or just one."""
    facts: BatchOutcome = {}
    listed = _as_list(indices)
    if listed is None:
        return facts
    if not isinstance(indices, numbers.Integral):
        facts["samples"] = len(listed)
    if with_indices and len(listed) <= _MAX_INDICES and _are_whole_numbers(listed):
        facts["indices"] = [int(index) for index in listed]
    return facts


def _as_list(indices: Any) -> Sequence[Any] | None:
    if isinstance(indices, numbers.Integral):
        return [indices]
    if type(indices) is np.ndarray or (type(indices) is torch.Tensor and indices.is_cpu):
        with operators_unobserved():
            indices = indices.tolist()
    return indices if isinstance(indices, list | tuple) else None


def _as_numbers(indices: Any) -> list[int]:
    """Return what a sampler gave, or nothing if its keys are not whole numbers."""
    listed = _as_list(indices) or []
    return [int(index) for index in listed] if _are_whole_numbers(listed) else []


def _are_whole_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)


@contextlib.contextmanager
def _measuring_samples(iterator: object, span: Span[BatchOutcome]) -> Iterator[None]:
    """Count the samples' elements before they are collated, unless a worker collates them."""
    fetcher = own_fetcher(iterator)
    collate = attributes_of(fetcher).get("collate_fn")
    if collate is None:
        yield
        return

    def measure_and_collate(samples: Any) -> Any:
        with handlers_deferred(), contextlib.suppress(Exception):
            sizes = list(_sizes(samples, _MAX_SAMPLE_DEPTH))
            span.outcome |= {"elements": sum(sizes), "largest": max(sizes, default=0)}
        return collate(samples)

    fetcher.collate_fn = measure_and_collate
    try:
        yield
    finally:
        fetcher.collate_fn = collate


def _sizes(value: Any, depth: int) -> Iterator[int]:
    """Yield the number of elements of each tensor, array or list of numbers in a nested value."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield math.prod(value.shape)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        yield len(value)
    elif isinstance(value, dict | list | tuple) and depth > 0:
        items = dict.values(value) if isinstance(value, dict) else value
        for item in items:
            yield from _sizes(item, depth - 1)
