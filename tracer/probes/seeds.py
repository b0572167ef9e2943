"""Records the calls that seed a global random number generator, or set its state."""

import functools
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.format.event_details import SeedDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine


def install(recorder: Recorder) -> None:
    """Observe the generators of torch, CUDA, Python and NumPy."""

    def watch(module: ModuleType, generator: str, *functions: str) -> None:
        for function in functions:
            intercept(recorder, module, function, functools.partial(_seed, recorder, generator))

    watch(torch.random, "torch", "manual_seed", "set_rng_state")
    torch.manual_seed = torch.random.manual_seed
    torch.set_rng_state = torch.random.set_rng_state
    watch(torch.cuda, "cuda", "manual_seed", "set_rng_state")
    when_imported("random", lambda module: watch(module, "python", "seed", "setstate"))
    when_imported("numpy.random", lambda module: watch(module, "numpy", "seed", "set_state"))


def _seed(recorder: Recorder, generator: str, /, *args: Any, **kwargs: Any) -> Observation:
    if recorder.backward is not None:  # checkpointing rewinds the generators inside backward
        recorder.backward.outcome["rewound"] = True
        return
    if inside_autograd_engine():  # it does the same under `autograd.grad`
        return
    if recorder.thread.in_loader:  # a dataset may seed for each sample
        return
    arguments = [*args, *kwargs.values()]
    seed = arguments[0] if arguments and type(arguments[0]) is int else None
    yield
    details: SeedDetails = {"seed": seed}
    after = read_generators().fingerprints
    recorder.event_when_open(Kind.SEED, generator, details, read=(Role.RNG_AFTER, after))
