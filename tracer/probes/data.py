"""Passes over a DataLoader, what its sampler promises, and batches as they leave it."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from ..format.vocabulary import Kind, Role, stream_of
from ..runtime.identity import IdentityMap
from ..runtime.marks import Pass
from ..runtime.patching import Observation, intercept, remember_origins
from ..runtime.pieces import tensors_in
from ..runtime.recorder import Recorder
from ..runtime.rng import look_at_generators
from ..runtime.spans import Span
from ..torch_private import (
    LOADER_ITERATOR,
    NEXT_INDEX,
    RESTART_PASS,
    is_sampler_length_explicit,
    own_fetcher,
)

_BATCHES_WITH_INDICES, _MOST_INDICES, _BATCHES_MEASURED = 32, 1024, 2
_SAMPLER_FACTS = ("seed", "epoch", "shuffle", "num_replicas", "rank", "drop_last", "replacement")


def install(recorder: Recorder) -> None:
    loaders = _Loaders(recorder)
    remember_origins(recorder, DataLoader, DistributedSampler)
    intercept(recorder, LOADER_ITERATOR, "__init__", loaders.start_pass)
    intercept(recorder, LOADER_ITERATOR, RESTART_PASS, loaders.restart_pass)
    intercept(recorder, LOADER_ITERATOR, NEXT_INDEX, loaders.next_index, settle=False)
    intercept(recorder, LOADER_ITERATOR, "__next__", loaders.next_batch)


@dataclass
class _Pass:
    loader: str
    marked: Pass | None = None
    batches: int = 0
    ordered: deque[Any] = field(default_factory=deque)  # indices that workers are fetching


class _Loaders:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._passes: IdentityMap[object, _Pass] = IdentityMap()
        self._datasets: IdentityMap[object, int] = IdentityMap()
        self._numbers = itertools.count(1)

    def start_pass(self, iterator: object, /, loader: DataLoader[Any]) -> Observation:
        recorder = self._recorder
        recorder.expect_training()
        label, sampler = recorder.labels.of(loader), _sampler_of(loader)
        details = {**_loader_facts(loader), **_sampler_facts(sampler)}
        held = (loader.generator, getattr(sampler, "__dict__", {}).get("generator"))
        generators = [each for each in held if isinstance(each, torch.Generator)]
        marked = recorder.marks.begin_pass(stream_of(details), generators, iterator, sampler)
        self._passes[iterator] = _Pass(label, marked)
        details["dataset_number"] = self._number_of(loader.dataset)
        origin = recorder.origins.get(sampler) or recorder.origins.get(loader)
        if origin and recorder.is_first_mention((Kind.SAMPLER, label)):
            recorder.remark(Kind.SAMPLER, label, {"class": details["sampler"]}, stack=origin)
        recorder.remark(Kind.LOADER_PASS, label, details)
        yield from ()

    def _number_of(self, dataset: object) -> int | None:
        """Tells two loaders of one dataset from loaders of two that are alike."""
        # A list cannot be referenced weakly, and a tensor that is cannot be swapped.
        if isinstance(dataset, torch.Tensor) or not hasattr(dataset, "__weakref__"):
            return None
        if self._datasets.get(dataset) is None:
            self._datasets[dataset] = next(self._numbers)
        return self._datasets.get(dataset)

    def restart_pass(
        self, iterator: object, /, loader: DataLoader[Any], first_iter: bool = False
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
        recorder.before_computing()
        with recorder.span(Kind.BATCH, current.loader) as span:
            recorder.add_samples(span.seq, Role.RNG_BEFORE, look_at_generators().samples)
            thread.in_loader = True  # transforms are modules too, and run for every sample
            try:
                is_early = current.batches < _BATCHES_MEASURED
                with _measuring(iterator, span) if is_early else contextlib.nullcontext():
                    batch = yield
            finally:
                thread.in_loader = was_in_loader
            span.read(Role.BATCH, tensors_in(batch))
            recorder.add_samples(span.seq, Role.RNG_AFTER, look_at_generators().samples)
            indices = current.ordered.popleft() if current.ordered else None
            if isinstance(indices, list):
                span.outcome["samples"] = len(indices)
                is_short = current.batches < _BATCHES_WITH_INDICES and len(indices) <= _MOST_INDICES
                if is_short and all(type(index) is int for index in indices):
                    span.outcome["indices"] = indices
            current.batches += 1


@contextlib.contextmanager
def _measuring(iterator: object, span: Span) -> Iterator[None]:
    """Count the samples' elements before they are collated, unless a worker does that."""
    if (fetcher := own_fetcher(iterator)) is None:
        yield
        return
    collate = fetcher.collate_fn

    def measured(samples: Any) -> Any:
        with contextlib.suppress(Exception):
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


def _sampler_of(loader: DataLoader[Any]) -> object:
    """Inside the batch samplers that torch and frameworks put around it."""
    sampler: object = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(4):
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler", sampler))
    return sampler


def _loader_facts(loader: DataLoader[Any]) -> dict[str, Any]:
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return {
        "dataset": type(loader.dataset).__name__,
        "length": _length(loader.dataset) if is_indexed else None,
        "batch_size": loader.batch_size,
        "workers": loader.num_workers,
        "collate": getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__),
    }


def _sampler_facts(sampler: object) -> dict[str, Any]:
    attributes = getattr(sampler, "__dict__", {})
    facts = {
        name: attributes[name]
        for name in _SAMPLER_FACTS
        if type(attributes.get(name)) in (int, bool)
    }
    if isinstance(sampler, RandomSampler):
        facts |= {"shuffle": True, "explicit_length": is_sampler_length_explicit(sampler)}
    # Only torch's own are asked, since counting may advance or exhaust another.
    is_torchs = type(sampler).__module__.startswith("torch.utils.data.")
    length = _length(sampler) if is_torchs else None
    return {"sampler": type(sampler).__name__, "sampler_length": length, **facts}


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
