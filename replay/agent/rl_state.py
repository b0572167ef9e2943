"""Puts a snapshot's environments and replay buffers back into the running program.

This is the reverse of the recorder's `RlStateEncoder`. No object is made but plain containers and
arrays: an environment's attributes are set on the one that the script has built. A value that
differs is replaced and not overwritten, since the old one may be a constant or a part of a dataset.
"""

import operator
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from ranktrace._replay.agent.snapshot import SnapshotReader, set_generator_state
from ranktrace._tracer.runtime.determinism.rng import own_generator_state
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.rl_state import SEQUENCES, find_rl_objects
from ranktrace._tracer.runtime.snapshots.training_state import user_variables
from ranktrace._tracer.runtime.snapshots.user_state import attributes_of


def restore_rl_state(recorder: Recorder, snapshot: SnapshotReader, is_edited: bool) -> None:
    """Restore all such objects. An edited script keeps its own strings and constant numbers."""
    entries = snapshot.index.get("rl", ())
    if not entries:
        return
    objects = find_rl_objects(user_variables(recorder))
    decoder = RlStateDecoder(snapshot, is_edited)
    for owner, name, encoded in entries:
        decoder.decode(encoded, objects.get((owner, name)))


class RlStateDecoder:
    """Turns the JSON of `RlStateEncoder` back into values."""

    def __init__(self, snapshot: SnapshotReader, is_edited: bool) -> None:
        self._snapshot = snapshot
        self._is_edited = is_edited

    def decode(self, encoded: Any, current: Any) -> Any:
        """Return the value that is to take the place of `current`, or `current` if it is right."""
        if not isinstance(encoded, dict):
            is_same = type(current) is type(encoded) and repr(current) == repr(encoded)
            keeps_own = self._is_edited and isinstance(current, str)
            return current if is_same or keeps_own else encoded
        ((tag, content),) = encoded.items()
        if tag in SEQUENCES:
            return self._decode_sequence(SEQUENCES[tag], content, current)
        match tag:
            case "constant":
                return current if self._is_edited else content
            case "scalar":
                return np.array(content[1], content[0])[()]
            case "array":
                return self._decode_array(content, current)
            case "tensor" if content and "dataset" in content[0]:
                return self._snapshot.load(content[0], near=current)
            case "dict":
                return self._decode_dict(content, current)
            case "generator":
                return self._decode_generator(content, current)
            case "object" if current is not None:
                attributes = attributes_of(current)
                for name, item in content:
                    value = self.decode(item, attributes.get(name))
                    if name in attributes or value is not None:
                        attributes[name] = value
        return current

    def _decode_sequence(self, kind: Any, items: list[Any], current: Any) -> Any:
        old_items = list(current) if type(current) is kind else []
        values = []
        for position, item in enumerate(items):
            old = old_items[position] if position < len(old_items) else None
            values.append(self.decode(item, old))
        is_same = len(values) == len(old_items) and all(map(operator.is_, values, old_items))
        if is_same and type(current) is kind:
            return current
        if kind is deque and type(current) is deque:
            return deque(values, current.maxlen)
        return kind(values)

    def _decode_dict(self, pairs: list[Any], current: Any) -> Any:
        if type(current) not in (dict, OrderedDict):
            return {key: self.decode(item, None) for key, item in pairs}
        values = type(current)((key, self.decode(item, current.get(key))) for key, item in pairs)
        has_same_keys = list(values) == list(current)
        if has_same_keys and all(map(operator.is_, values.values(), current.values())):
            return current
        return values

    def _decode_array(self, content: list[Any], current: Any) -> Any:
        dtype, shape, blocks = content
        array = np.zeros(shape, dtype)
        for start, encoded in blocks:
            block = self._snapshot.decode(encoded).numpy()
            np.atleast_1d(array)[start : start + len(block)] = block
        if type(current) is np.ndarray and current.dtype == array.dtype:
            bits = f"u{array.itemsize}"
            if np.array_equal(current.view(bits), array.view(bits)):
                return current
        return array

    def _decode_generator(self, encoded: Any, current: Any) -> Any:
        state = self._snapshot.decode(encoded)
        if own_generator_state(current) is None:
            # A space or an environment makes its generator at the first use, and always this kind.
            if not isinstance(state, dict) or state.get("bit_generator") != "PCG64":
                return current
            current = np.random.Generator(np.random.PCG64(0))
        set_generator_state(current, state)
        return current
