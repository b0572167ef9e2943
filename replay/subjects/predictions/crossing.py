"""Finds the op at which influence passes from one position of a sample to another.

The gradient of one sample's predictions is followed backwards. At first it lies only at positions
that those may read. The op that first sends it to another position is the last to let that through.
"""

from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ViewOp
from ranktrace._replay.subjects.predictions.influence import significant


class Crossing(NamedTuple):
    """An op, and the operand from which it takes what it should not."""

    op: TapeOp
    operand: Read
    view: ViewOp | None = None  # of that operand, if it is at fault and the op is not

    @property
    def place(self) -> str:
        """The op and its module in words, such as "attention in `blocks.0.attn`"."""
        if self.view is not None:
            name = self.view.name.removeprefix("_unsafe_")
            return f"a `{name}` from {list(self.view.shape_before)} to {list(self.view.shape)}"
        name = "attention" if applies_softmax(self.op) else self.op.name.strip("_")
        what = f"`{name}`"
        for part, words in _OP_WORDS:
            if part in name:
                what = words
                break
        return f"{what} in `{self.op.module}`" if self.op.module else what


MASKING_OPS = ("mul", "masked_fill", "where")
_BETWEEN_SOFTMAX_AND_PRODUCT = ("_to_copy", "clone", "mul", "native_dropout")
# By a part of an op's name. Users know these by other names than ATen does.
_OP_WORDS = (
    ("attention", "attention"),
    ("rnn", "the recurrent layer"),
    ("convolution", "the convolution"),
    ("softmax", "the softmax"),
    ("bmm", "a matrix product"),
    ("addmm", "a matrix product"),
    ("vector_norm", "a norm"),
    ("batch_norm", "the norm layer"),
    ("group_norm", "the norm layer"),
    ("pad", "the padding"),
)


def applies_softmax(op: TapeOp) -> bool:
    """Return whether an op is the second product of attention that is not fused."""
    earlier = op.reads[0].value.producer if op.name == "bmm" else None
    while earlier is not None and earlier.name in _BETWEEN_SOFTMAX_AND_PRODUCT:
        earlier = earlier.reads[0].value.producer
    return earlier is not None and "softmax" in earlier.name


def arises_at(crossing: Crossing | None) -> str:
    """Return a sentence that names a crossing, with a space before it, or nothing."""
    return f" That arises at {crossing.place}." if crossing else ""


class PositionWatcher:
    """A `GradientWatcher` for predictions of one sample."""

    def __init__(self, samples: int, sample: int, forbidden: torch.Tensor) -> None:
        self.crossing: Crossing | None = None
        self._samples = samples
        self._sample = sample
        self._forbidden = forbidden  # for each position
        self._crossed: set[TapeOp] = set()  # whose results get a gradient at forbidden positions
        self._readers: dict[Value, Crossing] = {}  # an op that read each value

    def at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> None:
        """Note whether an op's result is read at forbidden positions."""
        if self.crossing is not None or not self._is_forbidden(gradient):
            return
        self._crossed.add(op)
        # What takes one position at a time, as a loop does, has no operand with the axis.
        self.crossing = self._readers.get(read.value)
        if self.crossing is not None:
            selections = [view for view in self.crossing.operand.views if view.name == "select"]
            self.crossing = self.crossing._replace(view=selections[0] if selections else None)

    def at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> None:
        """Note whether an op reads forbidden positions for a result that is allowed."""
        is_masking = op.name in MASKING_OPS and self.crossing is not None
        if is_masking and self._is_masked_here(op, read, gradient):
            self.crossing = None
        elif self.crossing is None and op not in self._crossed and gradient.any():
            self._readers[read.value] = Crossing(op, read)
            if self._is_forbidden(gradient):
                self.crossing = Crossing(op, read)

    def _is_masked_here(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> bool:
        """A sum over all positions lets nothing through if its operand was masked just before."""
        assert self.crossing is not None
        operand = self.crossing.operand
        is_whole = operand.value in op.results and read.numel == operand.numel
        return is_whole and not self._is_forbidden(gradient)

    def _is_forbidden(self, gradient: torch.Tensor) -> bool:
        """Of several axes that may be the positions, one that keeps to the allowed is believed."""
        length = len(self._forbidden)
        sizes = (length, length * self._samples)
        axes = [axis for axis, size in enumerate(gradient.shape) if size in sizes]
        if not axes:
            return False
        reached = significant(gradient)
        verdicts = []
        may_be_batch_axis = length == self._samples and len(axes) > 1
        for axis in axes:
            along = reached.movedim(axis, 0).reshape(reached.shape[axis], -1).any(1).cpu()
            if may_be_batch_axis and along.nonzero().flatten().tolist() == [self._sample]:
                may_be_batch_axis = False
            elif len(along) == length:
                verdicts.append(bool((along & self._forbidden).any()))
            else:
                for grid in (along.view(self._samples, -1), along.view(-1, self._samples).T):
                    allowed = grid[self._sample] & ~self._forbidden
                    verdicts.append(bool(allowed.sum() < grid.sum()))
        return bool(verdicts) and all(verdicts)
