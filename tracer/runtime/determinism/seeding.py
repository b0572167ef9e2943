"""Gives torch's default generators the repeatable seeds that `launch/startup/seeds.py` describes.

Without this, a program that sets no seed could not be replayed.
"""

import functools

import torch

from ranktrace._tracer.launch.startup.seeds import SeedSource
from ranktrace._tracer.torch_private.training import when_cuda_starts

_CPU_SEED_BITS = 63
_GPU_SEED_BITS = 53


def seed_torch(seeds: SeedSource) -> None:
    """Seed torch's generators from `seeds`, and make `torch.seed()` draw from there too."""

    def seed_gpus() -> None:
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seeds.draw("cuda", _GPU_SEED_BITS))

    @functools.wraps(torch.seed)
    def seed() -> int:
        value = seeds.draw("torch", _CPU_SEED_BITS)
        torch.manual_seed(value)
        return value

    torch.default_generator.manual_seed(seeds.draw("torch", _CPU_SEED_BITS))
    if torch.backends.cuda.is_built():
        when_cuda_starts(seed_gpus)
    torch.seed = torch.random.seed = seed
