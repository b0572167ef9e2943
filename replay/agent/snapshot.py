"""Reads tensors, nested values and generator states back from a snapshot file.

This is the reverse of the recorder's `TensorBundle`. A snapshot's index is JSON in which a dict, a
tuple or a tensor is an object with the one key "dict", "tuple" or "tensor".
"""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# How the index describes one stored tensor: its `layout` and `device`, and the `dataset` that holds
# its bytes. The dataset is missing if the tensor could not be stored.
TensorEntry = dict[str, Any]


class SnapshotReader:
    """An open snapshot, or a file of kept tensors, which has the same form."""

    def __init__(self, path: Path) -> None:
        self._file = TensorFile(path, TensorFilePurpose.SNAPSHOT, 0)
        self.index: dict[str, Any] = self._file.read_index()

    def load(self, entry: TensorEntry, near: Any = None) -> torch.Tensor:
        """Return a new tensor on the recorded type of device: on `near`'s device, if it is one."""
        device = torch.device(entry.get("device", "cpu"))
        if isinstance(near, torch.Tensor) and near.device.type == device.type:
            device = near.device
        return self._load_on_host(entry).to(device)

    def fill(self, target: torch.Tensor, entry: TensorEntry) -> bool:
        """Copy a stored tensor into `target`, and return whether that was possible.

        It is not if the shapes or dtypes differ, or if the target's elements overlap.
        """
        if "dataset" not in entry or target.layout is not torch.strided:
            return False
        source = self._load_on_host(entry)
        if source.shape != target.shape or source.dtype != target.dtype:
            return False
        try:
            with operators_unobserved(), torch.inference_mode(target.is_inference()):
                target.data.copy_(source)
        except RuntimeError:
            return False
        return True

    def decode(self, encoded: Any, current: Any = None, like: torch.Tensor | None = None) -> Any:
        """Return a value of the index as an object, written into `current` where that is possible.

        For an optimizer's state, `like` is the parameter, as which new tensors are placed.
        """
        if isinstance(encoded, list):
            return self._decode_items(encoded, current, like)
        if not isinstance(encoded, dict):
            return encoded
        if "tuple" in encoded:
            return tuple(self._decode_items(encoded["tuple"], current, like))
        if "tensor" in encoded:
            return self._decode_tensor(encoded["tensor"], current, like)
        if "dict" in encoded:
            return self._decode_dict(encoded["dict"], current, like)
        return current  # the value could not be stored

    def _load_on_host(self, entry: TensorEntry) -> torch.Tensor:
        layout = entry["layout"]
        dtype = getattr(torch, layout["dtype"])
        data = np.ascontiguousarray(self._file.load(entry["dataset"])).reshape(-1).view(np.uint8)
        if not data.size:
            return torch.empty(layout["shape"], dtype=dtype, device="cpu")
        return torch.from_numpy(data).view(dtype).reshape(layout["shape"])

    def _decode_items(self, items: list[Any], current: Any, like: torch.Tensor | None) -> list[Any]:
        if not isinstance(current, list | tuple) or len(current) != len(items):
            current = [None] * len(items)
        return [self.decode(item, old, like) for item, old in zip(items, current, strict=True)]

    def _decode_dict(self, pairs: list[Any], current: Any, like: torch.Tensor | None) -> Any:
        """Update a dict's items, or an object's attributes."""
        result = {} if current is None else current
        table = result if isinstance(result, dict) else getattr(result, "__dict__", {})
        # A GradScaler has dicts by device, whose keys were stored as text.
        device_keys = {str(key): key for key in table if isinstance(key, torch.device)}
        for name, item in pairs:
            key = device_keys.get(name, name)
            is_omitted = isinstance(item, dict) and "omitted" in item
            if key in table or not is_omitted:
                table[key] = self.decode(item, table.get(key), like)
        return result

    def _decode_tensor(
        self, entries: list[TensorEntry], current: Any, like: torch.Tensor | None
    ) -> Any:
        if any("encodes" in entry["layout"] for entry in entries):
            # Only the program can make a wrapper such as an 8-bit state, so its own is filled.
            if isinstance(current, torch.Tensor):
                pieces = local_pieces([NamedTensor("", current)])
                for piece, stored in zip(pieces, entries, strict=False):
                    self.fill(piece.tensor, stored)
            return current
        if len(entries) != 1 or "dataset" not in entries[0]:
            return current
        entry = entries[0]
        if current is None and like is not None and type(like.data) is not torch.Tensor:
            dtype = getattr(torch, entry["layout"]["dtype"])
            current = torch.zeros_like(like.data, dtype=dtype)  # sharded as its parameter is
        if isinstance(current, torch.Tensor):
            pieces = local_pieces([NamedTensor("", current)])
            if len(pieces) == 1 and self.fill(pieces[0].tensor, entry):
                return current
        loaded = self.load(entry, near=like if current is None else current)
        return loaded.numpy() if isinstance(current, np.ndarray) else loaded


def set_global_generators(states: dict[str, Any]) -> None:
    """Restore the default generators of torch, each GPU, Python and NumPy."""
    torch.default_generator.set_state(states["torch"])
    for name, state in states.items():
        if name.startswith("cuda"):
            current_device = torch.cuda.current_device()  # also starts CUDA, with its generators
            index = name.partition(":")[2]
            torch.cuda.default_generators[int(index) if index else current_device].set_state(state)
    random.setstate(states["python"])
    if states["numpy"]:
        np.random.set_state(_tensors_to_arrays(states["numpy"]))


def set_generator_state(generator: Any, state: Any) -> None:
    """Restore a generator object of torch, Python or NumPy that the script made itself."""
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(_tensors_to_arrays(state) if isinstance(state, dict) else state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _tensors_to_arrays(state)


def _tensors_to_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _tensors_to_arrays(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state
