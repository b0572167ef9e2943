"""Measures whether an error among the activations changes the gradient.

Many do not: the difference of two equal models is rounding noise, and padding is never scored.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ranktrace._replay.subjects.backward.folding import fold
from ranktrace._replay.subjects.backward.tape import Read, TapeOp
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.rounding.loss import InformationLoss, loss_along, ops_behind
from ranktrace._replay.subjects.rounding.shadow import WrongActivations, call_widened, is_layer

_MIN_EFFECT = 0.1
# If layers follow, any change makes them round anew. In a deep 16-bit model, that alone moves the
# gradient by up to a fifth.
_MIN_EFFECT_THROUGH_LAYERS = 0.3


def loss_with_effect(backward: TapedBackward, wrong: WrongActivations) -> InformationLoss | None:
    """Do the arithmetic behind some wrong values in float32, and see if the gradient changes."""
    repaired = ops_behind(wrong)
    real, better = backward.shared(_gradient), _gradient(backward, repaired)
    size = max(float(real.norm()), float(better.norm()))
    effect = float((real - better).norm()) / size if size else 0.0
    least = _MIN_EFFECT_THROUGH_LAYERS if _feeds_layer(backward, repaired) else _MIN_EFFECT
    if not math.isfinite(effect) or effect < least:
        return None
    worst = max(wrong, key=lambda value: value.error)
    measured = (
        f"the result of {worst.op.name} is off by {worst.error:.0%}, "
        f"and the gradient of the weights by {effect:.0%}"
    )
    return loss_along(worst, measured)


def _gradient(backward: TapedBackward, repaired: Collection[TapeOp] = ()) -> torch.Tensor:
    """Return the folded gradients of all trained weights, with some ops run in float32."""

    def call(op: TapeOp, arguments: dict[str, Any]) -> Sequence[Any]:
        if op in repaired:
            return call_widened(op, arguments, torch.float32)
        assert op.call is not None
        return op.call({name: _as_read(op.arguments[name], it) for name, it in arguments.items()})

    weights = [value for value in backward.readers if value.weight and value.weight.is_trained]
    run = backward.run([backward.loss], track=weights, cut_stopped=True, call=call)
    gradients = run.gradients({backward.loss: backward.seed}, weights, retain_graph=False)
    return torch.cat([torch.zeros(0), *(fold(each).float().cpu() for each in gradients)])


def _as_read(taped: Any, argument: Any) -> Any:
    """Give an argument the dtype that it had in the step."""
    if isinstance(taped, Read) and not taped.is_complex:
        return argument.to(taped.value.dtype)
    if type(taped) in (list, tuple):
        return type(taped)(map(_as_read, taped, argument))
    return argument


def _feeds_layer(backward: TapedBackward, repaired: Collection[TapeOp]) -> bool:
    changed = {value for op in repaired for value in op.results}
    for op in backward.ops:
        if op not in repaired and any(read.value in changed for read in op.reads):
            if is_layer(op):
                return True
            changed.update(op.results)
    return False
