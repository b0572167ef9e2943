"""The state of the global random number generators, as one hash each."""

import ctypes
import hashlib
import random
import sys

import torch

from .samples import Sample, sample_of_hashes


def sample_rng() -> list[Sample]:
    hashes = {
        "torch": _hash_generator(torch.default_generator),
        "python": hash(random.getstate()[1]) % 2**64,  # a tuple of integers: no salt
    }
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        hashes["cuda"] = _hash_generator(torch.cuda.default_generators[torch.cuda.current_device()])
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        state = get_state(legacy=False)["state"]
        parts = [
            part.tobytes() if hasattr(part, "tobytes") else b"%d" % part for part in state.values()
        ]
        hashes["numpy"] = _hash(b"".join(parts))
    return [sample_of_hashes(hashes)]


def _hash_generator(generator: torch.Generator) -> int:
    state = generator.get_state()  # on the host, also for a GPU
    return _hash(ctypes.string_at(state.data_ptr(), state.numel()))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
