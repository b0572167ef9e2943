"""Passes over a DataLoader, what its sampler promises, and batches as they leave it."""

import contextlib
import itertools
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from ranktrace._tracer.format.vocabulary import Kind, Role, loader_key
from ranktrace._tracer.runtime.batches.class_info import attributes_of
from ranktrace._tracer.runtime.batches.contents import read_contents
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept, remember_origins
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.rng_marks import MarkedPass
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.torch_private.tensors import (
    LOADER_ITERATOR,
    NEXT_INDEX,
    RESTART_PASS,
    is_sampler_length_explicit,
    operators_unobserved,
    own_fetcher,
)

_BATCHES_WITH_INDICES, _MOST_INDICES, _BATCHES_MEASURED = 32, 1024, 2
_SAMPLER_FACTS = ("seed", "epoch", "shuffle", "num_replicas", "rank", "drop_last", "replacement")


def install(recorder: Recorder) -> None:
    loaders = _Loaders(recorder)
    remember_origins(recorder, DataLoader, DistributedSampler)
    intercept(recorder, LOADER_ITERATOR, "__init__", loaders.start_pass)
    intercept(recorder, LOADER_ITERATOR, RESTART_PASS, loaders.restart_pass)
    intercept(recorder, LOADER_ITERATOR, NEXT_INDEX, loaders.next_index, commit=False)
    intercept(recorder, LOADER_ITERATOR, "__next__", loaders.next_batch)


@dataclass
class _Pass:
    loader: str
    has_sampler: bool = False
    marked: MarkedPass | None = None
    batches: int = 0
    ordered: deque[Any] = field(default_factory=deque)  # indices that workers are fetching


class _Loaders:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._passes: IdentityMap[object, _Pass] = IdentityMap()
        self._datasets: IdentityMap[object, int] = IdentityMap()
        self._numbers = itertools.count(1)

    def start_pass(self, iterator: object, /, loader: object) -> Observation:
        """Torch's iterator also takes loaders that are no DataLoader, such as fastai's."""
        recorder = self._recorder
        recorder.expect_training()
        label, sampler = recorder.labels.of(loader), _sampler_of(loader)
        details = {**_loader_facts(loader), **_sampler_facts(sampler)}
        held = (_attribute(loader, "generator"), attributes_of(sampler).get("generator"))
        generators = [each for each in held if isinstance(each, torch.Generator)]
        marked = recorder.marks.begin_pass(loader_key(details), generators, iterator, sampler)
        self._passes[iterator] = _Pass(label, sampler is not None, marked)
        details["dataset_number"] = self._number_of(_attribute(loader, "dataset"))
        origin = recorder.origins.get(sampler) or recorder.origins.get(loader)
        if origin and recorder.is_first_time((Kind.SAMPLER, label)):
            recorder.event_when_open(
                Kind.SAMPLER, label, {"class": details["sampler"]}, stack=origin
            )
        recorder.event_when_open(Kind.LOADER_PASS, label, details)
        yield from ()

    def _number_of(self, dataset: object) -> int | None:
        """Tells two loaders of one dataset from loaders of two that are alike."""
        # A list cannot be referenced weakly, and a tensor that is cannot be swapped.
        if isinstance(dataset, torch.Tensor) or not type(dataset).__weakrefoffset__:
            return None
        if self._datasets.get(dataset) is None:
            self._datasets[dataset] = next(self._numbers)
        return self._datasets.get(dataset)

    def restart_pass(
        self, iterator: object, /, loader: object, first_iter: bool = False
    ) -> Observation:
        """Persistent workers keep their iterator."""
        yield from () if first_iter else self.start_pass(iterator, loader)

    def next_index(self, iterator: object, /) -> Observation:
        indices = yield
        if current := self._passes.get(iterator):
            current.ordered.append(indices)

    def next_batch(self, iterator: object, /) -> Observation:
        recorder, thread = self._recorder, self._recorder.thread
        current, was_in_loader = self._passes.get(iterator) or _Pass(""), thread.in_loader
        if current.marked and not current.batches:
            recorder.marks.visit(current.marked, "first")
        recorder.expect_batch_or_forward()
        with recorder.span(Kind.BATCH, current.loader) as span:
            recorder.add_fingerprints(span.seq, Role.RNG_BEFORE, read_generators().samples)
            thread.in_loader = True  # transforms are modules too, and run for every sample
            try:
                is_early = current.batches < _BATCHES_MEASURED
                with _measuring(iterator, span) if is_early else contextlib.nullcontext():
                    batch = yield
            finally:
                thread.in_loader = was_in_loader
            read_contents(recorder, span, Role.BATCH, batch)
            recorder.add_fingerprints(span.seq, Role.RNG_AFTER, read_generators().samples)
            if current.ordered and current.has_sampler:
                with_indices = current.batches < _BATCHES_WITH_INDICES
                span.outcome |= _index_facts(current.ordered[0], with_indices)
            if current.ordered:
                current.ordered.popleft()
            current.batches += 1


def _index_facts(indices: Any, with_indices: bool) -> dict[str, Any]:
    """Samplers give lists, tuples, arrays or tensors, and a single index if nothing batches."""
    if isinstance(indices, numbers.Integral):
        return {"indices": [int(indices)]} if with_indices else {}
    if type(indices) is np.ndarray or (type(indices) is torch.Tensor and indices.is_cpu):
        with operators_unobserved():
            indices = indices.tolist()
    if not isinstance(indices, list | tuple):
        return {}
    facts: dict[str, Any] = {"samples": len(indices)}
    is_kept = with_indices and len(indices) <= _MOST_INDICES
    if is_kept and all(isinstance(index, numbers.Integral) for index in indices):
        facts["indices"] = [int(index) for index in indices]
    return facts


@contextlib.contextmanager
def _measuring(iterator: object, span: Span) -> Iterator[None]:
    """Count the samples' elements before they are collated, unless a worker does that."""
    fetcher = own_fetcher(iterator)
    collate = attributes_of(fetcher).get("collate_fn")
    if collate is None:
        yield
        return

    def measured(samples: Any) -> Any:
        with handlers_deferred(), contextlib.suppress(Exception):
            sizes = list(_sizes(samples, 4))
            span.outcome |= {"elements": sum(sizes), "largest": max(sizes, default=0)}
        return collate(samples)

    fetcher.collate_fn = measured
    try:
        yield
    finally:
        fetcher.collate_fn = collate


def _sizes(value: Any, depth: int) -> Iterator[int]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield math.prod(value.shape)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        yield len(value)
    elif isinstance(value, dict | list | tuple) and depth > 0:
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _sizes(item, depth - 1)


def _sampler_of(loader: object) -> object:
    """Inside the batch samplers that torch and frameworks put around it. None if it has none."""
    sampler = _attribute(loader, "batch_sampler")
    if sampler is None:
        sampler = _attribute(loader, "sampler")
    for _ in range(4):
        attributes = attributes_of(sampler)
        for name in ("batch_sampler", "sampler"):
            if attributes.get(name) is not None:
                sampler = attributes[name]
                break
    return sampler


def _loader_facts(loader: object) -> dict[str, Any]:
    dataset, collate = _attribute(loader, "dataset"), _attribute(loader, "collate_fn")
    collate_name = _attribute(collate, "__name__")
    return {
        "dataset": type(dataset).__name__,
        "length": None if isinstance(dataset, IterableDataset) else _unless_it_fails(len, dataset),
        "batch_size": _whole_number(_attribute(loader, "batch_size")),
        "workers": _whole_number(_attribute(loader, "num_workers")) or 0,
        "collate": collate_name if isinstance(collate_name, str) else type(collate).__name__,
    }


def _sampler_facts(sampler: object) -> dict[str, Any]:
    attributes = attributes_of(sampler)
    facts = {
        name: attributes[name]
        for name in _SAMPLER_FACTS
        if type(attributes.get(name)) in (int, bool)
    }
    if isinstance(sampler, RandomSampler):
        is_explicit = _unless_it_fails(is_sampler_length_explicit, sampler)
        facts |= {"shuffle": True, "explicit_length": bool(is_explicit)}
    # Only torch's own are asked, since counting may advance or exhaust another.
    is_torchs = type(sampler).__module__.startswith("torch.utils.data.")
    length = _unless_it_fails(len, sampler) if is_torchs else None
    return {"sampler": type(sampler).__name__, "sampler_length": length, **facts}


def _whole_number(value: object) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) else None


def _attribute(owner: object, name: str) -> Any:
    return _unless_it_fails(getattr, owner, name)


def _unless_it_fails(function: Callable[..., Any], *arguments: object) -> Any:
    """None for a fact that a loader, dataset or sampler lacks, however it says so."""
    try:
        return function(*arguments)
    except Exception:
        return None
