"""Creates the process's `Recorder`, installs every probe and adapter, and begins recording.

`launch/inject.py` calls `attach` once the program has imported torch, and `ranktrace.record()`
calls `attach_late`.
"""

import functools
import gc
import importlib
import os
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from ranktrace._tracer import adapters, probes
from ranktrace._tracer.format.event_details import GapDetails
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.launch.startup.seeds import SeedSource
from ranktrace._tracer.runtime import annotations
from ranktrace._tracer.runtime.determinism.numerics import turn_on_determinism
from ranktrace._tracer.runtime.determinism.seeding import seed_torch
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.recorder import Recorder


@functools.cache
def the_recorder() -> Recorder:
    """Return the one recorder of this process. It records nothing until it is told to `begin`."""
    recorder = Recorder()
    for probe in _modules_of(probes):
        probe.install(recorder)
    for adapter in _modules_of(adapters):
        when_imported(adapter.MODULE, functools.partial(_install_adapter, recorder, adapter))
    return recorder


def attach(folder: str, seeds: SeedSource) -> None:
    """Record a process that `trace record` has started, before the program has made anything."""
    seed_torch(seeds)
    recorder = _begin(Path(folder))
    if agent := os.environ.get(variables.AGENT):  # the process is part of a replay
        importlib.import_module(agent).attach(recorder)


def attach_late(folder: Path) -> Recorder:
    """Record a running program. Each `adopt` of a probe or adapter is shown all live objects."""
    recorder = _begin(folder)
    modules = _modules_of(probes) + _modules_of(adapters)
    adopters = [module.adopt for module in modules if hasattr(module, "adopt")]

    def adopt_all() -> None:
        gc.collect()
        for instance in gc.get_objects():
            for adopt in adopters:
                adopt(recorder, instance)

    recorder.guarded(adopt_all)
    return recorder


def annotate(function: str, arguments: tuple[Any, ...]) -> Any:
    """Run a function of `annotations.py` under the recorder's guard, for the public package."""
    recorder = the_recorder()
    return recorder.guarded(getattr(annotations, function), recorder, *arguments)


def _begin(folder: Path) -> Recorder:
    recorder = the_recorder()
    metadata_process.skip_below(folder)
    recorder.begin(folder)
    if recorder.settings.deterministic:
        turn_on_determinism()
    return recorder


def _install_adapter(recorder: Recorder, adapter: ModuleType, framework: ModuleType) -> None:
    """An adapter that does not fit its framework's version leaves a gap, and no failed import."""
    with handlers_deferred():
        try:
            adapter.install(recorder, framework)
        except Exception as error:
            cause = f"{adapter.MODULE} is not as expected: {type(error).__name__}: {error}"
            details = GapDetails(cause=secrets().hide(cause))
            recorder.event_when_open(Kind.GAP, "", details, stack=())
            recorder.warn(f"the trace will have gaps, because {cause}")


def _modules_of(package: ModuleType) -> list[ModuleType]:
    """Import all modules of a package, in the order of their names."""
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]
