"""Installs every probe and adapter, once torch has been imported."""

import importlib
import os
import pkgutil
from pathlib import Path
from types import ModuleType

from .. import adapters, probes
from ..launch import variables
from ..launch.entropy import Seeds
from ..launch.imports import when_imported
from ..launch.inject import run_file
from .recorder import Recorder
from .seeding import seed_torch


def attach(folder: str, seeds: Seeds) -> None:
    seed_torch(seeds)
    recorder = Recorder(Path(folder))
    for probe in _modules_of(probes):
        probe.install(recorder)
    for adapter in _modules_of(adapters):
        _install_when_imported(recorder, adapter)
    if agent := os.environ.get(variables.AGENT):
        run_file(agent).attach(recorder)


def _install_when_imported(recorder: Recorder, adapter: ModuleType) -> None:
    """An adapter that does not fit its framework's version leaves a gap, not a failed import."""

    def install(framework: ModuleType) -> None:
        recorder.guarded(adapter.install, recorder, framework)

    when_imported(adapter.MODULE, install)


def _modules_of(package: ModuleType) -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]
