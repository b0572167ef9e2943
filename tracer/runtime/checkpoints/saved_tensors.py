"""Finds and fingerprints the tensors in an object that is serialised.

That costs one pass over tensors which the program is about to write anyway. Rules compare the
fingerprints with those of the trained weights, so no file has to be opened or understood.

A saved object may hold the user's data in its keys and numbers, so neither is recorded: a tensor's
name has only the words that models' tensors are named with, and a few usual keys.
"""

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
from ranktrace._tracer.format.vocabulary import HIDDEN_KEY, Kind, Phase, Role
from ranktrace._tracer.runtime.batches.class_info import attributes_of, class_info
from ranktrace._tracer.runtime.checkpoints.optimizer_state import first_state_tensor
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# Limits on the search. An object that exceeds one is marked as incomplete.
_MAX_DEPTH = 8
_MAX_VALUES = 50_000
# More bytes than a digest or a generator's state takes may be a serialised model.
_MAX_PLAIN_BYTES = 8192
_WITHOUT_TENSORS = (type(None), int, str, type, FunctionType, ModuleType)
_FLOAT_ARRAYS = (np.float16, np.float32, np.float64)
_USUAL_KEYS = ("model", "state_dict", "module", "ema", "n_averaged", "optimizer", "state", "app")
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")
# The packages whose classes are known to pickle the tensors that they hold.
_PICKLE_ALL = ("builtins", "collections", "types", "torch")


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
    announce_save(recorder, writer, target)
    contents = _SavedContents(_public_words(recorder))
    contents.search(saved, "", _MAX_DEPTH)
    pieces, fingerprints = take_fingerprints(contents.tensors)
    details: SaveTensorsDetails = {
        "path": without_secrets(path_of(target) or ""),
        "has_floats": contents.has_floats,
        "complete": contents.is_complete and len(pieces.tensors) >= len(contents.tensors),
    }
    event = recorder.event(Kind.SAVE_TENSORS, writer, details, link=link)
    recorder.add_fingerprints(event, Role.SAVED, fingerprints)
    _, state_fingerprints = take_fingerprints(contents.optimizer_state)
    recorder.add_fingerprints(event, Role.OPTIMIZER_STATE, state_fingerprints)


def announce_save(recorder: Recorder, sign: str, target: object = None) -> None:
    """Call the hooks `on_save`, for a save or for a call that usually precedes one."""
    for hook in recorder.hooks.on_save:
        hook(sign, path_of(target))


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


def _public_words(recorder: Recorder) -> set[str]:
    """Return the words that a saved tensor's name may have. The trace has the models' anyway."""
    words = set(_USUAL_KEYS)
    catalog = recorder.catalog
    for model in catalog.models():
        for named in (*catalog.parameters(model), *catalog.buffers(model)):
            words.update(named.name.split("."))
    return words


def _chooses_what_is_pickled(kind: type) -> bool:
    for base in kind.__mro__:
        is_known = str(base.__module__).partition(".")[0] in _PICKLE_ALL
        if not is_known and any(method in vars(base) for method in _PICKLING_METHODS):
            return True
    return False


class _SavedContents:
    """The tensors in a nested object. The search runs none of the user's code."""

    def __init__(self, public_words: set[str]) -> None:
        self._public_words = public_words
        self.tensors: list[NamedTensor] = []
        self.optimizer_state: list[NamedTensor] = []
        self.has_floats = False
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
            self.has_floats = True
        elif issubclass(kind, np.ndarray):
            self._add_array(np.asarray(value), name)
        elif issubclass(kind, bytes | bytearray):
            if len(value) > _MAX_PLAIN_BYTES:
                self.is_complete = False
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            tensors, states = len(self.tensors), len(self.optimizer_state)
            self._search_items(self._items_of(value, name), name, depth_left)
            if len(self.tensors) > tensors and _chooses_what_is_pickled(kind):
                # It may leave out a whole dataset, and to ask it would run the user's code.
                del self.tensors[tensors:], self.optimizer_state[states:]
                self.is_complete = False

    def _search_items(self, items: Iterable[tuple[Any, Any]], name: str, depth_left: int) -> None:
        for position, (key, item) in enumerate(items):
            self._values_left -= 1
            if self._values_left < 0 or not depth_left:
                self.is_complete = False
                return
            part = self._name_for(key, position)
            self.search(item, f"{name}.{part}" if name else part, depth_left - 1)

    def _name_for(self, key: object, position: int) -> str:
        """Return a key, with its position in place of all up to its last word that is private."""
        if type(key) is int and key == position:
            return str(key)
        words = key.split(".") if type(key) is str else [""]
        start = len(words)
        while start and words[start - 1] in self._public_words:
            start -= 1
        hidden = [f"{HIDDEN_KEY}{position}"] if start else []
        return ".".join(hidden + words[start:])

    def _items_of(self, value: Any, name: str) -> Iterable[tuple[Any, Any]]:
        kind = type(value)
        if issubclass(kind, Module):
            return [*Module.named_parameters(value), *Module.named_buffers(value)]
        if issubclass(kind, list | tuple):
            return enumerate(class_info(kind).read(value))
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
        # torch takes no other array without a copy, and this one may be mapped from a huge file.
        has_usable_strides = all(each >= 0 and each % array.itemsize == 0 for each in array.strides)
        if not (has_usable_strides and array.flags.writeable and array.flags.aligned):
            self.is_complete = False
            return
        with operators_unobserved():
            self.tensors.append(NamedTensor(name or "0", torch.from_numpy(array)))
