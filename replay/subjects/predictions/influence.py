"""One run of the tape, through which gradients are sent back to the inputs many times.

No gradient of a weight is computed, so each pass costs about as much as a forward pass.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from ranktrace._replay.subjects.backward.rerun import call_unchanged
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, reads_in
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.heads import Head
from ranktrace._replay.subjects.predictions.inputs import ModelInput

# An influence counts if it is above this share of the strongest. A masked input has none at all,
# but a convolution by FFT leaves rounding errors of up to 1e-6.
NOISE = 1e-5

Influences = dict[ModelInput, torch.Tensor]  # the size of the derivative at each element


def significant(influence: torch.Tensor) -> torch.Tensor:
    """Return where an influence or a gradient is more than rounding."""
    sizes = influence.abs().nan_to_num(0.0, posinf=0.0)
    return sizes > NOISE * sizes.max().float()


class GradientWatcher(Protocol):
    """Sees the gradients at each op, from the loss backwards. What it returns replaces them."""

    def at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> torch.Tensor | None:
        """See the gradient that arrives at an op's result, from all of its readers."""

    def at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> torch.Tensor | None:
        """See the gradient that an op sends to one operand."""


class _Hooks:
    """The graph refers to this, so this must not refer to the graph, or neither would be freed."""

    def __init__(self, skipped: set[TapeOp]) -> None:
        self.watcher: GradientWatcher | None = None
        self._skipped = skipped

    def call(self, op: TapeOp, arguments: dict[str, Any]) -> Sequence[Any]:
        if op in self._skipped:
            with torch.no_grad():
                return call_unchanged(op, arguments)
        for name, argument in op.arguments.items():
            tensors = arguments[name] if type(argument) in (list, tuple) else [arguments[name]]
            tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
            for read, tensor in zip(reads_in([argument]), tensors, strict=False):
                if tensor.requires_grad:
                    tensor.register_hook(functools.partial(self._at_operand, op, read))
        results = _call_with_fixed_statistics(op, arguments)
        for output, result in zip(op.outputs, results, strict=False):
            if output is not None and result is not None and result.requires_grad:
                result.register_hook(functools.partial(self._at_output, op, output))
        return results

    def _at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor | None) -> Any:
        if self.watcher is None or gradient is None:
            return None
        return self.watcher.at_operand(op, read, gradient)

    def _at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor | None) -> Any:
        if self.watcher is None or gradient is None:
            return None
        return self.watcher.at_output(op, read, gradient)


def _call_with_fixed_statistics(op: TapeOp, arguments: dict[str, Any]) -> Sequence[Any]:
    """BatchNorm mixes samples and positions on purpose, so its statistics are constants here.

    InstanceNorm calls the same op on a batch of one, and keeps its dependence.
    """
    x = arguments.get("input")
    if "batch_norm" not in op.name or x is None or not arguments.get("training", True):
        return call_unchanged(op, arguments)
    if len(x) == 1 and arguments.get("running_mean") is None:
        return call_unchanged(op, arguments)
    with torch.no_grad():
        normalised, *others = call_unchanged(op, arguments)
        variance = x.float().var([0, *range(2, x.dim())], correction=0, keepdim=True)
        slope = (variance + arguments.get("eps", arguments.get("epsilon"))).rsqrt()
        if arguments.get("weight") is not None:
            slope = slope * arguments["weight"].view(slope.shape)
    return [normalised + (x - x.detach()) * slope.to(x.dtype), *others]


class InfluenceProbe:
    """The autograd graph from the inputs to the loss, which passes `detach` and `no_grad` too."""

    def __init__(
        self, backward: TapedBackward, inputs: list[ModelInput], heads: list[Head]
    ) -> None:
        self._inputs = inputs
        self._loss_seed = {backward.loss: backward.seed}
        # The graph of a fused head would hold all the logits that the head exists to avoid.
        fused = {op for head in heads if head.is_fused and head.row_losses for op in head.ops}
        self._hooks = _Hooks(fused)
        tracked = [read for each in inputs for read in each.reads]
        tracked += [read for head in heads for read in (head.read, head.row_losses) if read]
        wanted = [backward.loss, *(head.target for head in heads if head.target)]
        self._run = backward.run(wanted, track=tracked, call=self._hooks.call)

    def tensor(self, read: Read) -> torch.Tensor:
        """Return a head's predictions or targets."""
        return self._run[read].detach()

    def slopes(self, reads: list[Read]) -> list[torch.Tensor]:
        """Return the derivatives of the loss with respect to heads' predictions or row losses."""
        return self._run.gradients(self._loss_seed, reads)

    def influences(
        self, seeds: Mapping[Read, torch.Tensor], watcher: GradientWatcher | None = None
    ) -> Influences:
        """Send gradients back from some predictions, and return what arrives at each input."""
        reads = [read for each in self._inputs for read in each.reads]
        with self._watched_by(watcher):
            gradients = iter(self._run.gradients(seeds, reads))
        found = {}
        for each in self._inputs:
            found[each] = each.influence_from([next(gradients) for _ in each.reads])
        return found

    def influences_on_loss(self, watcher: GradientWatcher | None = None) -> Influences:
        """Return the influence of each input on the loss as a whole."""
        return self.influences(self._loss_seed, watcher)

    @contextlib.contextmanager
    def _watched_by(self, watcher: GradientWatcher | None) -> Iterator[None]:
        self._hooks.watcher = watcher
        try:
            yield
        finally:
            self._hooks.watcher = None
