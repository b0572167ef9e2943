"""Gathers whole tensors, and the plain data around them, for one tensor file.

Snapshots, `--keep` and the black box each fill a `TensorBundle` and hand it to the
`TensorFileWriter`. No pickle is involved.
"""

import functools
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace._tracer.fingerprint import sparse
from ranktrace._tracer.format.tensor_files import TensorFileEntry, dataset_path
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies, is_copyable
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_MAX_PATH_LENGTH = 8  # containers that are nested deeper are omitted, which also ends cycles
_JSON_SCALARS = frozenset({type(None), bool, int, float})
_parse_layout = functools.lru_cache(4096)(json.loads)  # its results are shared: do not change them


class TensorFamily(NamedTuple):
    """Tensors that tend to change at the same times, and to be equal on the same ranks."""

    group: str  # the first part of their paths, such as `weights`
    owner: str
    requires_grad: bool
    replicas: str
    is_shard: bool


class BundledTensor(NamedTuple):
    """A tensor that has been added and not yet copied."""

    entry: TensorFileEntry
    tensor: torch.Tensor
    family: TensorFamily


class TensorBundle:
    """The contents of one tensor file, in memory.

    Tensors are only referred to until `copy`, so the size is known before any memory is spent.
    """

    def __init__(self) -> None:
        self.size = 0  # in bytes
        self._entries: dict[str, TensorFileEntry] = {}  # by dataset path
        self.uncopied: dict[str, BundledTensor] = {}  # likewise
        self._copies: list[HostCopies] = []

    def add(self, tensors: Iterable[NamedTensor], *group: object) -> list[dict[str, Any]]:
        """Add the tensors' local pieces as datasets below `group`, and describe each."""
        descriptions = []
        for named in tensors:
            for piece in local_pieces([named]):
                family = TensorFamily(
                    group=str(group[0]) if group else "",
                    owner=piece.owner,
                    requires_grad=named.tensor.requires_grad,
                    replicas=piece.replicas,
                    is_shard=piece.placement is not None,
                )
                descriptions.append(self._add_piece(piece, group, family))
        return descriptions

    def encode(self, value: Any, *path: object) -> Any:
        """Return a nested value as JSON, and add its tensors as datasets below `path`.

        Every JSON object in the result is a tag ("tensor", "tuple", "dict" or "omitted"), so that
        decoding is unambiguous. A replay leaves an omitted value as its script has set it.
        """
        if type(value) in _JSON_SCALARS:
            return value
        if isinstance(value, str):
            name = str(path[-1]) if path else ""
            return value if without_secrets(value, name) == value else {"omitted": "str"}
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.copy())
        if isinstance(value, torch.Tensor):
            return {"tensor": self.add([NamedTensor(str(path[-1]), value)], *path[:-1])}
        if isinstance(value, list | tuple) and len(path) < _MAX_PATH_LENGTH:
            items = self._encode_items(value, path)
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping) and len(path) < _MAX_PATH_LENGTH:
            return {"dict": self._encode_pairs(value, path)}
        return {"omitted": type(value).__name__}

    def tensors_like(self, entries: Iterable[TensorFileEntry]) -> dict[str, torch.Tensor]:
        """Return the uncopied tensors that have these paths, shapes and dtypes, by path."""
        found = {}
        for entry in entries:
            bundled = self.uncopied.get(entry.path)
            if bundled and bundled.entry == entry:
                found[entry.path] = bundled.tensor
        return found

    def remove(self, path: str) -> None:
        """Leave an uncopied tensor out of this file, because it is stored elsewhere."""
        self.size -= self.uncopied.pop(path).tensor.nbytes
        del self._entries[path]

    def copy(self) -> None:
        """Start copying the tensors that were added. This must happen before the probe returns."""
        uncopied, self.uncopied = self.uncopied, {}
        self._copies.append(HostCopies([each.tensor for each in uncopied.values()]))

    def absorb(self, other: "TensorBundle") -> None:
        """Take over another bundle, which has been copied and shares no path with this one."""
        self.size += other.size
        self._entries |= other._entries
        self._copies += other._copies

    def ready(self) -> bool:
        """Return whether all copies have arrived on the host."""
        return all(copies.ready() for copies in self._copies)

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that the bundle will never be `ready`."""
        return any(copies.is_lost() for copies in self._copies)

    def contents(self) -> list[tuple[TensorFileEntry, memoryview]]:
        """Return each dataset with its bytes. The bundle must be `ready`."""
        buffers = []
        for copies in self._copies:
            buffers += copies.buffers()
        return list(zip(self._entries.values(), buffers, strict=True))

    def _encode_items(self, items: Sequence[Any], path: tuple[object, ...]) -> list[Any]:
        encoded = []
        for index, item in enumerate(items):
            is_scalar = type(item) in _JSON_SCALARS  # saves 625 calls for Python's RNG state
            encoded.append(item if is_scalar else self.encode(item, *path, index))
        return encoded

    def _encode_pairs(self, mapping: Mapping[Any, Any], path: tuple[object, ...]) -> list[Any]:
        pairs = []
        for key, item in list(mapping.items()):
            stored_key = str(key) if isinstance(key, torch.device) else key
            if _is_storable_key(stored_key):
                pairs.append([stored_key, self.encode(item, *path, stored_key)])
        return pairs

    def _add_piece(
        self, piece: NamedTensor, group: tuple[object, ...], family: TensorFamily
    ) -> dict[str, Any]:
        tensor = piece.tensor
        description = {
            "owner": piece.owner,
            "name": piece.name,
            "layout": _parse_layout(piece.layout),
            "device": str(tensor.device),
        }
        path = dataset_path(*group, piece.owner, piece.name)
        if is_copyable(tensor):
            return description | {"dataset": self._add_dataset(path, tensor, family)}
        with operators_unobserved():
            if tensor.is_quantized:
                return description | {"parts": [self._add_dataset(path, tensor.int_repr(), family)]}
            paths = []
            for index, part in enumerate(sparse.parts_of(tensor).tensors):
                paths.append(self._add_dataset(f"{path}.part{index}", part, family))
        return description | {"sparse": str(tensor.layout), "parts": paths}

    def _add_dataset(self, path: str, tensor: torch.Tensor, family: TensorFamily) -> str:
        while path in self._entries:
            path += "'"
        self._entries[path] = TensorFileEntry(path, _parse_layout(NamedTensor("", tensor).layout))
        self.uncopied[path] = BundledTensor(self._entries[path], tensor, family)
        self.size += tensor.numel() * tensor.itemsize
        return path


def _is_storable_key(key: object) -> bool:
    if isinstance(key, str):
        return without_secrets(key) == key
    return isinstance(key, int)
