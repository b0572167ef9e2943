"""Finds why a backward pass differs from the tape, as after a recomputation or an unseen write."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.real_backward import CheckpointedOp
from ranktrace._replay.subjects.backward.tape import (
    Read,
    TapeOp,
    Value,
    Weight,
    ops_leading_to,
    reads_in,
)
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients.weight_errors import (
    tolerances_for,
    versions_of,
    weights_behind,
)
from ranktrace._tracer.runtime.process.stacks import Stack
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


class SideEffect(NamedTuple):
    """What a custom Function does that spoils other gradients than those which it returns."""

    call: FunctionCall
    # It overwrites an argument or the gradient that it received. Or its backward is a part of the
    # loss, and reads what the forward has computed outside the graph.
    kind: Literal["argument", "gradient", "second derivative"]
    stack: Stack


def changed_recomputation(backward: TapedBackward) -> ChangedRecomputation | None:
    """Return where a second run first gave what no op of its kind gave in a first run."""
    real = backward.real
    first_runs: dict[object, list[CheckpointedOp]] = {}
    for op in real.first_runs:
        first_runs.setdefault((op.name, op.shape), []).append(op)
    lead_to_loss = set(ops_leading_to([backward.loss.value], through_stored=True))
    tolerance = tolerances_for(backward).rounding
    for second in real.second_runs:
        alike = first_runs.get((second.name, second.shape), [])
        if not alike or second.name == _CAST:
            continue
        distances = _distances(second, alike)
        if min(distances) > tolerance:
            likeness = [_likeness(first, second) for first in alike]
            same_line = [at for at, each in enumerate(likeness) if each == max(likeness)]
            # A statistic that is only logged may well be counted twice.
            relevant = [at for at in same_line if alike[at].taped in lead_to_loss]
            if relevant:
                nearest = min(relevant, key=distances.__getitem__)
                return ChangedRecomputation(alike[nearest], second, distances[nearest])
    return None


def changed_branch(backward: TapedBackward, wrong: list[Weight]) -> ChangedRecomputation | None:
    """Return an op that only one run of a checkpoint has, as when a layer is dropped at random."""
    real = backward.real
    first_kinds = {(op.name, op.shape) for op in real.first_runs}
    second_modules = {op.module for op in real.second_runs}
    for first in real.first_runs:
        if not real.second_runs or first.module in second_modules or first.name == _CAST:
            continue
        weights = [read.value.weight for read in first.taped.reads] if first.taped else []
        if any(weight in wrong and _holds(first.module, weight) for weight in weights):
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
            if not isinstance(read, Read) or read.value.overwritten_at is None:
                continue
            if tensor is not None and storage_key(tensor) in saved_keys:
                is_edit = read.value.producer is op and _is_edited(backward, read.value)
                found.append(OverwrittenTensor(op, read.value, is_edit))
        return outputs

    track = versions_of(wrong)
    backward.run([backward.loss], track=track, cut_stopped=True, call=call_and_see_what_is_saved)
    relevant = [each for each in found if _reaches(each.op.results, wrong)]
    return min(reversed(relevant), key=lambda each: each.is_edit, default=None)


def function_side_effect(backward: TapedBackward, wrong: list[Weight]) -> SideEffect | None:
    """Return what a Function does behind autograd's back, although its own gradients are right."""
    for call in reversed(backward.function_calls):
        if call.runs_given_code:
            continue
        own_ops, arguments = set(call.ops), {read.value for read in reads_in(call.arguments)}
        for op in call.ops:
            overwritten = {read.value for read in op.overwritten.values() if read.flows}
            if _reaches(overwritten & arguments, wrong):
                return SideEffect(call, "argument", op.stack)
        for value in call.intermediates:
            for op in backward.readers.get(value, []):
                is_flowing = any(read.flows for read in op.reads if read.value is value)
                if op not in own_ops and is_flowing and _reaches([value], wrong):
                    return SideEffect(call, "second derivative", op.stack)
        if call.overwrites_received_at and _is_added_to_another(backward, call, wrong):
            return SideEffect(call, "gradient", call.overwrites_received_at)
    return None


def _is_added_to_another(backward: TapedBackward, call: FunctionCall, wrong: list[Weight]) -> bool:
    """The backward of a sum hands one and the same gradient tensor to both of its terms."""
    for output in reads_in(call.outputs):
        for op in backward.readers.get(output.value, []):
            others = [read.value for read in op.reads if read.value is not output.value]
            if op.name in ("add", "sub") and _reaches(others, wrong):
                return True
    return False


def _reaches(values: Iterable[Value], weights: list[Weight]) -> bool:
    return not set(weights).isdisjoint(weights_behind(values))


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
