"""Finds the tokens and the real values that a model is given.

A token cannot be changed a little, so its influence is measured where it has become a vector.
"""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.lineage import Lineage, descendants
from ranktrace._tracer.runtime.process.stacks import Stack

_MIN_STEPS = 3  # fewer calls from one line are rather views of a sample than steps of a loop


@dataclass(eq=False)
class ModelInput:
    """A tensor of tokens or of real values."""

    values: torch.Tensor  # on the CPU
    reads: list[Read]  # where its influence is measured: one for each step, if a loop embeds it
    stack: Stack  # where it enters the model
    ids: Read | None = None  # the tokens on the tape, if they are one tensor there

    @property
    def is_tokens(self) -> bool:
        """Whether each element stands for a vector."""
        return not self.values.is_floating_point()

    def influence_from(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """Return the size of the derivative at each element, given the gradients of `reads`."""
        sizes = [gradient.abs() for gradient in gradients]
        if self.is_tokens:
            sizes = [size.amax(-1).flatten() for size in sizes]
        return torch.stack(sizes, dim=-1).reshape(self.values.shape).float().cpu()


def find_inputs(backward: TapedBackward) -> list[ModelInput]:
    """Return the inputs from which the loss is computed."""
    given = {read.value for call in backward.module_calls for read in call.inputs.values()}
    given |= {read.value for batch in backward.batches for read in batch.reads.values()}
    from_given = descendants(ops_leading_to([backward.loss.value], through_stored=True), given)
    lookups = []
    for op in backward.ops:
        ids = _looked_up_ids(op)
        if ids is not None and (ids.value in from_given or not backward.module_calls):
            lookups.append((op, ids))
    tokens = _token_inputs(lookups) + _one_hot_inputs(backward)
    real = _real_inputs(backward)
    lineage = Lineage(backward.ops, [read.value for each in tokens + real for read in each.reads])
    return tokens + [each for each in real if _meets_a_weight(backward, lineage, each.reads[0])]


def _looked_up_ids(op: TapeOp) -> Read | None:
    if op.name == "embedding":
        ids = op.arguments["indices"]
    elif op.name == "index" and len(op.arguments["indices"]) == 1:
        ids = op.arguments["indices"][0]
    elif op.name == "index_select" and op.arguments["dim"] == 0:
        ids = op.arguments["index"]
    else:
        return None
    table = op.reads[0]
    is_table = op.name == "embedding" or (table.value.weight is not None and len(table.shape) == 2)
    if is_table and isinstance(ids, Read) and ids.value.dtype is not torch.bool:
        return ids
    return None


def _token_inputs(lookups: list[tuple[TapeOp, Read]]) -> list[ModelInput]:
    """A decoder that embeds one token of each sample at a time has one input, of all its steps."""
    inputs = []
    steps: dict[tuple[Stack, tuple[int, ...]], list[ModelInput]] = {}
    for op, ids in lookups:
        values, output = ids.contents().cpu().long(), op.outputs[0]
        if output is None or values.dim() == 0:
            continue
        found = ModelInput(values, [output], op.stack, ids)
        if values.numel() == max(values.shape):
            steps.setdefault((op.stack, ids.shape), []).append(found)
        else:
            inputs.append(found)
    for (stack, _), group in steps.items():
        if len(group) < _MIN_STEPS:
            inputs += group
        else:
            stacked = torch.stack([each.values.flatten() for each in group], dim=1)
            inputs.append(ModelInput(stacked, [each.reads[0] for each in group], stack))
    return [each for each in inputs if not _is_same_in_all_samples(each.values)]


def _is_same_in_all_samples(ids: torch.Tensor) -> bool:
    """Such ids are positions or the like."""
    ids = ids.squeeze()
    if ids.dim() < 2:
        return len(ids.flatten().diff().unique()) <= 1
    return bool((ids == ids[:1]).all() or (ids == ids[:, :1]).all())


def _one_hot_inputs(backward: TapedBackward) -> list[ModelInput]:
    """Return the sequences that the model itself turns into one-hot vectors."""
    inputs = []
    for op in backward.ops:
        if op.name != "_to_copy" or op.reads[0].value.dtype is not torch.long:
            continue
        output = op.outputs[0]
        ids = _as_one_hot(op.reads[0].contents())
        is_read_by_model = any(op.number in call.op_numbers for call in backward.module_calls)
        if ids is not None and output is not None and is_read_by_model:
            inputs.append(ModelInput(ids, [output], op.stack))
    return inputs


def _as_one_hot(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.dim() != 3 or tensor.shape[-1] == 1:
        return None
    if (tensor.count_nonzero(-1) == 1).all() and (tensor.sum(-1) == 1).all():
        return tensor.argmax(-1).cpu()
    return None


def _real_inputs(backward: TapedBackward) -> list[ModelInput]:
    weights = [read.value for weight in backward.weights for read in weight.versions]
    from_weights = descendants(backward.ops, weights)
    stacks: dict[Read, Stack] = {}
    for call in backward.module_calls:
        for read in call.inputs.values():
            stacks.setdefault(read, call.stack)
    if not backward.module_calls:
        for batch in backward.batches:
            stacks.update(dict.fromkeys(batch.reads.values(), batch.stack))
    reads = []
    for read in stacks:
        is_real = read.value.dtype.is_floating_point and not read.is_complex and read.numel > 1
        if is_real and read.value in backward.readers and read.value not in from_weights:
            reads.append(read)
    run = backward.run(reads)
    inputs = []
    for read in reads:
        values = run[read].detach().cpu()
        ids = _as_one_hot(values)
        inputs.append(ModelInput(values if ids is None else ids, [read], stacks[read]))
    return inputs


def _meets_a_weight(backward: TapedBackward, lineage: Lineage, read: Read) -> bool:
    """Targets and masks are only combined with activations, and are no inputs."""
    pending: list[Value] = [read.value]
    seen = set(pending)
    while pending:
        for op in backward.readers.get(pending.pop(), ()):
            if any(lineage.is_weight(each) and each.numel > 1 for each in op.reads):
                return True
            unseen = set(op.results) - seen - lineage.from_weights
            seen |= unseen
            pending += unseen
    return False
