"""Collects the masks, lengths and positions that come with a model's inputs."""

from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.lineage import Lineage

_MAX_ELEMENTS = 1 << 22  # more than a batch has tokens


class Companions(NamedTuple):
    """Vectors and matrices of whole numbers: on the CPU, and without their axes of size one."""

    all: list[torch.Tensor]  # that the batch has, or that anything in the step was made from
    of_model: list[torch.Tensor]  # that the model is given, or computes with


def find_companions(backward: TapedBackward, lineage: Lineage) -> Companions:
    """Return the tensors that may be masks, lengths or positions."""
    given = [read for call in backward.module_calls for read in call.inputs.values()]
    in_model = given + _integers_of([op for op in backward.ops if not lineage.is_in_loss(op)])
    in_step = given + _integers_of(ops_leading_to([backward.loss.value], through_stored=True))
    fetched = [tensor for batch in backward.batches for tensor in batch.tensors.values()]
    return Companions(_whole_numbers(fetched + _stored(in_step)), _whole_numbers(_stored(in_model)))


def _integers_of(ops: list[TapeOp]) -> list[Read]:
    return [read for op in ops for read in op.reads if not read.value.dtype.is_floating_point]


def _stored(reads: list[Read]) -> list[torch.Tensor]:
    stored = [read for read in dict.fromkeys(reads) if read.value.stored is not None]
    return [read.contents() for read in stored if not read.value.weight]


def _whole_numbers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    found: dict[tuple[object, ...], torch.Tensor] = {}
    for tensor in tensors:
        tensor = _without_repeats(tensor).squeeze()
        if tensor.dim() not in (1, 2) or tensor.numel() > _MAX_ELEMENTS or tensor.is_complex():
            continue
        whole = tensor.long().cpu()
        if not tensor.is_floating_point() or torch.equal(whole.to(tensor.dtype), tensor.cpu()):
            found.setdefault((whole.shape, whole.numpy().tobytes()), whole)
    return list(found.values())


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, by which a mask is repeated for each head or query."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def shaped_like(companions: list[torch.Tensor], shape: torch.Size) -> list[torch.Tensor]:
    """Return the companions with an element for each position of each sample, samples first."""
    found = []
    for companion in companions:
        matrix = companion[None] if companion.dim() == 1 else companion
        found += [each for each in (matrix, matrix.T) if each.shape == shape]
    return found


def collated_lengths(ids: Read) -> torch.Tensor | None:
    """Return the lengths of the rows that were padded into a tensor, if the tape has seen that.

    That is so if the step itself has called `pad_sequence`, or has copied the rows one by one.
    """
    op = ids.value.producer
    while op is not None and op.name in ("_to_copy", "clone"):
        op = op.reads[0].value.producer
    if op is not None and op.name == "pad_sequence":
        return torch.tensor([row.shape[0] for row in op.reads])
    lengths = []
    while op is not None and op.name == "copy" and 0 in op.overwritten:
        lengths.append(op.overwritten[0].numel)
        op = op.overwritten[0].value.producer
    return torch.tensor(lengths[::-1]) if lengths else None
