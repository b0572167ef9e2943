"""Reads and hashes the states of the random number generators of torch, Python and NumPy.

The states are asked for several times in a step, and seldom change in between. So each generator's
raw memory is first compared with what it was, which costs far less than to unpack and hash it.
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

_MERSENNE_STATE_BYTES = 624 * 4


class GeneratorStates(NamedTuple):
    """The global generators at one moment. The contents are shared, so nobody may change them."""

    states: dict[str, Any]  # by "torch", "cuda", "python" and "numpy"
    hashes: dict[str, int]
    fingerprints: list[FingerprintRows]  # the hashes, as the trace stores them


class _CachedState(NamedTuple):
    memory: object  # from which it was unpacked
    state: Any
    hash: int


class _MersenneReader:
    """Reads Python's or NumPy's generator, whose state lies in plain C fields of its objects."""

    def __init__(
        self, holders: tuple[Any, ...], unpack: Callable[[], Any], digest: Callable[[Any], int]
    ) -> None:
        self.holders = holders
        self._unpack = unpack
        self._digest = digest
        fields = [_c_fields_of(holder) for holder in holders]
        is_mersenne = type(holders[0]).__name__ in ("Random", "MT19937")
        # Another kind of bit generator is unpacked each time.
        self._fields = fields if is_mersenne and len(fields[0]) > _MERSENNE_STATE_BYTES else None
        self._cached = _CachedState(None, None, 0)

    def read(self, extra_state: object = None) -> _CachedState:
        """Return the current state. `extra_state` is a part of it that lies outside the fields."""
        cached = self._cached
        memory = (b"".join(self._fields), extra_state) if self._fields else None
        if memory is None or memory != cached.memory:
            state = self._unpack()
            cached = self._cached = _CachedState(memory, state, self._digest(state))
        return cached


def _c_fields_of(holder: object) -> memoryview:
    """Return a live view of an object's C struct, without its reference count and type."""
    start = object.__basicsize__
    fields = ctypes.c_char * (type(holder).__basicsize__ - start)
    return memoryview(fields.from_address(id(holder) + start))


def _python_hash(state: tuple[Any, ...]) -> int:
    _version, words, _gauss_next = state
    return hash(words) % 2**64  # a tuple of integers is hashed without salt


class _GlobalGeneratorReader:
    def __init__(self) -> None:
        self._random = vars(random)["_inst"]
        self._python = _MersenneReader((self._random,), self._random.getstate, _python_hash)
        self._numpy: _MersenneReader | None = None
        # One attribute, so that another thread never sees hashes with the wrong fingerprints.
        self._last: tuple[dict[str, int], list[FingerprintRows]] = ({}, [])

    def read(self) -> GeneratorStates:
        """Return the current states of all global generators."""
        states: dict[str, Any] = {}
        hashes = {}
        for name, generator in _torch_generators().items():
            states[name] = generator.get_state()
            hashes[name] = _torch_hash(name, states[name])
        _, states["python"], hashes["python"] = self._python.read(self._random.gauss_next)
        states["numpy"] = None
        if numpy := self._numpy_reader():
            _, states["numpy"], hashes["numpy"] = numpy.read()
        last_hashes, fingerprints = self._last
        if hashes != last_hashes:
            fingerprints = [rows_of_hashes(hashes)]
            self._last = (hashes, fingerprints)
        return GeneratorStates(states, hashes, fingerprints)

    def _numpy_reader(self) -> _MersenneReader | None:
        """Return None unless the program has imported `numpy.random`."""
        get_bit_generator = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
        if get_bit_generator is None:
            return None
        if self._numpy is None or self._numpy.holders[0] is not get_bit_generator():
            random_state = vars(np.random.mtrand)["_rand"]
            unpack = functools.partial(random_state.get_state, legacy=False)
            self._numpy = _MersenneReader((get_bit_generator(), random_state), unpack, _numpy_hash)
        return self._numpy


read_generators = _GlobalGeneratorReader().read
_last_torch_states: dict[str, tuple[bytes, int]] = {}  # with their hashes, by generator


def generator_states() -> dict[str, Any]:
    """Return the states of all global generators, by name."""
    return read_generators().states


def generator_hashes(generators: Mapping[str, torch.Generator] | None = None) -> dict[str, int]:
    """Return the hashes of these torch generators, by default of torch's global ones."""
    generators = generators or _torch_generators()
    return {name: _torch_hash(name, each.get_state()) for name, each in generators.items()}


def own_generator_state(value: Any) -> Any:
    """Return the state of a generator that the program made itself, or None for other objects."""
    kind = type(value)
    if kind is torch.Generator:
        return value.get_state()
    if kind is random.Random:
        return value.getstate()
    if not sys.modules.get("numpy.random"):  # which the lines below would import
        return None
    if kind is np.random.RandomState:
        return value.get_state(legacy=False)
    if kind is np.random.Generator:
        return value.bit_generator.state
    return None


def _torch_generators() -> dict[str, torch.Generator]:
    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            if index == current:
                generators["cuda"] = generator
            elif generator.get_offset():  # it was used: a program need not set its device
                generators[f"cuda:{index}"] = generator
    return generators


def _torch_hash(name: str, state: torch.Tensor) -> int:
    data = ctypes.string_at(state.data_ptr(), state.numel())  # a GPU's state is on the host too
    last = _last_torch_states.get(name)
    if last is None or last[0] != data:
        last = _last_torch_states[name] = (data, _hash(data))
    return last[1]


def _numpy_hash(state: dict[str, Any]) -> int:
    parts = state["state"].values()  # arrays and integers
    return _hash(b"".join(p.tobytes() if hasattr(p, "tobytes") else b"%d" % p for p in parts))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
