"""Finds the user's tensors, and works out which piece of which whole each one is."""

import dataclasses
import functools
import json
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.tensors import is_readable

_MOST_TENSORS, _DEEPEST = 64, 4
_SCALARS = frozenset({type(None), bool, int, float, str})


@dataclasses.dataclass(frozen=True)
class Scattered:
    """A part of a whole that is neither a box nor a slice of it, such as a partial sum."""

    whole_shape: tuple[int, ...]


class NamedTensor(NamedTuple):
    """A tensor to be read. It must not outlive the probe's call."""

    name: str
    tensor: torch.Tensor
    owner: str = ""
    replicas: str = ""  # see `replica_set`
    placement: Placement | Scattered | None = None  # None: it is the whole
    parameter: torch.Tensor | None = None  # of which this is the gradient or optimizer state

    @property
    def layout(self) -> str:
        return _layout(self.tensor.dtype, self.tensor.shape, self.placement)


# Adapters add to these. Each returns what this rank holds of a tensor of its framework, under the
# user's names, and None for any other tensor. The first kind is asked about every tensor, which
# slows every reading, and the second only about subclasses.
Finder = Callable[[NamedTensor], list[NamedTensor] | None]
piece_finders: list[Finder] = []
subclass_finders: list[Finder] = []


def local_pieces(tensors: Iterable[NamedTensor]) -> list[NamedTensor]:
    """Plain local tensors. Those that have no values on this rank are left out."""
    return [part for part in locate_pieces(tensors) if is_readable(part.tensor)]


def locate_pieces(tensors: Iterable[NamedTensor]) -> list[NamedTensor]:
    found, finders = [], subclass_finders + piece_finders
    for named in tensors:
        for find in finders if named.placement is None else ():
            if (parts := find(named)) is not None:
                found += parts
                break
        else:
            found.append(named)
    return found


def replica_set(ranks: Iterable[int]) -> str:
    """The stored form of "these ranks hold the same values"."""
    ordered = sorted(ranks)
    return json.dumps(ordered, separators=(",", ":")) if len(ordered) > 1 else ""


def tensors_in(value: Any, name: str = "", most: int = _MOST_TENSORS) -> list[NamedTensor]:
    """The tensors in nested lists, dicts and dataclasses, named by their path: `0`, `batch.ids`."""
    found: list[NamedTensor] = []
    _search(value, name, _DEEPEST, most, found)
    return found


def _search(value: Any, name: str, depth: int, most: int, found: list[NamedTensor]) -> None:
    """By `type`, and past any override: looking must run none of the user's code."""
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
    for key, item in islice(items, 4 * most if depth else 0):
        if len(found) < most and type(item) not in _SCALARS and isinstance(key, (str, int)):
            _search(item, f"{name}.{key}" if name else str(key), depth - 1, most, found)


@functools.lru_cache(4096)
def _layout(
    dtype: torch.dtype, shape: Sequence[int], placement: Placement | Scattered | None
) -> str:
    layout = {"dtype": dtype_name(dtype), "shape": [int(size) for size in shape]}
    where = dataclasses.asdict(placement) if placement else {}
    return json.dumps({**layout, **where}, separators=(",", ":"))
