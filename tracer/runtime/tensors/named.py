"""Finds the user's tensors, and works out which piece of which whole tensor each one is.

Probes pass tensors to the recorder as `NamedTensor`s. Adapters register finders here, which turn
a framework's sharded tensor into the plain pieces that this rank holds.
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
from ranktrace._tracer.fingerprint.readable import is_readable

# The search for tensors runs on every call, so it gives up on large or deep containers.
_MAX_TENSORS = 64
_MAX_DEPTH = 4
_ITEMS_SEARCHED_PER_TENSOR = 4
_SCALARS = frozenset({type(None), bool, int, float, str})


@dataclass(frozen=True)
class Scattered:
    """The placement of a piece that is neither a block nor a slice, such as a partial sum."""

    whole_shape: tuple[int, ...]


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
    """Replace each sharded tensor by its local pieces, and leave the others as they are."""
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
            found.append(named)
        else:
            found += pieces
    return found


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
    layout = {"dtype": dtype_name(dtype), "shape": [int(size) for size in shape]}
    if placement:
        layout |= dataclasses.asdict(placement)
    return json.dumps(layout, separators=(",", ":"))
