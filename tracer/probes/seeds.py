"""Calls that seed a global random number generator, or set its state."""

import functools
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    def watch(module: ModuleType, generator: str, *names: str) -> None:
        for name in names:
            intercept(recorder, module, name, functools.partial(_seed, recorder, generator))

    watch(torch.random, "torch", "manual_seed", "set_rng_state")
    torch.manual_seed, torch.set_rng_state = torch.random.manual_seed, torch.random.set_rng_state
    watch(torch.cuda, "cuda", "manual_seed", "set_rng_state")
    when_imported("random", lambda module: watch(module, "python", "seed", "setstate"))
    when_imported("numpy.random", lambda module: watch(module, "numpy", "seed", "set_state"))


def _seed(recorder: Recorder, generator: str, /, *args: Any, **kwargs: Any) -> Observation:
    # Checkpointing rewinds inside backward, and datasets may seed for each sample.
    if recorder.backward is not None:
        recorder.backward.outcome["rewound"] = True
    elif not recorder.thread.in_loader:
        seed = next(iter([*args, *kwargs.values()]), None)
        yield
        details = {"seed": seed if type(seed) is int else None}
        after = read_generators().samples
        recorder.event_when_open(Kind.SEED, generator, details, read=(Role.RNG_AFTER, after))
