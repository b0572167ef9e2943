"""Batches as they leave a DataLoader."""

import functools
from typing import Any

from torch.utils.data import DataLoader

from ..format.vocabulary import Kind, Role
from ..runtime.identity import IdentityMap
from ..runtime.patching import Observation, intercept
from ..runtime.recorder import Recorder
from ..runtime.samples import tensors_in
from ..torch_private import data_loader_iterator_class

_loaders: IdentityMap[object, str] = IdentityMap()  # an iterator's loader, by label


def install(recorder: Recorder) -> None:
    iterator = data_loader_iterator_class()
    intercept(recorder, iterator, "__init__", functools.partial(_start_pass, recorder))
    intercept(recorder, iterator, "__next__", functools.partial(_next_batch, recorder))


def _start_pass(recorder: Recorder, iterator: object, /, loader: DataLoader[Any]) -> Observation:
    _loaders[iterator] = recorder.labels.of(loader)
    yield from ()


def _next_batch(recorder: Recorder, iterator: object, /) -> Observation:
    thread = recorder.thread
    hidden = thread.modules_hidden
    with recorder.span(Kind.BATCH, _loaders.get(iterator) or "") as span:
        thread.modules_hidden = True  # transforms are modules too, and run for every sample
        try:
            batch = yield
        finally:
            thread.modules_hidden = hidden
        span.read(Role.BATCH, tensors_in(batch))
