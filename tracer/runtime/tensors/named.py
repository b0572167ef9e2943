"""Finds the user's tensors, and works out which piece of which whole tensor each one is.

Probes pass tensors to the recorder as `NamedTensor`s. Adapters register finders here, which turn
a framework's sharded tensor into the plain pieces that this rank holds. A wrapper subclass, such as
a quantised weight, is turned into the plain tensors inside it.
"""

import dataclasses
import functools
import json
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, is_readable
from ranktrace._tracer.torch_private.subclasses import inner_tensors
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

# The search for tensors runs on every call, so it gives up on large or deep containers.
_MAX_TENSORS = 64
_MAX_DEPTH = 4
_ITEMS_SEARCHED_PER_TENSOR = 4
_SCALARS = frozenset({type(None), bool, int, float, str})


@dataclass(frozen=True)
class Scattered:
    """The placement of a piece that is neither a block nor a slice, such as a partial sum."""

    whole_shape: tuple[int, ...]


@dataclass(frozen=True)
class Encoded(Scattered):
    """The placement of a tensor inside a wrapper, whose elements are not the wrapper's values."""

    is_shard: bool  # the wrapper is this rank's part of the whole
    is_auxiliary: bool  # such as scales, beside the codes


class NamedTensor(NamedTuple):
    """A tensor to be read. It must not outlive the probe's call, or it would hold memory."""

    name: str
    tensor: torch.Tensor
    owner: str = ""  # the label of its model or optimizer
    replicas: str = ""  # see `replica_set`
    placement: Placement | Scattered | None = None  # within the whole; None if it is the whole
    parameter: torch.Tensor | None = None  # of which this is the gradient or optimizer state

    @property
    def layout(self) -> str:
        """The dtype, shape and placement, as the JSON that the trace stores."""
        return _layout(self.tensor.dtype, self.tensor.shape, self.placement)


# A finder returns what this rank holds of a tensor of its framework, under the user's names, and
# None for any other tensor.
PieceFinder = Callable[[NamedTensor], list[NamedTensor] | None]
piece_finders: list[PieceFinder] = []  # asked about every tensor, which slows every reading
subclass_finders: list[PieceFinder] = []  # need be asked only if a tensor is of a subclass


def local_pieces(tensors: Iterable[NamedTensor]) -> list[NamedTensor]:
    """Return the plain pieces of these tensors whose values this rank can read."""
    return [piece for piece in locate_pieces(tensors) if is_readable(piece.tensor)]


def locate_pieces(tensors: Iterable[NamedTensor]) -> list[NamedTensor]:
    """Replace each sharded or wrapped tensor by its local pieces, and leave the others."""
    finders = subclass_finders + piece_finders
    found = []
    for named in tensors:
        pieces = None
        if named.placement is None:
            for find in finders:
                pieces = find(named)
                if pieces is not None:
                    break
        if pieces is None:
            pieces = [named]
        for piece in pieces:
            if type(piece.tensor) in PLAIN_TYPES:
                found.append(piece)
            else:
                found += _unwrap(piece)
    return found


def _unwrap(named: NamedTensor) -> list[NamedTensor]:
    """Return the tensors inside a wrapper subclass, or the tensor itself if it shows none.

    The one that holds the elements keeps the name, so that it is matched with its gradient. The
    others are named like `weight.scale`. Nothing is dequantised: that would take memory and time.
    """
    wrapper = named.tensor
    inner = inner_tensors(wrapper)
    if not inner:
        return [named]
    with MetadataUnobserved():
        shape = tuple(wrapper.shape)
        elements = wrapper.numel()
        main = max(inner, key=lambda name: (inner[name].numel() == elements, inner[name].nbytes))
        holds_values = inner[main].shape == shape and inner[main].dtype == wrapper.dtype
    is_shard = named.placement is not None
    whole_shape = named.placement.whole_shape if named.placement else shape

    placement = named.placement if holds_values else Encoded(whole_shape, is_shard, False)
    pieces = [named._replace(tensor=_as_codes(inner.pop(main)), placement=placement)]
    placement = Encoded(whole_shape, is_shard, True)
    for attribute, tensor in inner.items():
        name = f"{named.name}.{attribute}"
        pieces.append(named._replace(name=name, tensor=_as_codes(tensor), placement=placement))
    return pieces


def _as_codes(tensor: torch.Tensor) -> torch.Tensor:
    """View float8 as bytes. It means nothing without its scale, and bytes are read far faster."""
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize > 1:
        return tensor
    with operators_unobserved():
        return tensor.view(torch.uint8)


def replica_set(ranks: Iterable[int]) -> str:
    """Return the stored form of "these ranks hold the same values", which is empty for one rank."""
    ordered = sorted(ranks)
    return json.dumps(ordered, separators=(",", ":")) if len(ordered) > 1 else ""


def tensors_in(value: Any, name: str = "", most: int = _MAX_TENSORS) -> list[NamedTensor]:
    """Return the tensors in nested lists, dicts and dataclasses, named like `batch.ids`."""
    found: list[NamedTensor] = []
    _search(value, name, _MAX_DEPTH, most, found)
    return found


def _search(value: Any, name: str, depth_left: int, most: int, found: list[NamedTensor]) -> None:
    # `type` and `dict.items` bypass overrides: the search must run none of the user's code.
    items: Iterable[tuple[Any, Any]]
    kind = type(value)
    if kind is torch.Tensor or issubclass(kind, torch.Tensor):
        found.append(NamedTensor(name or "0", value))
        return
    if issubclass(kind, (list, tuple)):
        items = enumerate(value)
    elif issubclass(kind, dict):
        items = dict.items(value)
    elif issubclass(kind, UserDict):
        items = value.data.items()
    elif dataclasses.is_dataclass(kind):
        items = getattr(value, "__dict__", {}).items()
    else:
        return
    if not depth_left:
        return
    for key, item in islice(items, _ITEMS_SEARCHED_PER_TENSOR * most):
        if len(found) < most and type(item) not in _SCALARS and isinstance(key, (str, int)):
            path = f"{name}.{key}" if name else str(key)
            _search(item, path, depth_left - 1, most, found)


@functools.lru_cache(4096)
def _layout(
    dtype: torch.dtype, shape: Sequence[int], placement: Placement | Scattered | None
) -> str:
    layout: dict[str, Any] = {"dtype": dtype_name(dtype), "shape": [int(size) for size in shape]}
    if isinstance(placement, Encoded):
        layout["encodes"] = placement.whole_shape
        if placement.is_shard:
            layout["whole_shape"] = placement.whole_shape
        if placement.is_auxiliary:
            layout["auxiliary"] = True
    elif placement:
        layout |= dataclasses.asdict(placement)
    return json.dumps(layout, separators=(",", ":"))
