"""Records where a model's input comes from, in the first steps of a loop that has no DataLoader.

An input that never changes may be the whole dataset, or one batch that is overfitted on purpose.
The program's variables tell a stale batch from those: another of them gets new batches, or the
input is taken anew from a much larger tensor in every step.
"""

from collections import Counter

import torch

from ranktrace._tracer.fingerprint.readable import is_readable, memory_of
from ranktrace._tracer.format.event_details import InputSourceDetails
from ranktrace._tracer.format.vocabulary import HIDDEN_KEY, Kind, Phase, Role
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.user_state import find_user_variables
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import operators_unobserved, pin_storage_key, view_base

# Searching the variables takes milliseconds. Step 0 only shows which of them exist already.
_SEARCHED_STEPS = 4
# The nearest variables come first, and a list of prepared batches only after them.
_MAX_OTHER_BATCHES = 4
# Limits on the tensors in which a sample is looked for.
_MAX_DATASETS = 2
_MAX_DATASET_ELEMENTS = 1 << 24
# A smaller sample may be a point of a grid, which a finer grid has too.
_MIN_SAMPLE_ELEMENTS = 3


def install(recorder: Recorder) -> None:
    """Look at the inputs that the probe `modules` reads."""
    probe = _InputSourceProbe(recorder)
    recorder.hooks.on_read.append(probe.on_read)
    recorder.hooks.on_trace_opened.append(probe.reset)


class _InputSourceProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._loaded_batches = 0  # up to the last search
        # The variables of the input's length at the last search, or None if there was no search.
        # A weak reference would make `swap_tensors` fail, so each is known by its id and memory,
        # with what keeps another storage from getting the same key.
        self._earlier: dict[tuple[int, ...], object] | None = None

    def on_read(
        self, _event: int, role: Role, inputs: TensorList, _: list[FingerprintRows]
    ) -> None:
        recorder = self._recorder
        if recorder.step >= _SEARCHED_STEPS:
            self._earlier = None
            return
        if role is not Role.INPUT or not _is_training(recorder):
            return
        if not recorder.is_first_time((Kind.INPUT_SOURCE, recorder.step)):
            return
        loaded_before = self._loaded_batches
        self._loaded_batches = recorder.counts[Kind.BATCH, Phase.BEGIN]
        if self._loaded_batches > loaded_before:
            self._earlier = None
            return
        with operators_unobserved():
            if _may_be_data(inputs.tensors[0]):
                self._search(inputs.tensors[0])

    def _search(self, given: torch.Tensor) -> None:
        variables = self._data_variables()
        # The samples lie along the first dimension, or along the second if time comes first.
        lengths = set(given.shape[:2]) if given.dim() > 2 else {len(given)}
        as_long = []
        same_size = []
        for named in variables:
            tensor = named.tensor
            if tensor.numel() == given.numel() and tensor.dtype == given.dtype:
                same_size.append(named)
                as_long.append(tensor)
            elif len(tensor) in lengths:
                as_long.append(tensor)
        current = {(id(each), *memory_of(each)): pin_storage_key(each) for each in as_long}
        earlier, self._earlier = self._earlier, dict(current)
        if earlier is None:
            return

        is_remade = bool(same_size) and earlier.keys().isdisjoint(current)
        details: InputSourceDetails = {
            "remade": is_remade,
            "parts": _parts_of_source(given, variables) if is_remade else 0,
        }
        event = self._recorder.event(Kind.INPUT_SOURCE, details=details)
        others = [named for named in same_size if named.tensor is not given]
        if others:
            _, fingerprints = take_fingerprints(others[:_MAX_OTHER_BATCHES])
            self._recorder.add_fingerprints(event, Role.OTHER_BATCH, fingerprints)

    def _data_variables(self) -> list[NamedTensor]:
        """Return the program's tensors that are no part of a model or of an autograd graph."""
        catalog = self._recorder.catalog
        seen: set[int] = set()
        for model in catalog.models():
            seen.update(map(id, catalog.buffers(model).tensors))
        by_name: dict[str, NamedTensor] = {}
        items: Counter[str] = Counter()
        for variable in find_user_variables([]):
            value = variable.value
            if id(value) not in seen and _may_be_data(value) and not value.requires_grad:
                seen.add(id(value))
                name, _, keys = variable.name.partition(".")
                if keys:  # which may be the user's data, so the items are numbered
                    items[name] += 1
                    name = f"{name}.{HIDDEN_KEY}{items[name] - 1}"
                by_name.setdefault(name, NamedTensor(name, value))
        return list(by_name.values())


def _is_training(recorder: Recorder) -> bool:
    """Return whether the call that is being read is one of a model, with gradients on."""
    forward = recorder.innermost()
    return forward is not None and bool(forward.subject) and torch.is_grad_enabled()


def _may_be_data(value: object) -> bool:
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    return value.dim() > 0 and value.numel() > 0 and not value.is_quantized and is_readable(value)


def _parts_of_source(given: torch.Tensor, variables: list[NamedTensor]) -> int:
    """Return how often a batch fits into the tensor that it is a slice or a copy of, or 0."""
    base = view_base(given)
    if base.numel() > given.numel():
        # Some columns of a table, and the first state of a trajectory, are small views too.
        is_batch = given.is_contiguous() and given.dim() >= base.dim()
        return base.numel() // given.numel() if is_batch else 0
    sample = given[len(given) // 2]
    if not given.is_cpu or sample.numel() < _MIN_SAMPLE_ELEMENTS:  # a device would be waited for
        return 0
    datasets = [named.tensor for named in variables if _may_hold(named.tensor, given)]
    for dataset in datasets[:_MAX_DATASETS]:
        if (dataset == sample).flatten(1).all(1).any():
            return len(dataset) // len(given)
    return 0


def _may_hold(dataset: torch.Tensor, batch: torch.Tensor) -> bool:
    has_such_samples = dataset.dtype == batch.dtype and dataset.shape[1:] == batch.shape[1:]
    is_searched = dataset.is_cpu and dataset.numel() <= _MAX_DATASET_ELEMENTS
    return has_such_samples and is_searched and len(dataset) > len(batch)
