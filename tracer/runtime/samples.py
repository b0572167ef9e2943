"""Finds the user's tensors, works out which piece of which whole each is, and fingerprints it."""

import dataclasses
import functools
import json
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ..fingerprint.placement import Placement
from ..fingerprint.tensors import Pending, fingerprint, is_readable
from ..format.fingerprint import FINGERPRINT

_MOST_TENSORS, _MOST_ITEMS, _DEEPEST = 64, 256, 4


class Named(NamedTuple):
    """A tensor to be read. It must not outlive the probe's call."""

    name: str
    tensor: torch.Tensor
    owner: str = ""
    replicas: str = ""  # see `replica_set`


class Piece(NamedTuple):
    """What this rank holds of a tensor that a framework has spread over ranks."""

    local: torch.Tensor
    placement: Placement | None
    replicas: str = ""


class Sample(NamedTuple):
    """Fingerprints on their way. It holds no tensor."""

    owner: str
    replicas: str
    tensors: list[tuple[str, str]]  # name and layout
    pending: Pending


# Adapters add to this: each returns None for a tensor that is not its framework's.
piece_finders: list[Callable[[torch.Tensor], Piece | None]] = []


def replica_set(ranks: Iterable[int]) -> str:
    """The stored form of "these ranks hold the same values"."""
    ordered = sorted(ranks)
    return json.dumps(ordered, separators=(",", ":")) if len(ordered) > 1 else ""


def sample(tensors: Iterable[Named]) -> list[Sample]:
    """Fingerprint the tensors as they are now. Those without values on this rank are left out."""
    groups: dict[tuple[str, str], list[tuple[str, torch.Tensor, Placement | None]]] = {}
    for name, tensor, owner, replicas in tensors:
        placement = None
        for find in piece_finders:
            if piece := find(tensor):
                tensor, placement, replicas = (
                    piece.local,
                    piece.placement,
                    replicas or piece.replicas,
                )
                break
        if is_readable(tensor):
            groups.setdefault((owner, replicas), []).append((name, tensor, placement))
    samples = []
    for (owner, replicas), members in groups.items():
        described = [(name, _layout(local.dtype, local.shape, at)) for name, local, at in members]
        _, pieces, placements = zip(*members, strict=True)
        samples.append(Sample(owner, replicas, described, fingerprint(pieces, placements)))
    return samples


def sample_of_hashes(hashes: Mapping[str, int]) -> Sample:
    """For state that is no tensor, where only equality has a meaning."""
    rows = np.zeros(len(hashes), FINGERPRINT)
    rows["hash"] = list(hashes.values())
    return Sample("", "", [(name, "{}") for name in hashes], Pending(rows))


def tensors_in(value: Any, name: str = "") -> list[Named]:
    """The tensors in nested lists, dicts and dataclasses, named by their path: `0`, `batch.ids`."""
    return list(islice(_search(value, name, _DEEPEST), _MOST_TENSORS))


def _search(value: Any, name: str, depth: int) -> Iterator[Named]:
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, torch.Tensor):
        yield Named(name or "0", value)
        return
    if isinstance(value, list | tuple):
        items = enumerate(value)
    elif isinstance(value, dict):
        items = dict.items(value)  # past any override: reading must run none of the user's code
    elif isinstance(value, UserDict):
        items = value.data.items()
    elif dataclasses.is_dataclass(value):
        items = getattr(value, "__dict__", {}).items()
    else:
        return
    for key, item in islice(items, _MOST_ITEMS if depth else 0):
        if isinstance(key, str | int):
            yield from _search(item, f"{name}.{key}" if name else str(key), depth - 1)


@functools.lru_cache(4096)
def _layout(dtype: torch.dtype, shape: Sequence[int], placement: Placement | None) -> str:
    layout = {"dtype": str(dtype).removeprefix("torch."), "shape": [int(size) for size in shape]}
    where = dataclasses.asdict(placement) if placement else {}
    return json.dumps({**layout, **where}, separators=(",", ":"))
