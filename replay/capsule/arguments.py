"""An op's arguments as JSON, in which every object is a tag."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ranktrace._replay.capsule.index import DTYPES
from ranktrace._replay.capsule.typed import Malformed

_DEEPEST = 3
_CONSTANTS: dict[str, Any] = {
    name: getattr(torch, name)
    for name in (
        *DTYPES,
        "strided",
        "contiguous_format",
        "preserve_format",
        "channels_last",
        "channels_last_3d",
    )
}
_CONSTANT_NAMES = {constant: name for name, constant in _CONSTANTS.items()}


class NotEncodable(Exception):
    pass


def encode(value: Any, view_of: Callable[[torch.Tensor], int]) -> Any:
    if isinstance(value, torch.Tensor):
        return {"view": view_of(value)}
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"bits": struct.pack(">d", value).hex()}
    if isinstance(value, list | tuple):
        return [encode(item, view_of) for item in value]
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag], view_of)}
    if isinstance(value, torch.Generator):
        return None  # its state is stored with the op, and goes to the default generator
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"constant": constant_name(value)}
    raise NotEncodable


def constant_name(value: Any) -> str:
    if value not in _CONSTANT_NAMES:
        raise NotEncodable
    return _CONSTANT_NAMES[value]


def decode(
    value: Any,
    tensor_of: Callable[[int], torch.Tensor],
    device_of: Callable[[str], torch.device],
    depth: int = _DEEPEST,
) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list() if depth:
            return [decode(item, tensor_of, device_of, depth - 1) for item in value]
        case {"view": int(view)}:
            return tensor_of(view)
        case {"constant": str(name)} if name in _CONSTANTS:
            return _CONSTANTS[name]
        case {"device": str(kind)}:
            return device_of(kind)
        case {"bits": str(bits)} if len(bits) == 16 and not bits.strip("0123456789abcdef"):
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case {"complex": [_, _] as pair} if depth:
            parts = decode(pair, tensor_of, device_of, depth - 1)
            if all(type(part) is float for part in parts):
                return complex(*parts)
    raise Malformed("an op has an argument of no known kind")


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Those in nested lists, in order."""
    return [each for each in _leaves(value) if isinstance(each, torch.Tensor)]


def returned_tensors(result: Any) -> list[torch.Tensor | None]:
    """An `Output`'s position counts these. An undefined tensor keeps its place."""
    return [each for each in _leaves(result) if each is None or isinstance(each, torch.Tensor)]


def converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """With `convert` applied to all that is no list or dict."""
    if isinstance(value, dict):
        return {name: converted(item, convert) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [converted(item, convert) for item in value]
    return convert(value)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repetitions that `expand` makes."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    shape = [n if stride else min(n, 1) for n, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
