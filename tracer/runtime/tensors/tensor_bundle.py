"""Gathers whole tensors, and the plain data around them, for one file. No pickle is involved."""

import functools
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.fingerprint import sparse
from ranktrace._tracer.format.tensor_files import TensorFileEntry, dataset_path
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies, is_copyable
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_DEEPEST = 8
_PLAIN_TYPES = frozenset({type(None), bool, int, float})
_parsed = functools.lru_cache(4096)(json.loads)  # shared, so nobody may change a layout


class TensorBundle:
    """Tensors are only referred to until `copy`, so that the size is known before it is paid."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: dict[str, TensorFileEntry] = {}
        self._uncopied: list[torch.Tensor] = []
        self._copies: list[HostCopies] = []

    def add(self, tensors: Iterable[NamedTensor], *group: object) -> list[dict[str, Any]]:
        """Return a description of each piece, with the path of its dataset under `group`."""
        return [self._add_piece(piece, group) for piece in local_pieces(tensors)]

    def encode(self, value: Any, *path: object) -> Any:
        """As JSON in which every object is a tag, so that it can be decoded without doubt."""
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, str):  # a replay leaves what was omitted as its script has set it
            is_plain = without_secrets(value, str(path[-1]) if path else "") == value
            return value if is_plain else {"omitted": "str"}
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.copy())
        if isinstance(value, torch.Tensor):
            return {"tensor": self.add([NamedTensor(str(path[-1]), value)], *path[:-1])}
        if isinstance(value, list | tuple) and len(path) < _DEEPEST:
            items = [
                item if type(item) in _PLAIN_TYPES else self.encode(item, *path, index)
                for index, item in enumerate(value)
            ]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping) and len(path) < _DEEPEST:
            pairs = ((str(k) if isinstance(k, torch.device) else k, v) for k, v in value.items())
            plain = [(key, item) for key, item in pairs if _is_plain_key(key)]
            return {"dict": [[key, self.encode(item, *path, key)] for key, item in plain]}
        return {"omitted": type(value).__name__}

    def copy(self) -> None:
        """Must be called before the probe returns."""
        uncopied, self._uncopied = self._uncopied, []
        self._copies.append(HostCopies(uncopied))

    def absorb(self, other: "TensorBundle") -> None:
        """`other` has been copied, and none of its paths is one of ours."""
        self.size += other.size
        self._entries |= other._entries
        self._copies += other._copies

    def ready(self) -> bool:
        return all(copies.ready() for copies in self._copies)

    def contents(self) -> list[tuple[TensorFileEntry, memoryview]]:
        buffers = [buffer for copies in self._copies for buffer in copies.buffers()]
        return list(zip(self._entries.values(), buffers, strict=True))

    def _add_piece(self, piece: NamedTensor, group: tuple[object, ...]) -> dict[str, Any]:
        description = {"owner": piece.owner, "name": piece.name, "layout": _parsed(piece.layout)}
        description["device"] = str(piece.tensor.device)
        path = dataset_path(*group, piece.owner, piece.name)
        if is_copyable(piece.tensor):
            return description | {"dataset": self._add_dataset(path, piece.tensor)}
        with operators_unobserved():
            if piece.tensor.is_quantized:
                return description | {"parts": [self._add_dataset(path, piece.tensor.int_repr())]}
            parts = enumerate(sparse.parts_of(piece.tensor).tensors)
            paths = [self._add_dataset(f"{path}.part{index}", part) for index, part in parts]
        return description | {"sparse": str(piece.tensor.layout), "parts": paths}

    def _add_dataset(self, path: str, tensor: torch.Tensor) -> str:
        while path in self._entries:
            path += "'"
        self._entries[path] = TensorFileEntry(path, _parsed(NamedTensor("", tensor).layout))
        self._uncopied.append(tensor)
        self.size += tensor.numel() * tensor.itemsize
        return path


def _is_plain_key(key: object) -> bool:
    return without_secrets(key) == key if isinstance(key, str) else isinstance(key, int)
