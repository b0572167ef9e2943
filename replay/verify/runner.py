"""Runs experiments inside a training process, on the subjects that one step has."""

import contextlib
import functools
import importlib
import random
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ranktrace._replay.verify.experiment import (
    CannotRun,
    Experiment,
    ExperimentOutcome,
    ExperimentsReport,
    Observer,
    SubjectKind,
    Unexamined,
)
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import library_files, read_source
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.dispatcher import modes_and_autocast_off

# Experiments choose what to probe at random, and must give the same answer each time.
_SEED = 0
_MAX_ERROR_LENGTH = 200


class ExperimentRunner:
    """Make it before the program has made anything. Then `begin` and `close` it around a step."""

    def __init__(self, recorder: Recorder, names: Sequence[str]) -> None:
        self._experiments = [_load(name) for name in names]
        self._outcomes = {name: ExperimentOutcome() for name in names}
        self._observers: dict[SubjectKind, Observer] = {}
        for kind in sorted({each.subject for each in self._experiments}):
            module = importlib.import_module(f"ranktrace._replay.subjects.{kind}.observer")
            self._observers[kind] = module.install(recorder, functools.partial(self._examine, kind))

    def begin(self) -> None:
        """Start to look for subjects."""
        for observer in self._observers.values():
            observer.begin()

    def close(self) -> ExperimentsReport:
        """Stop, and return what came of each experiment."""
        unobserved = {kind: observer.close() for kind, observer in self._observers.items()}
        for experiment in self._experiments:
            outcome = self._outcomes[experiment.name]
            absence, failures = unobserved[experiment.subject]
            outcome.obstacles += failures
            if not outcome.examined and not outcome.obstacles:
                outcome.obstacles.append(absence)
        sources = self._sources()
        return ExperimentsReport(self._outcomes, sources, sorted(library_files & sources.keys()))

    def _sources(self) -> dict[str, dict[str, Any]]:
        files: set[str] = set()
        for outcome in self._outcomes.values():
            for violation in outcome.violations:
                for line in violation.lines:
                    files.update(file for file, _, _ in line.stack)
        return {file: secrets().hide_in_fields(read_source(file) or {"text": ""}) for file in files}

    def _examine(self, kind: SubjectKind, subject: Any) -> None:
        for experiment in self._experiments:
            if experiment.subject == kind:
                outcome = self._outcomes[experiment.name]
                started = time.perf_counter()
                with _own_random_numbers(), modes_and_autocast_off(), torch.enable_grad():
                    _run(experiment, subject, outcome)
                outcome.seconds += time.perf_counter() - started


def _load(name: str) -> Experiment:
    module = importlib.import_module(f"ranktrace._replay.experiments.{name.replace('-', '_')}")
    experiment: Experiment = module.run
    return experiment


def _run(experiment: Experiment, subject: Any, outcome: ExperimentOutcome) -> None:
    try:
        for result in experiment.run(subject):
            if isinstance(result, Unexamined):
                outcome.notes.append(result.note)
            else:
                outcome.violations.append(result)
    except CannotRun as obstacle:
        outcome.obstacles.append(str(obstacle))
    except Exception as error:  # such as a lack of memory, or an op that cannot be run again
        first_line = secrets().hide(str(error)).partition("\n")[0][:_MAX_ERROR_LENGTH]
        outcome.obstacles.append(f"it failed with {type(error).__name__}: {first_line}")
        outcome.traceback = secrets().hide(traceback.format_exc())
    else:
        outcome.examined += 1


@contextlib.contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Seed torch's generators, and afterwards give all global generators their states back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(_SEED)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
