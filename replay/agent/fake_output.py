"""Stands in for a model's output in dry steps, after the pattern of one that it really gave.

No tensor of the real output is kept. Of each, a small part is copied to the host and later
repeated to the shape that is needed, so that probabilities and indices stay valid.
"""

import copy
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.fingerprint.accelerator import is_capturing
from ranktrace._tracer.runtime.tensors.named import tensors_in

# This reaches the tensors of a key-value cache inside a model's output.
_MAX_DEPTH = 6
_MAX_ITEMS = 4096  # a longer list is data, and is passed on as it is
_MAX_KEPT_BYTES = 1 << 20  # of each tensor; a row of logits for a large vocabulary fits
# A half is valid as a probability, as a standard deviation and as the argument of a logarithm.
_FILL_VALUE = 0.5
_PLAIN_VALUES = (type(None), bool, int, float, str, bytes)

Shapes = dict[str, list[int]]  # by the names that the recorder gives the tensors
# Where a call's arguments have a size: a tensor's name and axis, or an integer's name and None.
SizeSource = tuple[str, int | None]


class CallArguments:
    """The arguments of one forward pass. It must not outlive the call."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.values = {str(position): value for position, value in enumerate(args)} | dict(kwargs)
        self.shapes: Shapes = {}
        self.sizes: dict[SizeSource, int] = {}
        for named in tensors_in(self.values):
            if not named.tensor.is_nested:
                self.shapes[named.name] = list(named.tensor.shape)
                for axis, size in enumerate(named.tensor.shape):
                    self.sizes[named.name, axis] = size
        for name, value in self.values.items():
            if type(value) is int and value > 0:  # such as `logits_to_keep`
                self.sizes[name, None] = value

    def signature(self) -> Hashable:
        """Return what may decide the output's structure: all but sizes and contents."""
        parts: list[tuple[object, ...]] = []
        for name, value in self.values.items():
            if isinstance(value, torch.Tensor):
                parts.append((name, value.dim(), value.dtype))
            elif isinstance(value, bool):
                parts.append((name, value))
            else:
                parts.append((name, type(value)))
        return tuple(parts)

    def name_of(self, value: object) -> str | None:
        """Return the name of the argument that is this very object, such as a cache."""
        if isinstance(value, (*_PLAIN_VALUES, torch.Tensor)):
            return None
        for name, argument in self.values.items():
            if argument is value:
                return name
        return None


class TensorPattern:
    """The pattern of one real tensor, from which others like it are made."""

    def __init__(self, tensor: torch.Tensor, sizes: Mapping[SizeSource, int]) -> None:
        """`sizes` are those of the arguments from which the tensor was computed."""
        self._device = tensor.device
        self._requires_grad = tensor.requires_grad
        self._is_resizable = _is_plain(tensor)
        self._shape = list(tensor.shape) if self._is_resizable else []
        part = _leading_part(tensor.detach()) if self._is_resizable else tensor.detach()
        if is_capturing(tensor.device):  # there are no values yet, and a copy would spoil the graph
            self.values = torch.full(part.shape, _FILL_VALUE, device="cpu").to(part.dtype)
        else:
            self.values = part.to("cpu", copy=True)
        # For each axis, the arguments' sizes that it has always equalled.
        self._sources = []
        for size in self._shape:
            self._sources.append([source for source in sizes if sizes[source] == size])

    def learn_from(self, earlier: "TensorPattern") -> None:
        """Rule out the sizes that an earlier tensor in the same place did not follow."""
        if len(earlier._shape) == len(self._shape):
            for ours, theirs in zip(self._sources, earlier._sources, strict=True):
                ours[:] = [source for source in ours if source in theirs]

    def make(self, sizes: Mapping[SizeSource, int], shape: list[int] | None = None) -> torch.Tensor:
        """Return a new tensor of this shape, or by default of one that follows these sizes."""
        if not self._is_resizable:
            return self._on_device(self.values).clone()
        if shape is None or len(shape) != len(self._shape):
            shape = [self._size_of(axis, sizes) for axis in range(len(self._shape))]
        values = self.values
        if not values.numel():
            values = values.new_zeros([1] * len(shape))
        for axis, size in enumerate(shape):
            if values.shape[axis] not in (1, size):
                repeating = torch.arange(size, device="cpu") % values.shape[axis]
                values = values.index_select(axis, repeating)
        return self._on_device(values).expand(shape).clone(memory_format=torch.contiguous_format)

    def _on_device(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device).detach().requires_grad_(self._requires_grad)

    def _size_of(self, axis: int, sizes: Mapping[SizeSource, int]) -> int:
        """Sizes can be equal by chance, so an argument's other axes are only a last resort."""
        sources = self._sources[axis]
        likely = [source for source in sources if source[1] in (axis, None)]
        for source in likely or sources:
            if sizes.get(source, self._shape[axis]) != self._shape[axis]:
                return sizes[source]
        return self._shape[axis]


@dataclass(frozen=True, slots=True)
class _ReturnedArgument:
    name: str


class FakeOutput:
    """The pattern of a whole output: its containers, and a `TensorPattern` for each tensor."""

    def __init__(self, output: Any, arguments: CallArguments, earlier: "FakeOutput | None") -> None:
        """`earlier` is the pattern of the last call that was made in the same way."""
        self._tensors: dict[str, TensorPattern] = {}

        def to_pattern(name: str, value: Any) -> Any:
            if (argument := arguments.name_of(value)) is not None:
                return _ReturnedArgument(argument)
            if not isinstance(value, torch.Tensor):
                return value
            fake = self._tensors[name] = TensorPattern(value, arguments.sizes)
            if earlier and name in earlier._tensors:
                fake.learn_from(earlier._tensors[name])
            return fake.values

        self._template = _map_values(output, to_pattern)

    def make(self, arguments: CallArguments, recorded: Shapes) -> Any:
        """Return a new output, on which the script can compute a loss and call backward.

        Its tensors have the `recorded` shapes, and the others follow the arguments' sizes.
        """

        def from_pattern(name: str, value: Any) -> Any:
            if isinstance(value, _ReturnedArgument):
                return arguments.values[value.name]
            if isinstance(value, torch.Tensor):
                return self._tensors[name].make(arguments.sizes, recorded.get(name))
            return value

        return _map_values(self._template, from_pattern)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one dense array, and not sharded, sparse, nested or quantised."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _leading_part(tensor: torch.Tensor) -> torch.Tensor:
    """Cut the first axes to one element each, until the rest is small enough to keep."""
    for axis in range(tensor.dim()):
        if math.prod(tensor.shape) * tensor.itemsize > _MAX_KEPT_BYTES:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _may_hold_activations(value: Any) -> bool:
    """Whether an object is a record, such as a dataclass or a distribution, and not code."""
    if callable(value) or isinstance(value, ModuleType | Enum):
        return False
    return isinstance(getattr(value, "__dict__", None), dict)


def _map_values(
    value: Any, convert: Callable[[str, Any], Any], name: str = "", depth: int = 0
) -> Any:
    """Copy a nested value with its parts converted. They are named as the recorder does.

    What `convert` returns unchanged is searched further.
    """
    converted = convert(name or "0", value)
    if converted is not value or isinstance(value, torch.Tensor) or depth == _MAX_DEPTH:
        return converted

    def map_item(key: Any, item: Any) -> Any:
        return _map_values(item, convert, f"{name}.{key}" if name else str(key), depth + 1)

    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        items = [map_item(index, item) for index, item in enumerate(value)]
        if isinstance(value, tuple) and all(map(operator.is_, items, value)):
            return value
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_item(key, item)
        return mapping
    if not _may_hold_activations(value):
        return value
    attributes = {key: map_item(key, item) for key, item in vars(value).items()}
    if all(item is vars(value)[key] for key, item in attributes.items()):
        return value
    record = copy.copy(value)
    vars(record).update(attributes)
    return record
