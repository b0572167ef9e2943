"""Stores reinforcement learning's environments and replay buffers as data, without pickle.

These are the objects of gymnasium and stable-baselines3, and the user's subclasses of them. They
decide the next batch, as a DataLoader's position does. A replay's dry steps take other actions, so
all their plain attributes are stored, with their exact types. A simulator that keeps its state in
C or in another process, as MuJoCo and `SubprocVecEnv` do, is left out.

In the JSON, every object is a tag with one key, which `replay/agent/rl_state.py` reverses.
"""

import inspect
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ranktrace._tracer.runtime.determinism.rng import own_generator_state
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.process.stacks import is_users_class
from ranktrace._tracer.runtime.snapshots.user_state import (
    UserVariable,
    attributes_of,
    is_timestamp,
    locals_of,
)
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_GYM_CLASSES = ("Env", "VectorEnv", "Space", "RunningMeanStd")
# The base classes whose objects hold state, by their packages.
_STATEFUL_CLASSES = {
    "gymnasium": _GYM_CLASSES,
    "gym": _GYM_CLASSES,
    "stable_baselines3": ("BaseAlgorithm", "BaseBuffer", "VecEnv", "RunningMeanStd", "ActionNoise"),
}
SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}
_NUMBERS = (int, float, bool)
_OMITTED = {"omitted": ""}

# Limits that keep a long log or a deep structure from making a snapshot slow.
_MAX_VALUES = 200_000
_MAX_ARRAYS = 4096
_MAX_DEPTH = 32  # each wrapper of an environment takes one level
# A replay buffer is stored in blocks of rows, since few of them change between two snapshots.
_BLOCK_BYTES = 16 << 20


def find_rl_objects(variables: Iterable[UserVariable]) -> dict[tuple[str, str], object]:
    """Return the stateful objects in these variables, and the running algorithm, by their names."""
    if not any(package in sys.modules for package in _STATEFUL_CLASSES):
        return {}
    found: dict[tuple[str, str], object] = {}
    frame = inspect.currentframe()
    while frame is not None:  # `PPO(...).learn(...)` leaves its object in no variable
        if frame.f_code.co_name == "learn":
            algorithm = locals_of(frame).get("self")
            if _is_stateful(type(algorithm)):
                found["learn", "self"] = algorithm
        frame = frame.f_back
    for variable in variables:
        if _is_stateful(type(variable.value)):
            found.setdefault((variable.owner, variable.name), variable.value)
    return found


class RlStateEncoder:
    """Turns such objects into JSON, and adds their arrays to a bundle."""

    def __init__(
        self, bundle: TensorBundle, constants: dict[tuple[str, str], int | float], room: float
    ) -> None:
        """Arrays beyond `room` bytes are omitted. `constants` has earlier values of `numbers`."""
        self.numbers: dict[tuple[str, str], int | float] = {}  # the attributes that are numbers
        self.omitted: list[list[str]] = []  # the owners and names of what had no room
        self.stored_ids: set[int] = set()  # of the objects, arrays and tensors that are stored
        self.room = room
        self._bundle = bundle
        self._constants = constants
        self._values_left = _MAX_VALUES
        self._arrays_left = _MAX_ARRAYS
        self._owner = ""

    def encode_all(self, objects: dict[tuple[str, str], object]) -> list[list[Any]]:
        """Return the owner, name and JSON of each object that is not inside an earlier one."""
        entries = []
        for (owner, name), value in objects.items():
            if id(value) not in self.stored_ids and without_secrets(name) == name:
                self._owner = owner
                entries.append([owner, name, self._encode(value, (name,))])
        return entries

    def _encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None:
            return value
        if kind in _NUMBERS:
            return _OMITTED if is_timestamp(value) else value
        if kind is str:  # a replay has folders of its own, and the bundle omits a secret
            return _OMITTED if os.sep in value else self._bundle.encode(value, *path)
        if issubclass(kind, np.generic) and _has_torch_dtype(value.dtype):
            return {"scalar": [value.dtype.name, value.item()]}
        if len(path) > _MAX_DEPTH:
            return _OMITTED
        if kind is np.ndarray or kind is torch.Tensor:
            return self._encode_array(value, path)
        if kind in SEQUENCES.values():
            return self._encode_sequence(value, path)
        if kind is dict or kind is OrderedDict:
            if not all(map(_is_plain_key, value)) or not self._has_room_for(value, path):
                return _OMITTED
            items = list(value.items())
            return {"dict": [[key, self._encode(item, (*path, key))] for key, item in items]}
        generator_state = own_generator_state(value)
        if generator_state is not None:
            return {"generator": self._bundle.encode(generator_state, "rl", self._name(path))}
        is_model = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
        if _is_stateful(kind) or (is_users_class(kind) and not is_model):
            return self._encode_object(value, path)
        return _OMITTED

    def _encode_sequence(self, value: Any, path: tuple[Any, ...]) -> Any:
        if not self._has_room_for(value, path):
            return _OMITTED
        items = [self._encode(item, (*path, index)) for index, item in enumerate(list(value))]
        return {type(value).__name__: items}

    def _encode_object(self, value: object, path: tuple[Any, ...]) -> Any:
        attributes = attributes_of(value)
        if id(value) in self.stored_ids or not self._has_room_for(attributes, path):
            return _OMITTED
        self.stored_ids.add(id(value))
        pairs = []
        for name, item in list(attributes.items()):
            if not _is_plain_key(name):
                continue
            encoded = self._encode(item, (*path, name))
            if type(item) in _NUMBERS and encoded != _OMITTED:
                key = (self._owner, self._name((*path, name)))
                self.numbers[key] = item
                if self._constants.get(key) == item:  # an edited script keeps its own
                    encoded = {"constant": item}
            if encoded != _OMITTED:
                pairs.append([name, encoded])
        return {"object": pairs}

    def _encode_array(self, value: np.ndarray | torch.Tensor, path: tuple[Any, ...]) -> Any:
        name = self._name(path)
        if isinstance(value, torch.Tensor):
            if value.requires_grad or not self._take_room(
                value, value.numel() * value.itemsize, path
            ):
                return _OMITTED
            return self._bundle.encode(value, "rl", self._owner, name)
        if not _has_torch_dtype(value.dtype):
            return _OMITTED
        if self.room <= 0:  # without searching a buffer for zeros
            return self._omit(path)
        blocks = _nonzero_blocks(value)
        if not self._take_room(value, sum(block.nbytes for block in blocks.values()), path):
            return _OMITTED
        stored = []
        for start, block in blocks.items():
            tensor = torch.from_numpy(np.require(block, requirements=("C", "W")))
            stored.append([start, self._bundle.encode(tensor, "rl", self._owner, name, start)])
        return {"array": [value.dtype.name, list(value.shape), stored]}

    def _has_room_for(self, container: Any, path: tuple[Any, ...]) -> bool:
        if len(container) > self._values_left:
            self._omit(path)
            return False
        self._values_left -= len(container)
        return True

    def _take_room(self, array: object, size: int, path: tuple[Any, ...]) -> bool:
        if size > self.room or not self._arrays_left:
            self._omit(path)
            return False
        self.room -= size
        self._arrays_left -= 1
        self.stored_ids.add(id(array))
        return True

    def _omit(self, path: tuple[Any, ...]) -> Any:
        if len(self.omitted) < _MAX_ARRAYS:
            self.omitted.append([self._owner, self._name(path)])
        return _OMITTED

    @staticmethod
    def _name(path: tuple[Any, ...]) -> str:
        return ".".join(map(str, path))


def _is_stateful(kind: type) -> bool:
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if base.__name__ in _STATEFUL_CLASSES.get(package, ()):
            return True
    return False


def _has_torch_dtype(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8


def _is_plain_key(key: object) -> bool:
    return type(key) is int or (type(key) is str and without_secrets(key) == key)


def _nonzero_blocks(array: np.ndarray) -> dict[int, np.ndarray]:
    """Split an array into blocks of rows, by their first rows, without a buffer's unused part."""
    rows = np.atleast_1d(array)
    if not rows.size:
        return {}
    rows_in_a_block = max(_BLOCK_BYTES // (rows.nbytes // len(rows)), 1)
    blocks = {}
    for start in range(0, len(rows), rows_in_a_block):
        block = rows[start : start + rows_in_a_block]
        bits = block.view(f"u{block.itemsize}")  # in which -0.0 is not zero
        if bits[:1].any() or bits.any():
            blocks[start] = block
    return blocks
