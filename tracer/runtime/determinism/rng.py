"""The state of the global random number generators.

It is asked for several times in a step, and seldom changes in between. So each generator is first
compared with what it was, which costs far less than to unpack and hash it.
"""

import ctypes
import functools
import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, rows_of_hashes

_TWISTER_BYTES = 624 * 4


class _Seen(NamedTuple):
    memory: object
    state: Any
    hash: int


class GeneratorStates(NamedTuple):
    """At one moment. Nobody may change these dictionaries or what they hold."""

    states: dict[str, Any]
    hashes: dict[str, int]
    samples: list[FingerprintRows]


class _Twister:
    """Python's or NumPy's. Their state lies within the objects, as plain C fields."""

    def __init__(
        self, holders: tuple[Any, ...], unpack: Callable[[], Any], digest: Callable[[Any], int]
    ) -> None:
        self.holders, self._unpack, self._digest = holders, unpack, digest
        fields = [_fields_of(holder) for holder in holders]
        # Another kind of bit generator is unpacked each time.
        is_twister = type(holders[0]).__name__ in ("Random", "MT19937")
        self._fields = fields if is_twister and len(fields[0]) > _TWISTER_BYTES else None
        self._seen = _Seen(None, None, 0)

    def look(self, other: object = None) -> _Seen:
        """`other` is a part of the state that lies elsewhere."""
        seen, memory = self._seen, self._fields and (b"".join(self._fields), other)
        if not memory or memory != seen.memory:
            state = self._unpack()
            seen = self._seen = _Seen(memory, state, self._digest(state))
        return seen


def _fields_of(thing: object) -> memoryview:
    start = object.__basicsize__  # past the reference count
    fields = ctypes.c_char * (type(thing).__basicsize__ - start)
    return memoryview(fields.from_address(id(thing) + start))


class _Watcher:
    def __init__(self) -> None:
        self._random = own = vars(random)["_inst"]
        # A tuple of integers is hashed without salt.
        self._python = _Twister((own,), own.getstate, lambda s: hash(s[1]) % 2**64)
        self._numpy: _Twister | None = None
        self._last: tuple[dict[str, int], list[FingerprintRows]] = ({}, [])

    def look(self) -> GeneratorStates:
        states: dict[str, Any] = {n: each.get_state() for n, each in _global_generators().items()}
        hashes = {name: _torch_hash(name, state) for name, state in states.items()}
        _, states["python"], hashes["python"] = self._python.look(self._random.gauss_next)
        states["numpy"] = None
        if numpy := self._numpy_twister():
            _, states["numpy"], hashes["numpy"] = numpy.look()
        last, samples = self._last
        if hashes != last:
            samples = [rows_of_hashes(hashes)]
            self._last = (hashes, samples)
        return GeneratorStates(states, hashes, samples)

    def _numpy_twister(self) -> _Twister | None:
        module = sys.modules.get("numpy.random")
        if (get_bit_generator := getattr(module, "get_bit_generator", None)) is None:
            return None
        if self._numpy is None or self._numpy.holders[0] is not get_bit_generator():
            own = vars(np.random.mtrand)["_rand"]
            unpack = functools.partial(own.get_state, legacy=False)
            self._numpy = _Twister((get_bit_generator(), own), unpack, _numpy_hash)
        return self._numpy


read_generators = _Watcher().look
_torch_hashes: dict[str, tuple[bytes, int]] = {}


def generator_hashes(generators: Mapping[str, torch.Generator] | None = None) -> dict[str, int]:
    """By default of torch's global ones."""
    found = (generators or _global_generators()).items()
    return {name: _torch_hash(name, each.get_state()) for name, each in found}


def generator_states() -> dict[str, Any]:
    return read_generators().states


def own_generator_state(value: Any) -> Any:
    """Of a generator that the program made itself. None for any other object."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is torch.Generator:
        return value.get_state()
    if kind is random.Random:
        return value.getstate()
    if numpy and kind is np.random.RandomState:
        return value.get_state(legacy=False)
    return value.bit_generator.state if numpy and kind is np.random.Generator else None


def _global_generators() -> dict[str, torch.Generator]:
    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            if index == current or generator.get_offset():  # a program need not set its device
                generators["cuda" if index == current else f"cuda:{index}"] = generator
    return generators


def _torch_hash(name: str, state: torch.Tensor) -> int:
    """A state is on the host, also a GPU's."""
    data = ctypes.string_at(state.data_ptr(), state.numel())
    known = _torch_hashes.get(name)
    if known is None or known[0] != data:
        known = _torch_hashes[name] = (data, _hash(data))
    return known[1]


def _numpy_hash(state: dict[str, Any]) -> int:
    parts = state["state"].values()
    return _hash(b"".join(p.tobytes() if hasattr(p, "tobytes") else b"%d" % p for p in parts))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
