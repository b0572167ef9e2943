"""Measures how far the outputs of an export are from those of the trained model."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ranktrace._replay.subjects.isolation import isolated
from ranktrace._replay.subjects.saved.module_copies import copy_module, float_outputs, map_tensors
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.tensors.named import tensors_in

# Folding and merging in float32 change an output by 1e-6, TF32 by 1e-3, and 16 bits by up to 3e-2.
_TOLERANCE = 1e-3
_TOLERANCE_ON_GPU = 1e-2
_TOLERANCE_IN_16_BITS = 0.1
_MASKED = 1e4  # a larger magnitude is a masked logit, whose value means nothing


class OutputPair(NamedTuple):
    """The export's main output and the trained model's nearest one, in float64 on the CPU."""

    exported: torch.Tensor
    trained: torch.Tensor
    place: int  # among the export's outputs

    @property
    def distance(self) -> float:
        """The norm of their difference, relative to the larger of theirs."""
        if self.trained.isfinite().all() and not self.exported.isfinite().all():
            return math.inf
        size = max(self.trained.norm(), self.exported.norm())
        return float((self.exported - self.trained).norm() / size) if size else 0.0

    @property
    def keeps_order(self) -> bool:
        """Whether the export's may be the other after a softmax, a rescaling or a clamp."""
        if not self.trained.dim():
            return False
        for dim in (0, -1):
            if self.trained.shape[dim] > 1:
                in_order = self.exported.gather(dim, self.trained.argsort(dim))
                is_rising = (in_order.diff(dim=dim) >= -1e-6 * in_order.abs().max()).all()
                if is_rising and in_order.diff(dim=dim).any():
                    return True
        return False


def tolerance_for(outputs: list[torch.Tensor], *, is_rounded: bool) -> float:
    """Return the distance that rounding alone may give."""
    if is_rounded or any(tensor.itemsize == 2 for tensor in outputs):
        return _TOLERANCE_IN_16_BITS
    return _TOLERANCE if all(tensor.is_cpu for tensor in outputs) else _TOLERANCE_ON_GPU


def nearest_pair(exported: list[torch.Tensor], trained: list[torch.Tensor]) -> OutputPair | None:
    """Pair the export's largest output that has the shape of any of the trained model's."""
    for place in sorted(range(len(exported)), key=lambda index: -exported[index].numel()):
        pairs = []
        for other in trained:
            if other.squeeze().shape == exported[place].squeeze().shape:
                own, other = (each.to("cpu", torch.float64) for each in (exported[place], other))
                own, other = own.squeeze(), other.squeeze()
                masked = (own < -_MASKED) & (other < -_MASKED)
                own, other = own.masked_fill(masked, 0), other.masked_fill(masked, 0)
                pairs.append(OutputPair(own, other, place))
        if pairs:
            return min(pairs, key=lambda pair: pair.distance)
    return None


def reach_of_update(export: Module, inputs: Any, pair: OutputPair, size: float) -> float:
    """Return how much of a pair's distance an update could explain, to first order.

    The update moves every weight of the export by `size`, each in the direction that helps most.
    """
    module = copy_module(export, lambda tensor: tensor.detach().clone())
    weights = [
        weight.requires_grad_() for weight in module.parameters() if weight.is_floating_point()
    ]
    difference = pair.trained - pair.exported
    direction = difference / difference.norm()
    args, kwargs = map_tensors(inputs, lambda tensor: tensor.to(weights[0].device, copy=True))
    try:
        with isolated("the model", ()), torch.enable_grad():
            output = float_outputs(module(*args, **kwargs))[pair.place].squeeze()
            gradients = torch.autograd.grad(
                output, weights, direction.to(output), allow_unused=True
            )
    except RuntimeError as error:
        raise CannotRun("the export has no gradient, by which to allow for an update") from error
    reach = size * sum(float(each.abs().sum()) for each in gradients if each is not None)
    return reach / float(max(pair.trained.norm(), pair.exported.norm()))


def are_alike(first: Any, second: Any) -> bool:
    """Return whether two inputs may be of one distribution, and not one raw and one normalised."""
    for one, other in zip(tensors_in(first), tensors_in(second), strict=False):
        a, b = one.tensor, other.tensor
        if a.is_floating_point() != b.is_floating_point():
            return False
        if a.is_floating_point() and min(a.numel(), b.numel()) > 1 and not a.is_sparse:
            spreads = float(a.float().std()), float(b.float().std())
            shift = abs(float(a.float().mean()) - float(b.float().mean()))
            if max(spreads) > 2 * min(spreads) or shift > max(spreads) / 2:
                return False
    return True
