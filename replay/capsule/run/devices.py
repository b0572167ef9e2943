"""Chooses the device that a tape runs on, and runs ops that were taped on another type."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.capsule.arguments import map_arguments
from ranktrace._replay.capsule.index import CapsuleIndex, MalformedCapsule, OpEntry, views_of
from ranktrace._tracer.format.errors import TraceError

CPU = torch.device("cpu")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_aten: Any = torch.ops.aten


class DeviceMap:
    """Moves what was taped on an accelerator to the target device, or else everything."""

    def __init__(self, index: CapsuleIndex, wanted: str | None) -> None:
        self._index = index
        accelerators = {storage.device for storage in index.storages} - {"cpu"}
        if len(accelerators) > 1:
            raise MalformedCapsule("it has storages on several types of accelerator")
        self._taped_type = accelerators.pop() if accelerators else "cpu"
        if wanted is None and not _is_available(self._taped_type):
            raise TraceError(
                f"the capsule was taped on {self._taped_type}, which this machine lacks; "
                "add --device cpu to run it within a tolerance"
            )
        self.target = _parse_device(self._taped_type if wanted is None else wanted)

    def device_for(self, taped_type: str) -> torch.device:
        """Return the device that stands for a type of device on the tape."""
        return self.target if taped_type == self._taped_type else CPU

    def taped_type_of(self, op: OpEntry) -> str:
        """Return the type of device that an op ran on when it was taped."""
        storages = [self._index.views[view].storage for view in views_of(op)]
        if any(self._index.storages[each].device == self._taped_type for each in storages):
            return self._taped_type
        return "cpu"


def set_default_generator(device: torch.device, state: torch.Tensor) -> None:
    """Give a device's default generator a taped state."""
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def run_on_other_device(
    operator: Any, op: OpEntry, taped_type: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Run an op whose arguments lie on another type of device than `taped_type`."""
    if op.generator:  # only the CPU's generator can draw those numbers again
        return _run_converted(operator, args, kwargs, _to_cpu)
    function = _PORTABLE_EQUIVALENTS.get(op.name, operator)
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        # Devices differ in their kernels, and in the dtypes that one call may mix.
        if taped_type == "cpu":
            return _run_converted(operator, args, kwargs, _to_cpu)
        to_float32 = functools.partial(widened, narrow=_HALF_DTYPES, wide=torch.float32)
        return _run_converted(function, without_half_to_float(op, args), kwargs, to_float32)


def widened(value: Any, narrow: tuple[torch.dtype, ...], wide: torch.dtype) -> Any:
    """Convert a tensor, or a dtype argument, from any of the `narrow` dtypes to `wide`."""
    if isinstance(value, torch.Tensor):
        return value.to(wide) if value.dtype in narrow else value
    return wide if isinstance(value, torch.dtype) and value in narrow else value


def without_half_to_float(op: OpEntry, args: list[Any]) -> list[Any]:
    """Turn off a softmax's argument `half_to_float`, which fails once its input is widened."""
    is_softmax = op.name in ("aten._softmax.default", "aten._log_softmax.default")
    return [*args[:2], False] if is_softmax else args


def apply_dropout_mask(
    values: torch.Tensor, probability: float, mask: torch.Tensor
) -> torch.Tensor:
    """Return what `native_dropout` does, given the mask that it drew."""
    scale = 1 / (1 - probability) if probability < 1 else 0
    return values * mask * scale


def _run_converted(
    function: Any, args: list[Any], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    """Call a function on converted arguments, and copy back what it writes into them."""
    conversions = []

    def convert_and_note(value: Any) -> Any:
        converted = convert(value)
        if isinstance(value, torch.Tensor) and converted is not value:
            conversions.append((value, converted, converted.clone()))
        return converted

    args = map_arguments(args, convert_and_note)
    kwargs = map_arguments(kwargs, convert_and_note)
    result = function(*args, **kwargs)
    for original, converted, before in conversions:
        is_expanded = 0 in original.stride()
        if not is_expanded and not torch.equal(converted, before):
            original.copy_(converted)
    return result


def _to_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return CPU if isinstance(value, torch.device) else value


def _cudnn_batch_norm_backward(values: Any, gradient: Any, weight: Any, *others: Any) -> Any:
    *statistics, epsilon, _reserve = others
    is_training = True
    wanted_gradients = [True, True, True]
    return _aten.native_batch_norm_backward.default(
        gradient, values, weight, *statistics, is_training, epsilon, wanted_gradients
    )


# Storing these ops' results as data would store every activation of a convolutional network.
_PORTABLE_EQUIVALENTS: dict[str, Any] = {
    "aten.cudnn_batch_norm.default": _aten.native_batch_norm.default,
    "aten.cudnn_batch_norm_backward.default": _cudnn_batch_norm_backward,
}


def _is_available(device_type: str) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device_type == "cpu" or (accelerator is not None and accelerator.type == device_type)


def _parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise TraceError(f"'{name}' is no device, such as cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return CPU
    number = device.index or 0
    if not _is_available(device.type) or number >= torch.accelerator.device_count():
        raise TraceError(f"this machine has no device '{name}'")
    return torch.device(device.type, number)
