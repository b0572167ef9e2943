"""Records a process's last events. A killed process has none, and its trace is whole without."""

import os
import subprocess
from dataclasses import replace

import torch

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.launch import variables
from ranktrace._tracer.runtime.models.weights import gradients_of, read_weights
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import traceback_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.writing.trace_log import process_name, recorded_processes
from ranktrace._tracer.torch_private.tensors import has_process_group

_LONGEST_MESSAGE = 2000
_LAUNCHERS = ("torch.distributed.elastic.", "torch.multiprocessing.")


def record_exception(recorder: Recorder, error: BaseException) -> None:
    if not recorder.has_started and not _ends_the_set_up(recorder, error):
        return
    if recorder.is_first_time(Kind.EXCEPTION):
        details = {"message": secrets().hide(str(error))[:_LONGEST_MESSAGE]}
        stack = traceback_stack(error.__traceback__)
        recorder.event(Kind.EXCEPTION, type(error).__name__, details, stack=stack)
        recorder.log.commit()
        for task in recorder.on_exception:
            task(error)
        recorder.drain()  # the launcher may kill this process before it can exit


def _ends_the_set_up(recorder: Recorder, error: BaseException) -> bool:
    """Whether a process that has recorded nothing yet was going to train.

    Launchers and helpers import torch too, and their failures must not pass for a rank's.
    """
    if not isinstance(error, Exception) or isinstance(error, subprocess.CalledProcessError):
        return False
    if type(error).__module__.startswith(_LAUNCHERS):  # it reports that a child has failed
        return False
    assert recorder.folder is not None
    others = recorded_processes(recorder.folder)
    if process_name(os.getppid()) in others:
        return False
    if not others or has_process_group() or variables.first_integer(variables.RANKS, -1) >= 0:
        return True
    return any(isinstance(thing, torch.optim.Optimizer) for thing, _ in recorder.origins.items())


def record_exit(recorder: Recorder, status: int) -> None:
    if not recorder.has_started or not recorder.is_first_time(Kind.EXIT):
        return
    event = recorder.event(Kind.EXIT, details={"status": status}, stack=())
    try:
        # More work for a device that is stuck would fill its queue, and block this process.
        if recorder.log.drain():
            for model in recorder.catalog.models():
                read_weights(recorder, event, model)
            recorder.read(event, Role.GRADIENT, gradients_of(recorder.catalog.all_parameters()))
        for task in recorder.on_exit:
            task()
        if status == 0 and not recorder.counts[Kind.EXCEPTION, Phase.INSTANT]:
            _advise_of_idle_settings(recorder)
    finally:
        recorder.drain()


def _advise_of_idle_settings(recorder: Recorder) -> None:
    """Only now is it known that `--steps` or `--match` chose nothing."""
    if not recorder.step or variables.AGENT in os.environ:  # a helper, or a replay
        return
    settings = recorder.settings
    if settings.steps and all((start or 0) > recorder.step for start, _ in settings.steps):
        recorder.advise(f"--steps chose nothing: the run ended after {recorder.step} steps")
        return
    if not recorder.submodules_seen:
        return
    for pattern in settings.match:
        if not any(map(replace(settings, match=[pattern]).matches, recorder.submodules_seen)):
            examples = ", ".join(sorted(recorder.submodules_seen)[:3])
            recorder.advise(
                f"--match '{pattern}' fits no module that rank {recorder.log.rank} called in "
                f"those steps (some that it did: {examples})"
            )
