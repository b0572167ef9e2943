"""Reads a snapshot back: the reverse of the recorder's parcels."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved

Description = dict[str, Any]


class Snapshot:
    def __init__(self, path: Path) -> None:
        bundle = TensorFile(path, TensorFilePurpose.SNAPSHOT, 0)
        self.index: dict[str, Any] = bundle.read_index()
        self._load = bundle.load

    def tensor(self, described: Description) -> torch.Tensor:
        """On the host."""
        layout = described["layout"]
        dtype = getattr(torch, layout["dtype"])
        data = np.ascontiguousarray(self._load(described["dataset"])).reshape(-1).view(np.uint8)
        if not data.size:
            return torch.empty(layout["shape"], dtype=dtype, device="cpu")
        return torch.from_numpy(data).view(dtype).reshape(layout["shape"])

    def fresh(self, described: Description, near: Any = None) -> torch.Tensor:
        """On the recorded kind of device: `near`'s, if that is a tensor there."""
        device = torch.device(described.get("device", "cpu"))
        is_near = isinstance(near, torch.Tensor) and near.device.type == device.type
        return self.tensor(described).to(near.device if is_near else device)

    def fill(self, target: torch.Tensor, described: Description) -> bool:
        """Unless the shapes or dtypes differ, or its elements overlap."""
        if "dataset" not in described or target.layout is not torch.strided:
            return False
        source = self.tensor(described)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            return False
        try:
            with operators_unobserved(), torch.inference_mode(target.is_inference()):
                target.data.copy_(source)
        except RuntimeError:
            return False
        return True

    def decode(self, encoded: Any, current: Any = None, like: torch.Tensor | None = None) -> Any:
        """In place of `current` where that can be done. `like` is a parameter with its state."""
        if isinstance(encoded, list):
            return self._decode_items(encoded, current, like)
        if not isinstance(encoded, dict):
            return encoded
        if "tuple" in encoded:
            return tuple(self._decode_items(encoded["tuple"], current, like))
        if "tensor" in encoded:
            return self._decode_tensor(encoded["tensor"], current, like)
        if "dict" in encoded:
            result = {} if current is None else current
            table = result if isinstance(result, dict) else getattr(result, "__dict__", {})
            devices = {str(key): key for key in table if isinstance(key, torch.device)}
            for name, item in encoded["dict"]:
                key = devices.get(name, name)
                if key in table or not (isinstance(item, dict) and "omitted" in item):
                    table[key] = self.decode(item, table.get(key), like)
            return result
        return current

    def _decode_items(self, items: list[Any], current: Any, like: torch.Tensor | None) -> list[Any]:
        fits = isinstance(current, list | tuple) and len(current) == len(items)
        return [self.decode(x, current[at] if fits else None, like) for at, x in enumerate(items)]

    def _decode_tensor(
        self, described: list[Description], current: Any, like: torch.Tensor | None
    ) -> Any:
        if len(described) != 1 or "dataset" not in described[0]:
            return current
        if current is None and like is not None and type(like.data) is not torch.Tensor:
            dtype = getattr(torch, described[0]["layout"]["dtype"])
            current = torch.zeros_like(like.data, dtype=dtype)  # sharded as its parameter is
        if isinstance(current, torch.Tensor):
            parts = local_pieces([NamedTensor("", current)])
            if len(parts) == 1 and self.fill(parts[0].tensor, described[0]):
                return current
        fresh = self.fresh(described[0], like if current is None else current)
        return fresh.numpy() if isinstance(current, np.ndarray) else fresh


def set_generators(states: dict[str, Any]) -> None:
    """The global ones."""
    torch.default_generator.set_state(states["torch"])
    for name in filter(lambda name: name.startswith("cuda"), states):
        current, index = torch.cuda.current_device(), name.partition(":")[2]
        torch.cuda.default_generators[int(index) if index else current].set_state(states[name])
    random.setstate(states["python"])
    if states["numpy"]:
        np.random.set_state(_with_arrays(states["numpy"]))


def set_own_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(_with_arrays(state) if isinstance(state, dict) else state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state
