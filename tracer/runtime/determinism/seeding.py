"""Gives torch's default generators the repeatable seeds that `launch.entropy` describes."""

import functools

import torch

from ranktrace._tracer.launch.startup.seeds import SeedSource
from ranktrace._tracer.torch_private.tensors import when_cuda_starts


def seed_torch(seeds: SeedSource) -> None:
    def seed_gpus() -> None:
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seeds.draw("cuda", 53))

    @functools.wraps(torch.seed)
    def seed() -> int:
        value = seeds.draw("torch", 63)
        torch.manual_seed(value)
        return value

    torch.default_generator.manual_seed(seeds.draw("torch", 63))
    if torch.backends.cuda.is_built():
        when_cuda_starts(seed_gpus)
    torch.seed = torch.random.seed = seed
