"""The state of the global random number generators."""

import ctypes
import hashlib
import random
import sys
from typing import Any

import torch

from .samples import Sample, sample_of_hashes


def sample_rng() -> list[Sample]:
    """One hash for each generator."""
    hashes = generator_hashes()
    hashes["python"] = hash(random.getstate()[1]) % 2**64  # a tuple of integers: no salt
    if numpy := _numpy_state():
        parts = numpy["state"].values()
        hashes["numpy"] = _hash(
            b"".join(p.tobytes() if hasattr(p, "tobytes") else b"%d" % p for p in parts)
        )
    return [sample_of_hashes(hashes)]


def generator_hashes() -> dict[str, int]:
    states = _torch_states().items()
    return {name: _hash(ctypes.string_at(s.data_ptr(), s.numel())) for name, s in states}


def generator_states() -> dict[str, Any]:
    return {**_torch_states(), "python": random.getstate(), "numpy": _numpy_state()}


def _torch_states() -> dict[str, torch.Tensor]:
    """On the host, also for a GPU."""
    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: generator.get_state() for name, generator in generators.items()}


def _numpy_state() -> dict[str, Any] | None:
    get_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
    return get_state(legacy=False) if get_state else None


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
