"""Compares global batches: what all ranks and micro-batches of a step gave the model, in any order.

In the first steps, a trace has a fingerprint for each sample of a small batch. Later it has only
one for each input, so that only the number of samples and their joint norm can be compared.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.tolerance import (
    DIFF_BATCH_NORM,
    DIFF_INTEGER_BATCH_NORM,
    SIGNIFICANT_BITS,
)
from ranktrace._analyzer.diff.layouts.step_view import StepView
from ranktrace._analyzer.trace.events import ForwardEvent
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role


@dataclass
class GlobalBatch:
    """The forward passes that together received the data of one step."""

    forwards: list[ForwardEvent]  # of ranks that were given the same data, only the first rank's
    has_copies: bool  # some ranks were given the same data

    @cached_property
    def inputs(self) -> list[RecordedTensor]:
        """The input that holds the batch, of each forward pass."""
        return _batch_inputs(self.forwards)

    @cached_property
    def samples(self) -> list[RecordedTensor]:
        """The single samples, or none if any forward pass lacks their fingerprints."""
        samples: list[RecordedTensor] = []
        for forward in self.forwards:
            recorded = forward.tensors(Role.SAMPLE)
            if not recorded:
                return []
            samples += recorded.values()
        return samples

    @property
    def size(self) -> int:
        """The number of samples."""
        return sum(tensor.layout["shape"][0] for tensor in self.inputs)

    @property
    def input_shapes(self) -> list[list[int]]:
        return sorted(tensor.layout["shape"] for tensor in self.inputs)

    @property
    def sample_shapes(self) -> set[tuple[int, ...]]:
        return {tuple(tensor.layout["shape"][1:]) for tensor in self.inputs}

    @property
    def norm(self) -> float:
        return math.hypot(*(tensor.norm for tensor in self.inputs))

    def describe(self) -> str:
        """For example `16 samples`."""
        copies = " (some ranks have the same ones)" if self.has_copies else ""
        return counted(self.size, "sample") + copies


class BatchMismatch(NamedTuple):
    """How two global batches differ, in words for each side."""

    ours: str
    theirs: str
    is_certain: bool  # False if padding, or a batch along another axis, could explain it


def global_batch(view: StepView) -> GlobalBatch | None:
    """Return the global batch of a step, or None if it has no input or a rank has no trace."""
    forwards_by_data: dict[tuple[int, ...], list[ForwardEvent]] = {}
    first_stage: set[str] | None = None  # the names of the lowest rank's weights
    rank_count = 0
    for step in view.steps.values():
        forwards = _entry_forwards(step)
        if not forwards:
            continue
        weights = {name for _, name in forwards[0].column(Role.WEIGHT, "hash")}
        if first_stage is None:
            first_stage = weights
        # Later stages of a pipeline hold other parameters, and are given activations.
        if first_stage and weights and first_stage.isdisjoint(weights):
            continue
        rank_count += 1
        data = tuple(tensor.hash for tensor in _batch_inputs(forwards))
        forwards_by_data.setdefault(data, forwards)

    distinct = list(chain.from_iterable(forwards_by_data.values()))
    batch = GlobalBatch(distinct, has_copies=rank_count > len(forwards_by_data))
    return batch if batch.inputs and view.scope.is_complete else None


def batch_input(forward: ForwardEvent) -> RecordedTensor | None:
    """Return the first input of a forward pass that can be a batch, since it is no scalar."""
    for tensor in forward.tensors(Role.INPUT).values():
        if tensor.layout["shape"]:
            return tensor
    return None


def _batch_inputs(forwards: list[ForwardEvent]) -> list[RecordedTensor]:
    return [tensor for tensor in map(batch_input, forwards) if tensor]


def _entry_forwards(step: Step) -> list[ForwardEvent]:
    """Return all calls of the module that the step calls first."""
    forwards = step.training_forwards
    return [forward for forward in forwards if _callee(forward) == _callee(forwards[0])]


def _callee(forward: ForwardEvent) -> tuple[str, str]:
    return forward.subject, forward.details["module"]


def batch_mismatch(ours: GlobalBatch, theirs: GlobalBatch, limit: float) -> BatchMismatch | None:
    """Return how two global batches differ, or None if they may well be the same.

    `limit` is how far rounding may take inputs that were computed. At 0, every bit counts.
    """
    if _hashes(ours.inputs) == _hashes(theirs.inputs):
        return None
    dtypes = {tensor.layout["dtype"] for tensor in ours.inputs + theirs.inputs}
    is_integer = dtypes.isdisjoint(SIGNIFICANT_BITS)
    if is_integer:
        limit = 0.0
        norm_limit = DIFF_INTEGER_BATCH_NORM
    elif len(dtypes) == 1:
        norm_limit = DIFF_BATCH_NORM
    else:
        norm_limit = max(limit, DIFF_BATCH_NORM)
    norms_agree = math.isclose(ours.norm, theirs.norm, rel_tol=norm_limit)

    if ours.sample_shapes != theirs.sample_shapes:
        if norms_agree:
            return None
        return BatchMismatch(ours.describe(), theirs.describe(), is_certain=False)
    if ours.size != theirs.size:
        return BatchMismatch(ours.describe(), theirs.describe(), is_certain=True)
    if not ours.samples or not theirs.samples:
        is_split_alike = ours.input_shapes == theirs.input_shapes
        should_have_same_bits = is_split_alike and not limit and not is_integer
        if norms_agree and not should_have_same_bits:
            return None
        is_certain = is_integer or should_have_same_bits
        return BatchMismatch(ours.describe(), "other ones", is_certain)

    replaced = (_hashes(theirs.samples) - _hashes(ours.samples)).total()
    if not replaced or (limit and _are_close(ours.samples, theirs.samples, limit)):
        return None
    return BatchMismatch(ours.describe(), f"{replaced:,} of them replaced by others", True)


def _hashes(tensors: list[RecordedTensor]) -> Counter[int]:
    return Counter(tensor.hash for tensor in tensors)


def _are_close(ours: list[RecordedTensor], theirs: list[RecordedTensor], limit: float) -> bool:
    """Whether each sample that only they have lies next to one that only we have."""
    our_hashes, their_hashes = _hashes(ours), _hashes(theirs)
    only_ours = [sample for sample in ours if sample.hash not in their_hashes]
    only_theirs = [sample for sample in theirs if sample.hash not in our_hashes]
    if not only_ours:
        return False
    our_sketches = np.array([sample.fingerprint["sketch"] for sample in only_ours])
    for sample in only_theirs:
        nearest = np.linalg.norm(our_sketches - sample.fingerprint["sketch"], axis=1).min()
        if not nearest <= limit * sample.norm:
            return False
    return True
