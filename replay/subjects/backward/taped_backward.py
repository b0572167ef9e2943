"""`TapedBackward`, which experiments are given just after a backward pass, before the update."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall, LoaderBatch, ModuleCall
from ranktrace._replay.subjects.backward.real_backward import RealBackward
from ranktrace._replay.subjects.backward.rerun import CallOp, TapeRun, call_unchanged, run_tape
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, Weight
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.process.stacks import Stack

# How far a run of the tape may be from the step's loss. On a CPU the bits are the same. On a GPU,
# atomic sums change the last ones, and 16-bit floats magnify that.
_LOSS_TOLERANCE = 1e-4
_LOSS_TOLERANCE_16_BIT = 1e-2
_LOSS_NEAR_ZERO = 1e-3  # a loss whose terms cancel is held to the tolerance of one of this size

Analysis = TypeVar("Analysis")


@dataclass(eq=False)
class TapedBackward:
    """A backward pass, and the ops that computed its loss.

    To see which inputs one prediction depends on:

        run = backward.run([logits], track=[embedded])
        (influence,) = run.gradients({logits: one_hot}, [embedded])
    """

    stack: Stack  # where the program called `backward` or `autograd.grad`
    loss: Read  # with GradScaler's factor. For several tensors it is their weighted sum.
    loss_in_step: torch.Tensor
    seed: torch.Tensor  # the gradient that the pass began with: usually 1
    ops: list[TapeOp]  # that compute the loss from stored values, in their order
    step_ops: list[TapeOp]  # the latest of all ops, whether they lead to the loss or not
    module_calls: list[ModuleCall]  # the outermost ones that have a part in those ops
    function_calls: list[FunctionCall]  # the same, but also those inside others
    batches: list[LoaderBatch]  # that fed the loss, the oldest first
    real: RealBackward  # what the program's own backward pass computed
    _analyses: dict[Any, Any] = field(default_factory=dict)

    @property
    def batch_size(self) -> int | None:
        """The number of samples in the loader's batch, if there is just one such number."""
        sizes = {batch.size for batch in self.batches}
        return sizes.pop() if len(sizes) == 1 else None

    @cached_property
    def readers(self) -> dict[Value, list[TapeOp]]:
        """Each value that `ops` read, with those that read it."""
        found: dict[Value, list[TapeOp]] = {}
        for op in self.ops:
            for value in dict.fromkeys(read.value for read in op.reads):
                found.setdefault(value, []).append(op)
        return found

    @cached_property
    def weights(self) -> list[Weight]:
        """The weights that `ops` read, frozen ones too, in the order of their first use."""
        return list(dict.fromkeys(value.weight for value in self.readers if value.weight))

    @cached_property
    def uses_16_bit_floats(self) -> bool:
        """Whether any value on the way to the loss is a float of fewer than 32 bits."""
        dtypes = {value.dtype for value in self.readers}
        return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)

    def run(
        self,
        wanted: Iterable[Read | Value],
        *,
        track: Iterable[Read | Value] = (),
        replace: Mapping[Value, torch.Tensor] | None = None,
        cut_stopped: bool = False,
        call: CallOp = call_unchanged,
    ) -> TapeRun:
        """Run the tape in the step's own dtypes, as far as is needed for some values.

        Any other value is freed after its last use. Raise `CannotRun` if the tape does not give the
        step's loss.

        Args:
            wanted: The values to compute and keep.
            track: Floating-point values, stored or computed, at which gradients will be asked for.
                They are kept too. Autograd records only what follows from them, so without any,
                nothing is recorded.
            replace: Flat tensors that stand in for values. What led to those is not run.
            cut_stopped: Whether gradients stop where they did in the step, as at `detach`.
                Otherwise they pass every read.
            call: Is called in place of each op. See `CallOp`.
        """
        self.check_loss()
        return run_tape(wanted, track=track, replace=replace, cut_stopped=cut_stopped, call=call)

    def check_loss(self) -> None:
        """Raise `CannotRun` unless the tape gives the step's loss again. It runs only once."""
        self.shared(_check_loss)

    def shared(self, analyse: Callable[["TapedBackward"], Analysis]) -> Analysis:
        """Return `analyse(self)`, which runs once for all experiments. So does its `CannotRun`."""
        if analyse not in self._analyses:
            try:
                self._analyses[analyse] = analyse(self)
            except CannotRun as obstacle:
                self._analyses[analyse] = obstacle
        found: Analysis = self._analyses[analyse]
        if isinstance(found, CannotRun):
            raise CannotRun(str(found))
        return found


def _check_loss(backward: TapedBackward) -> None:
    expected = backward.loss_in_step
    if not expected.isfinite().all():
        raise CannotRun("the step's loss is not finite")
    tolerance = _LOSS_TOLERANCE_16_BIT if backward.uses_16_bit_floats else _LOSS_TOLERANCE
    error = (run_tape([backward.loss])[backward.loss] - expected).abs().max()
    if not error <= tolerance * max(float(expected.abs().max()), _LOSS_NEAR_ZERO):
        raise CannotRun(
            "the taped ops do not give the step's loss again, so something outside torch's "
            "dispatcher has changed a tensor"
        )
