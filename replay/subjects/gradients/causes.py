"""Finds why a backward pass differs from the tape: a recomputation, or an overwritten tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.backward.real_backward import CheckpointedOp
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, Weight
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients.weight_errors import (
    tolerances_for,
    versions_of,
    weights_behind,
)
from ranktrace._tracer.torch_private.tensors import storage_key

_CAST = "_to_copy"  # autocast keeps its copies of weights, so only one of two runs may make them


class ChangedRecomputation(NamedTuple):
    """The first op at which a checkpoint's second run departs from its first."""

    first: CheckpointedOp | None  # None if only the second run has such an op
    second: CheckpointedOp | None  # None if only the first has
    distance: float = 1.0  # between their outputs, relative

    @property
    def op(self) -> CheckpointedOp:
        """The op of the first run if there is one, since that has the whole stack."""
        op = self.first or self.second
        assert op is not None
        return op

    @property
    def is_certain(self) -> bool:
        """Whether it cannot be meant. A custom Function may solve an adjoint equation instead."""
        return self.op.checkpoint.is_torchs or self.op.is_random


class OverwrittenTensor(NamedTuple):
    """A tensor that an op has saved for its backward, and that was written over afterwards."""

    op: TapeOp
    value: Value
    # The op's own output was edited on its way to the loss, as is done to clamp or round it unseen.
    is_edit: bool


def changed_recomputation(backward: TapedBackward) -> ChangedRecomputation | None:
    """Return where a second run first gave what no op of its kind gave in a first run."""
    real = backward.real
    first_runs: dict[object, list[CheckpointedOp]] = {}
    for op in real.first_runs:
        first_runs.setdefault((op.name, op.shape), []).append(op)
    tolerance = tolerances_for(backward).rounding
    for second in real.second_runs:
        alike = first_runs.get((second.name, second.shape), [])
        if not alike or second.name == _CAST:
            continue
        distances = _distances(second, alike)
        if min(distances) > tolerance:
            likeness = [_likeness(first, second) for first in alike]
            best = max(range(len(alike)), key=lambda at: (likeness[at], -distances[at]))
            return ChangedRecomputation(alike[best], second, distances[best])
    return None


def changed_branch(backward: TapedBackward, wrong: list[Weight]) -> ChangedRecomputation | None:
    """Return an op that only one run of a checkpoint has, as when a layer is dropped at random."""
    real = backward.real
    first_kinds = {(op.name, op.shape) for op in real.first_runs}
    second_modules = {op.module for op in real.second_runs}
    for first in real.first_runs:
        reads_wrong = any(value.weight in wrong for value in first.reads)
        if real.second_runs and reads_wrong and first.name != _CAST:
            is_own_module = any(_holds(first.module, value.weight) for value in first.reads)
            if is_own_module and first.module not in second_modules:
                return ChangedRecomputation(first, None)
    for second in real.second_runs:
        if (second.name, second.shape) not in first_kinds and second.name != _CAST:
            return ChangedRecomputation(None, second)
    return None


def overwritten_tensor(backward: TapedBackward, wrong: list[Weight]) -> OverwrittenTensor | None:
    """Return the saved tensor nearest to the loss whose overwriting can have changed these weights.

    Autograd raises an error at any such write that it sees. So the step has only unseen ones.
    """
    found: list[OverwrittenTensor] = []

    def call_and_see_what_is_saved(op: TapeOp, arguments: dict[str, Any]) -> Sequence[Any]:
        assert op.call is not None
        saved_keys = set()

        def note(tensor: torch.Tensor) -> None:
            if tensor.layout is torch.strided:
                saved_keys.add(storage_key(tensor))

        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            outputs = op.call(arguments)
        inputs = [(op.arguments[name], tensor) for name, tensor in arguments.items()]
        for read, tensor in (*inputs, *zip(op.outputs, outputs, strict=False)):
            is_overwritten = isinstance(read, Read) and read.value.overwritten_at is not None
            if is_overwritten and tensor is not None and storage_key(tensor) in saved_keys:
                is_edit = read.value.producer is op and _is_edited(backward, read.value)
                found.append(OverwrittenTensor(op, read.value, is_edit))
        return outputs

    track = versions_of(wrong)
    backward.run([backward.loss], track=track, cut_stopped=True, call=call_and_see_what_is_saved)
    relevant = [each for each in found if set(weights_behind(each.op.results)) & set(wrong)]
    return min(reversed(relevant), key=lambda each: each.is_edit, default=None)


def _is_edited(backward: TapedBackward, value: Value) -> bool:
    readers = backward.readers.get(value, [])
    return all(op.stack == value.overwritten_at for op in readers)


def _holds(module: str, weight: Weight | None) -> bool:
    return bool(module and weight and weight.name.rpartition(".")[0] == module)


def _distances(op: CheckpointedOp, others: list[CheckpointedOp]) -> list[float]:
    own = op.folded.double().nan_to_num(0.0, 0.0, 0.0)
    theirs = torch.stack([each.folded.to(own) for each in others]).nan_to_num(0.0, 0.0, 0.0)
    sizes = theirs.norm(dim=1).maximum(own.norm())
    distances: list[float] = ((theirs - own).norm(dim=1) / sizes).nan_to_num(0.0).tolist()
    return distances


def _likeness(first: CheckpointedOp, second: CheckpointedOp) -> int:
    return (first.stack[:1] == second.stack[:1]) + (first.module == second.module)
