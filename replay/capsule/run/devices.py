"""Runs a tape's ops on a device of another type than they were taped on."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.capsule.arguments import converted
from ranktrace._replay.capsule.index import Index, Op, views_of
from ranktrace._replay.capsule.typed import Malformed
from ranktrace._tracer.format.errors import TraceError

CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
_aten: Any = torch.ops.aten


class Devices:
    """What was on an accelerator moves to the target. If nothing was, everything does."""

    def __init__(self, index: Index, wanted: str | None) -> None:
        self._index = index
        kinds = {storage.device for storage in index.storages} - {"cpu"}
        if len(kinds) > 1:
            raise Malformed("it has storages on several types of accelerator")
        self.taped = min(kinds, default="cpu")
        if wanted is None and not _is_here(self.taped):
            raise TraceError(
                f"the capsule was taped on {self.taped}, which this machine lacks; "
                "add --device cpu to run it within a tolerance"
            )
        self.target = _parse(self.taped if wanted is None else wanted)

    def place(self, kind: str) -> torch.device:
        return self.target if kind == self.taped else CPU

    def home(self, op: Op) -> str:
        """The type of device that it ran on."""
        storages = (self._index.views[view].storage for view in views_of(op))
        kinds = (self._index.storages[storage].device for storage in storages)
        return self.taped if self.taped in kinds else "cpu"


def set_generator(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def run_abroad(operator: Any, op: Op, home: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Its arguments lie on another type of device than `home`."""
    if op.generator:  # only the generator that drew those numbers can draw them again
        return _run_converted(operator, args, kwargs, _to_cpu)
    try:
        return _TRANSLATIONS.get(op.name, operator)(*args, **kwargs)
    except RuntimeError:
        # Devices differ in their kernels, and in the dtypes that one call may mix.
        if home == "cpu":
            return _run_converted(operator, args, kwargs, _to_cpu)
        widen = functools.partial(widened, narrow=_HALVES, wide=torch.float32)
        function = _TRANSLATIONS.get(op.name, operator)
        return _run_converted(function, without_half_to_float(op, args), kwargs, widen)


def widened(value: Any, narrow: tuple[torch.dtype, ...], wide: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(wide) if value.dtype in narrow else value
    return wide if isinstance(value, torch.dtype) and value in narrow else value


def without_half_to_float(op: Op, args: list[Any]) -> list[Any]:
    """For inputs that have been widened already."""
    is_softmax = op.name in ("aten._softmax.default", "aten._log_softmax.default")
    return [*args[:2], False] if is_softmax else args


def dropped_out(values: torch.Tensor, probability: float, mask: torch.Tensor) -> torch.Tensor:
    """What `native_dropout` returns, given the mask that it drew."""
    return values * mask * (1 / (1 - probability) if probability < 1 else 0)


def _run_converted(
    function: Any, args: list[Any], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    """What it writes into its converted arguments is copied back."""
    pairs: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def note(value: Any) -> Any:
        if (new := convert(value)) is not value and isinstance(value, torch.Tensor):
            pairs.append((value, new, new.clone()))
        return new

    result = function(*converted(args, note), **converted(kwargs, note))
    for original, new, before in pairs:
        if 0 not in original.stride() and not torch.equal(new, before):
            original.copy_(new)
    return result


def _to_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return CPU if isinstance(value, torch.device) else value


def _cudnn_batch_norm_backward(
    values: Any, gradient: Any, weight: Any, *statistics_epsilon_and_reserve: Any
) -> Any:
    *statistics, epsilon, _ = statistics_epsilon_and_reserve
    arguments = (gradient, values, weight, *statistics, True, epsilon, [True] * 3)
    return _aten.native_batch_norm_backward.default(*arguments)


# Storing these ops' results would store every activation of a convolutional network.
_TRANSLATIONS: dict[str, Any] = {
    "aten.cudnn_batch_norm.default": _aten.native_batch_norm.default,
    "aten.cudnn_batch_norm_backward.default": _cudnn_batch_norm_backward,
}


def _is_here(kind: str) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return kind == "cpu" or (accelerator is not None and accelerator.type == kind)


def _parse(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise TraceError(f"'{name}' is no device, such as cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return CPU
    if not _is_here(device.type) or (device.index or 0) >= torch.accelerator.device_count():
        raise TraceError(f"this machine has no device '{name}'")
    return torch.device(device.type, device.index or 0)
