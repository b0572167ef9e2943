"""Installs every probe and adapter, once torch has been imported."""

import functools
import gc
import importlib
import os
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from ranktrace._tracer import adapters, probes
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.launch.startup.seeds import SeedSource
from ranktrace._tracer.probes.settings import turn_on_determinism
from ranktrace._tracer.runtime import annotations
from ranktrace._tracer.runtime.determinism.seeding import seed_torch
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.recorder import Recorder


@functools.cache
def the_recorder() -> Recorder:
    """It records nothing until it is told to `begin`."""
    recorder = Recorder()
    for probe in _modules_of(probes):
        probe.install(recorder)
    for adapter in _modules_of(adapters):
        when_imported(adapter.MODULE, functools.partial(_install_adapter, recorder, adapter))
    return recorder


def attach(folder: str, seeds: SeedSource) -> None:
    """In a process that `trace record` has started, before the program has made anything."""
    seed_torch(seeds)
    recorder = _begin(Path(folder))
    if agent := os.environ.get(variables.AGENT):
        importlib.import_module(agent).attach(recorder)


def attach_late(folder: Path) -> Recorder:
    """In a running program. Probes and adapters that have `adopt` get to see what it has made."""
    recorder = _begin(folder)
    adopters = [m.adopt for m in _modules_of(probes) + _modules_of(adapters) if hasattr(m, "adopt")]

    def adopt_all() -> None:
        gc.collect()
        for thing in gc.get_objects():
            for adopt in adopters:
                adopt(recorder, thing)

    recorder.guarded(adopt_all)
    return recorder


def annotate(function: str, arguments: tuple[Any, ...]) -> Any:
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
    """One that does not fit its framework's version leaves a gap, not a failed import."""
    with handlers_deferred():
        try:
            adapter.install(recorder, framework)
        except Exception as error:
            cause = f"{adapter.MODULE} is not as expected: {type(error).__name__}: {error}"
            recorder.event_when_open(Kind.GAP, "", {"cause": secrets().hide(cause)}, stack=())
            recorder.warn(f"the trace will have gaps, because {cause}")


def _modules_of(package: ModuleType) -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]
