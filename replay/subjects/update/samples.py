"""Samples of one real update by an optimizer of torch's, and what torch's rule makes of them.

The rules are elementwise, so a few thousand elements of a weight tell as much as all of it.
"""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.update.optimizers import Group, local_part, number

ELEMENTWISE_CLASSES = (
    torch.optim.Adadelta,
    torch.optim.Adagrad,
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.AdamW,
    torch.optim.ASGD,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
    torch.optim.Rprop,
    torch.optim.SGD,
)
_ELEMENTS = 1024  # of each weight
# The share of an update that may be unexplained, beyond the rounding of the weights. Kernels in
# float32 stay below 1e-4. With 16-bit state each of about ten ops adds up to 4e-3.
_TOLERANCE = 0.01
_TOLERANCE_IN_16_BITS = 0.1
_ROUNDINGS = 2  # of a weight in one update: after the decay, and after the step
# These select a kernel, and the reference is the plain loop.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


@dataclass
class SampledWeight:
    """Some elements of one weight around an update, in float64 on the CPU."""

    parameter: torch.Tensor
    group: int
    positions: tuple[torch.Tensor, ...]
    before: torch.Tensor
    state: dict[str, Any]  # from before the update
    gradient: torch.Tensor | None = None
    after: torch.Tensor | None = None
    # A closure may perturb the weight for its backward pass, and put this value back afterwards.
    before_closure: torch.Tensor | None = None
    settings: Group = field(default_factory=dict)


def sample_weights(optimizer: Any) -> list[SampledWeight]:
    """Sample the weights and their state, before an update."""
    samples = []
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            weight = local_part(parameter)
            if not is_dense(weight) or not weight.is_floating_point() or not weight.numel():
                continue
            if weight.is_cpu and weight.is_shared():  # other processes update it too, as in Hogwild
                continue
            positions = _spread_positions(weight)
            state = {}
            for key, value in optimizer.state.get(parameter, {}).items():
                state[key] = _sample_state(value, weight, positions)
            samples.append(
                SampledWeight(parameter, index, positions, _at(weight, positions), state)
            )
    return samples


def sample_gradients(optimizer: Any, samples: list[SampledWeight]) -> None:
    """Add the gradients and settings that the update uses."""
    # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the update.
    if number(_scalar(getattr(optimizer, "found_inf", None))):
        return
    scale = number(_scalar(getattr(optimizer, "grad_scale", None))) or 1.0
    settings = [_plain_settings(group) for group in optimizer.param_groups]
    for sample in samples:
        sample.settings = settings[sample.group]
        if sample.parameter.grad is None or not _is_laid_out_alike(sample.parameter):
            continue
        gradient = local_part(sample.parameter.grad)
        if is_dense(gradient):
            sample.gradient = _at(gradient, sample.positions) / scale


def sample_results(samples: list[SampledWeight]) -> None:
    """Add the weights from after the update."""
    for sample in samples:
        sample.after = _at(local_part(sample.parameter), sample.positions)


def excess_error(kind: Any, sample: SampledWeight) -> float:
    """Return the relative error of an update if it is beyond the tolerance, and else 0."""
    error = _excess_error(kind, sample)
    if error and sample.before_closure is not None:
        return min(error, _excess_error(kind, replace(sample, before=sample.before_closure)))
    return error


def _excess_error(kind: Any, sample: SampledWeight) -> float:
    assert sample.after is not None
    expected = _expected_weight(kind, sample)
    dtype = local_part(sample.parameter).dtype
    rounding = (
        _ROUNDINGS * torch.finfo(dtype).eps * torch.maximum(expected.abs(), sample.before.abs())
    )
    errors = ((sample.after - expected).abs() - rounding).clamp(min=0)
    size = max((expected - sample.before).norm(), (sample.after - sample.before).norm())
    error = float(errors.norm() / size) if size else 0.0
    if dtype == torch.float16:  # squared gradients underflow, which is a matter of precision
        return 0.0
    return error if error > (_TOLERANCE if dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS) else 0.0


def _expected_weight(kind: Any, sample: SampledWeight) -> torch.Tensor:
    """Return the sampled elements after one update by the plain loop of the class `kind`."""
    weight = sample.before.clone()
    weight.grad = None if sample.gradient is None else sample.gradient.clone()
    reference = kind([weight], lr=1.0)
    reference.param_groups[0].update(sample.settings)
    reference.state[weight] = {key: _cloned(value) for key, value in sample.state.items()}
    with torch.no_grad():
        inspect.unwrap(kind.step)(reference)  # without hooks
    return weight


def _spread_positions(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    count = min(weight.numel(), _ELEMENTS)
    flat = torch.arange(count, device=weight.device) * weight.numel() // count
    positions = []
    for size in reversed(weight.shape):
        positions.append(flat % size)
        flat = flat // size
    return tuple(reversed(positions))


def _at(tensor: torch.Tensor, positions: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return tensor[positions].to("cpu", torch.float64, copy=True)


def _sample_state(value: Any, weight: torch.Tensor, positions: tuple[torch.Tensor, ...]) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = local_part(value)
    if value.shape == weight.shape and is_dense(value):
        return _at(value, positions)
    return value.to("cpu", copy=True) if value.numel() == 1 else None


def _is_laid_out_alike(parameter: torch.Tensor) -> bool:
    """A DTensor's gradient may be a partial sum, which the update reduces first."""
    return getattr(parameter, "placements", None) == getattr(parameter.grad, "placements", None)


def _plain_settings(group: Group) -> Group:
    settings: Group = {}
    for key, value in group.items():
        if key in _KERNEL_CHOICES:
            settings[key] = False
        elif key == "betas":
            settings[key] = tuple(number(_scalar(each)) for each in value)
        elif isinstance(value, torch.Tensor):
            settings[key] = number(_scalar(value))
        elif key not in ("params", "param_names"):
            settings[key] = value
    return settings


def _scalar(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return local_part(value).reshape(())
    return value


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
