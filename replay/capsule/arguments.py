"""Stores an op's arguments as JSON, reads them back, and finds the tensors in nested values.

Numbers, strings and lists stay as they are. Anything else becomes an object with one key that says
what it is, such as {"view": 3} for a tensor.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ranktrace._replay.capsule.index import DTYPES, MalformedCapsule, OpEntry, unexpanded_shape

# No ATen op takes lists that are nested deeper, so a capsule that has them is crafted.
_MAX_DEPTH = 3
_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_CONSTANTS = {name: getattr(torch, name) for name in (*DTYPES, "strided", *_MEMORY_FORMATS)}
_CONSTANT_NAMES = {constant: name for name, constant in _CONSTANTS.items()}
_FLOAT_BITS = re.compile(r"[0-9a-f]{16}")


class NotEncodable(Exception):
    """A tensor or an argument is of a kind that a capsule cannot hold."""


def encode_argument(value: Any, view_of: Callable[[torch.Tensor], int]) -> Any:
    """Return an argument as JSON. `view_of` gives a tensor's number among the tape's views."""
    if isinstance(value, torch.Tensor):
        return {"view": view_of(value)}
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"bits": struct.pack(">d", value).hex()}
    if isinstance(value, list | tuple):
        return [encode_argument(item, view_of) for item in value]
    if isinstance(value, complex):
        return {"complex": encode_argument([value.real, value.imag], view_of)}
    if isinstance(value, torch.Generator):
        return None  # its state is stored with the op, and goes to the default generator
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"constant": constant_name(value)}
    raise NotEncodable


def constant_name(value: Any) -> str:
    """Return the name of a dtype, a layout or a memory format."""
    if value not in _CONSTANT_NAMES:
        raise NotEncodable
    return _CONSTANT_NAMES[value]


def decode_arguments(
    op: OpEntry, tensor_of: Callable[[int], torch.Tensor], device_of: Callable[[str], torch.device]
) -> tuple[list[Any], dict[str, Any]]:
    """Return an op's positional and keyword arguments. Raise MalformedCapsule for unknown ones."""

    def decode(value: Any, depth: int) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list() if depth < _MAX_DEPTH:
                return [decode(item, depth + 1) for item in value]
            case {"view": int(view)}:
                return tensor_of(view)
            case {"constant": str(name)} if name in _CONSTANTS:
                return _CONSTANTS[name]
            case {"device": str(device_type)}:
                return device_of(device_type)
            case {"bits": str(bits)} if _FLOAT_BITS.fullmatch(bits):
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case {"complex": [_, _] as pair} if depth < _MAX_DEPTH:
                parts = decode(pair, depth + 1)
                if all(type(part) is float for part in parts):
                    return complex(*parts)
        raise MalformedCapsule("an op has an argument of no known kind")

    return decode(op.args, 0), {name: decode(value, 0) for name, value in op.kwargs.items()}


def nested_tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested lists and tuples, in order."""
    return [each for each in _leaves(value) if isinstance(each, torch.Tensor)]


def returned_tensors(result: Any) -> dict[int, torch.Tensor]:
    """Return an op's results by `OpOutput.position`. An undefined tensor takes up a position."""
    slots = enumerate(tensor_slots(result))
    return {position: tensor for position, tensor in slots if tensor is not None}


def tensor_slots(result: Any) -> list[torch.Tensor | None]:
    """Return the tensors among an op's results, with None for each undefined one."""
    return [each for each in _leaves(result) if each is None or isinstance(each, torch.Tensor)]


def map_arguments(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Copy nested lists and dicts, with `convert` applied to everything else in them."""
    if isinstance(value, dict):
        return {name: map_arguments(item, convert) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_arguments(item, convert) for item in value]
    return convert(value)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the tensor without the repetitions that `expand` makes."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided(unexpanded_shape(tensor.shape, strides), strides)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
