"""The state of the global random number generators."""

import ctypes
import hashlib
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .samples import Sample, sample_of_hashes


def sample_rng() -> list[Sample]:
    """One hash for each generator."""
    return [sample_of_hashes(all_generator_hashes())]


def all_generator_hashes() -> dict[str, int]:
    hashes = generator_hashes()
    hashes["python"] = hash(random.getstate()[1]) % 2**64  # a tuple of integers: no salt
    if numpy := _numpy_state():
        parts = numpy["state"].values()
        hashes["numpy"] = _hash(
            b"".join(p.tobytes() if hasattr(p, "tobytes") else b"%d" % p for p in parts)
        )
    return hashes


def generator_hashes(generators: Mapping[str, torch.Generator] | None = None) -> dict[str, int]:
    """By default of torch's global ones."""
    states = _torch_states(generators).items()
    return {name: _hash(ctypes.string_at(s.data_ptr(), s.numel())) for name, s in states}


def generator_states() -> dict[str, Any]:
    return {**_torch_states(), "python": random.getstate(), "numpy": _numpy_state()}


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


def _torch_states(own: Mapping[str, torch.Generator] | None = None) -> dict[str, torch.Tensor]:
    """On the host, also for a GPU."""
    return {name: each.get_state() for name, each in (own or _global_generators()).items()}


def _global_generators() -> dict[str, torch.Generator]:
    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            if index == current or generator.get_offset():  # a program need not set its device
                generators["cuda" if index == current else f"cuda:{index}"] = generator
    return generators


def _numpy_state() -> dict[str, Any] | None:
    get_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
    return get_state(legacy=False) if get_state else None


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
