"""Makes a `TapedBackward` of what is known of the step when a backward pass begins."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch

from ranktrace._replay.subjects.backward.real_backward import RealBackward
from ranktrace._replay.subjects.backward.record.batches import RecentBatches
from ranktrace._replay.subjects.backward.record.step_tape import StepTape
from ranktrace._replay.subjects.backward.record.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.backward.torch_private import inner_tensors
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.process.stacks import current_stack


def assemble(
    tape: StepTape,
    batches: RecentBatches,
    roots: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor | None],
    inputs: Sequence[torch.Tensor],
) -> TapedBackward:
    """Describe a backward pass that is about to run. With `inputs`, only those get gradients."""
    tape.taper.storages.note_stale_values()
    loss, loss_in_step, seed = _loss_of(tape, roots, seeds)
    ops = ops_leading_to([loss.value])
    if not ops:
        raise CannotRun(
            "the loss was computed before the step, on another thread or by TorchScript"
        )
    all_ops = ops_leading_to([loss.value], through_stored=True)
    reads = [read for op in all_ops for read in op.reads]
    numbers = [op.number for op in ops]
    module_calls = [call for call in tape.module_calls if _has_any(call.op_numbers, numbers)]
    for call in module_calls:
        reads += call.inputs.values()
    values = {read.value for op in ops for read in op.reads} | {loss.value}
    function_calls = []
    for function_call in tape.functions.calls:
        if any(output and output.value in values for output in function_call.outputs):
            function_calls.append(function_call)
    leaf_ids = set(map(id, inputs))
    weights = []
    for weight in dict.fromkeys(read.value.weight for op in ops for read in op.reads):
        if weight and weight.leaf.requires_grad and (not inputs or id(weight.leaf) in leaf_ids):
            weights.append(weight)
    return TapedBackward(
        stack=current_stack(),
        loss=loss,
        loss_in_step=loss_in_step,
        seed=seed,
        ops=ops,
        step_ops=list(tape.ops),
        module_calls=module_calls,
        function_calls=function_calls,
        batches=batches.feeding(reads),
        real=RealBackward(asked_for=weights, first_runs=list(tape.checkpointed)),
    )


def _has_any(span: range, sorted_numbers: list[int]) -> bool:
    position = bisect.bisect_left(sorted_numbers, span.start)
    return position < len(sorted_numbers) and sorted_numbers[position] < span.stop


def _loss_of(
    tape: StepTape, roots: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor | None]
) -> tuple[Read, torch.Tensor, torch.Tensor]:
    """Return the loss's read, a copy of the loss, and the gradient that the pass begins with."""
    if not roots:
        raise CannotRun("the backward pass begins at an edge of the graph, and not at a tensor")
    reads, copies, factors = [], [], []
    for position, root in enumerate(roots):
        read, local = tape.taper.reader.describe(root), inner_tensors(root)[0]
        if read is None or not is_dense(local):
            raise CannotRun("the loss is not a dense tensor")
        seed = seeds[position] if position < len(seeds) else None
        reads.append(read)
        copies.append(local.detach().clone())
        factors.append(torch.ones_like(local) if seed is None else inner_tensors(seed)[0].detach())
    if len(reads) == 1:
        return reads[0], copies[0], factors[0].clone()
    arguments = {"tensors": reads, "factors": [factor.clone() for factor in factors]}
    op: TapeOp = tape.taper.new_op("weighted_sum", "function", arguments)
    op.call = _weighted_sum
    (total,) = _weighted_sum({"tensors": copies, "factors": factors})
    value = Value(total.dtype, total.device, 1, op, is_computed=True, is_differentiable=True)
    loss = Read(value, (), (), 0, flows=True)
    op.outputs.append(loss)
    return loss, total, torch.ones_like(total)


def _weighted_sum(arguments: dict[str, Any]) -> list[Any]:
    pairs = zip(arguments["tensors"], arguments["factors"], strict=True)
    return [sum((tensor * factor).sum() for tensor, factor in pairs)]
