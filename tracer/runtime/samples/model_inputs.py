"""Records a hash of each sample that a model is given, and statistics of its largest input."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES
from ranktrace._tracer.format.event_details import ForwardDetails, ForwardOutcome, SamplesDetails
from ranktrace._tracer.format.sample_statistics import OverallStatistics
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.format.writing.reading_header import ReadingHeader
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.samples import readings, summaries
from ranktrace._tracer.runtime.samples.budget import SampleBudget
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies, is_copyable
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import (
    operators_unobserved,
    pin_storage_key,
    storage_key,
    times_written,
    view_base,
)

_MAX_INPUTS = 8  # more are a list of single samples, or a cache
_MAX_MEASURED_SAMPLES = 256
_INTEGER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class InputSamples:
    """Reads the first calls at each place where a model is called."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._budget = SampleBudget(recorder)
        # By storage key: its number, and what keeps another storage from getting the key.
        self._storages: dict[int, tuple[int, object]] = {}
        recorder.hooks.on_trace_opened.append(self._storages.clear)

    def record(
        self, span: Span[ForwardOutcome], forward: ForwardDetails, inputs: list[NamedTensor]
    ) -> None:
        """Add a `samples` event to a forward pass that is about to run, if the budget allows."""
        place = (span.stack, forward["grad"], forward["training"])
        allowance = self._budget.allowance(place)
        if not allowance:
            return
        with operators_unobserved():
            tensors = _batched_tensors(inputs)
            if not tensors:
                self._budget.spend(place, 0)
                return
            self._budget.spend(place, min(len(tensors[0]), allowance))
            self._record(tensors, allowance, forward["grad"], self._budget.wants_statistics(place))

    def _record(
        self, tensors: list[torch.Tensor], allowance: int, has_grad: bool, is_measured: bool
    ) -> None:
        """`tensors` begin with the one that is measured."""
        main = tensors[0]
        details: SamplesDetails = {
            "count": len(main),
            "shape": list(main.shape[1:]),
            "elements": sum(math.prod(tensor.shape[1:]) for tensor in tensors),
        }
        base = view_base(main)
        if base.numel() > main.numel():
            offset = int(main.storage_offset())
            details["view"] = [self._number_of(base), offset, times_written(base)]
        event = self._recorder.event(Kind.SAMPLES, details=details, stack=())

        samples = _HostSamples(tensors, allowance)
        derived = {Role.SAMPLE_HASH: samples.hashes()}
        if is_measured and _is_measurable(main):
            derived[Role.SAMPLE_STATISTICS] = samples.statistics()
        if "view" in details and has_grad and len(main) > 1:
            derived[Role.SAMPLE_DEVIATIONS] = samples.deviations()
        for role, rows in derived.items():
            self._recorder.add_fingerprints(event, role, [rows])

    def _number_of(self, tensor: torch.Tensor) -> int:
        key = storage_key(tensor)
        if key not in self._storages:
            self._storages[key] = (len(self._storages) + 1, pin_storage_key(tensor))
        return self._storages[key][0]


class _HostSamples:
    """A few elements of each of the first samples, on their way to the host."""

    def __init__(self, tensors: Sequence[torch.Tensor], count: int) -> None:
        parts = []
        for tensor in tensors:
            is_floating = tensor.is_floating_point()
            index = (slice(count), *summaries.thinning(tensor.shape[1:], is_floating))
            dtype = torch.float32 if is_floating else torch.int64
            with nullcontext() if tensor.is_cpu else accelerator.working_on(tensor.device):
                parts.append(tensor.detach()[index].to(dtype).contiguous())
        self._shapes = [tuple(part.shape) for part in parts]
        self._dtypes = ["f4" if part.is_floating_point() else "i8" for part in parts]
        self._copies = HostCopies(parts)

    def hashes(self) -> FingerprintRows:
        def derive() -> FingerprintRows:
            parts = [summaries.sample_hashes(array) for array in self._arrays]
            return readings.rows_of_sample_hashes(summaries.joint_hashes(parts))

        return self._when_ready(readings.heading_of_hashes(self._shapes[0][0]), derive)

    def statistics(self) -> FingerprintRows:
        def derive() -> FingerprintRows:
            measured = self._arrays[0][:_MAX_MEASURED_SAMPLES]
            return readings.rows_of_arrays(summaries.statistics(measured))

        shapes = {"overall": [len(OverallStatistics._fields)]}
        if channels := summaries.channel_count(self._shapes[0][1:]):
            shapes |= {"means": [channels], "deviations": [channels]}
        return self._when_ready(readings.heading_of_arrays(shapes), derive)

    def deviations(self) -> FingerprintRows:
        def derive() -> FingerprintRows:
            return readings.rows_of_arrays({"0": summaries.deviations_from_mean(self._arrays[0])})

        return self._when_ready(readings.heading_of_arrays({"0": self._shapes[0]}), derive)

    def _when_ready(
        self, heading: ReadingHeader, derive: Callable[[], FingerprintRows]
    ) -> FingerprintRows:
        if self._copies.ready():
            return derive()
        return readings.DerivedRows(heading, self._copies, derive)

    @functools.cached_property
    def _arrays(self) -> list[np.ndarray]:
        layouts = zip(self._copies.buffers(), self._dtypes, self._shapes, strict=True)
        return [np.frombuffer(buffer, dtype).reshape(shape) for buffer, dtype, shape in layouts]


def _batched_tensors(inputs: list[NamedTensor]) -> list[torch.Tensor]:
    """Return the inputs whose first axis counts samples, with the largest real-valued one first.

    There are none if the inputs disagree on the number of samples, as a graph's nodes and edges do,
    or if they are another model's output, which changes as that model is trained.
    """
    if len(inputs) > _MAX_INPUTS:
        return []
    tensors = []
    for piece in sorted(local_pieces(inputs), key=lambda piece: piece.name):
        tensor = piece.tensor
        is_plain = type(tensor) in PLAIN_TYPES and piece.placement is None and is_copyable(tensor)
        if not is_plain or tensor.grad_fn is not None:
            return []
        has_numbers = tensor.is_floating_point() or tensor.dtype in _INTEGER_DTYPES
        if tensor.dim() and tensor.numel() and has_numbers:
            tensors.append(tensor)
    if not tensors:
        return []

    tensors.sort(key=_precedence)
    count = len(tensors[0])
    if not all(len(tensor) == count or _is_shared(tensor) for tensor in tensors):
        return []
    return [tensor for tensor in tensors if len(tensor) == count]


def _precedence(tensor: torch.Tensor) -> tuple[bool, bool, int]:
    return _is_shared(tensor), not _is_measurable(tensor) or tensor.dim() == 1, -tensor.numel()


def _is_measurable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds quantities, unlike token ids."""
    return tensor.is_floating_point() or tensor.dtype is torch.uint8


def _is_shared(tensor: torch.Tensor) -> bool:
    """Return whether an input can serve all samples alike, as an attention mask does."""
    return len(tensor) == 1 or (tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1])
