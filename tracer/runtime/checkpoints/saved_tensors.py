"""Finds and fingerprints the tensors in an object that is serialised.

That costs one pass over tensors which the program is about to write anyway. Rules compare the
fingerprints with those of the trained weights, so no file has to be opened or understood.
"""

import math
import os
import sys
from collections import UserDict
from collections.abc import Iterable
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ranktrace._tracer.format.event_details import SaveTensorsDetails
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.batches.class_info import attributes_of
from ranktrace._tracer.runtime.checkpoints.optimizer_state import first_state_tensor
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# Limits on the search. An object that exceeds one is marked as incomplete.
_MAX_DEPTH = 8
_MAX_VALUES = 50_000
# Enough for the learned scalars that a program stores with `item()`, beside its metrics.
_MAX_NUMBERS = 64
# More bytes than a digest or a generator's state takes may be a serialised model.
_MAX_PLAIN_BYTES = 8192
_WITHOUT_TENSORS = (type(None), int, str, type, FunctionType, ModuleType)
_FLOAT_ARRAYS = (np.float16, np.float32, np.float64)


def record_saved_tensors(
    recorder: Recorder, writer: str, target: object, saved: object, link: int = NO_EVENT
) -> None:
    """Record what `writer` serialises to `target`, which is a path, a file or a buffer.

    `link` is the call of `state_dict()` that made the object. Nothing is recorded before the first
    backward pass, when programs save their datasets.
    """
    if not recorder.counts[Kind.BACKWARD, Phase.BEGIN] or recorder.is_muted or recorder.pauses:
        return
    if recorder.thread.in_loader:  # a dataset may cache each sample
        return
    contents = _SavedContents()
    contents.search(saved, "", _MAX_DEPTH)
    pieces, fingerprints = take_fingerprints(contents.tensors)
    details: SaveTensorsDetails = {
        "path": without_secrets(path_of(target) or ""),
        "numbers": contents.numbers,
        "complete": contents.is_complete and len(pieces.tensors) >= len(contents.tensors),
    }
    event = recorder.event(Kind.SAVE_TENSORS, writer, details, link=link)
    recorder.add_fingerprints(event, Role.SAVED, fingerprints)
    _, state_fingerprints = take_fingerprints(contents.optimizer_state)
    recorder.add_fingerprints(event, Role.OPTIMIZER_STATE, state_fingerprints)


def is_called_by_torch() -> bool:
    """Return whether torch itself made the observed call, which is then no save of the program's.

    torch serialises single tensors when it pickles them, and inside a distributed checkpoint.
    """
    for frame, _ in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("ranktrace.", "torch._dynamo.")):
            return module.startswith("torch.")
    return False


def path_of(file: Any) -> str | None:
    """Return the absolute path of a file that is named or open, or None for a buffer."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else None


class _SavedContents:
    """The tensors and floats in a nested object. The search runs none of the user's code."""

    def __init__(self) -> None:
        self.tensors: list[NamedTensor] = []
        self.optimizer_state: list[NamedTensor] = []
        self.numbers: list[float] = []
        self.is_complete = True
        self._values_left = _MAX_VALUES
        self._seen: set[int] = set()

    def search(self, value: Any, name: str, depth_left: int) -> None:
        kind = type(value)
        if issubclass(kind, _WITHOUT_TENSORS):
            return
        if issubclass(kind, torch.Tensor):
            self.tensors.append(NamedTensor(name or "0", value))
        elif issubclass(kind, float | np.floating):
            if len(self.numbers) < _MAX_NUMBERS and math.isfinite(value):
                self.numbers.append(float(value))
        elif issubclass(kind, np.ndarray):
            self._add_array(value, name)
        elif issubclass(kind, bytes | bytearray):
            if len(value) > _MAX_PLAIN_BYTES:
                self.is_complete = False
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            self._search_items(self._items_of(value, name), name, depth_left)

    def _search_items(self, items: Iterable[tuple[Any, Any]], name: str, depth_left: int) -> None:
        for key, item in items:
            self._values_left -= 1
            if self._values_left < 0 or not depth_left:
                self.is_complete = False
                return
            part = str(key) if isinstance(key, str | int) else type(key).__name__
            self.search(item, f"{name}.{part}" if name else part, depth_left - 1)

    def _items_of(self, value: Any, name: str) -> Iterable[tuple[Any, Any]]:
        kind = type(value)
        if issubclass(kind, Module):
            return [*Module.named_parameters(value), *Module.named_buffers(value)]
        if issubclass(kind, list | tuple):
            return enumerate(value)
        if issubclass(kind, UserDict):
            value = value.data
        elif not issubclass(kind, dict):
            value = attributes_of(value)
        items = dict(dict.items(value)) if isinstance(value, dict) else dict(value)
        if "param_groups" in items and isinstance(items.get("state"), dict):
            del items["param_groups"]
            for index, state in enumerate(items.pop("state").values()):
                tensor = first_state_tensor(state)
                if tensor is not None:
                    self.optimizer_state.append(NamedTensor(f"{name}.state.{index}", tensor))
        return items.items()

    def _add_array(self, array: np.ndarray, name: str) -> None:
        if array.dtype not in _FLOAT_ARRAYS:
            return
        # torch takes no negative strides, and warns of memory that cannot be written.
        usable = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
        with operators_unobserved():
            self.tensors.append(NamedTensor(name or "0", torch.from_numpy(usable)))
