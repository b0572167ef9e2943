"""Records the events that end a trace: an uncaught exception, and the exit.

The probe `ending` and `ranktrace.record()` call these. A killed process has neither event, and its
trace is whole without them.
"""

import os
import subprocess
from dataclasses import replace

from torch.optim import Optimizer

from ranktrace._tracer.format.event_details import ExitDetails, GapDetails, MessageDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.launch import variables
from ranktrace._tracer.runtime.models.weights import gradients_of, read_weights
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import traceback_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.writing.trace_log import process_name, recorded_processes
from ranktrace._tracer.torch_private.distributed import has_process_group

_MAX_MESSAGE_LENGTH = 2000
_MAX_EXAMPLE_MODULES = 3
# An exception from one of these packages only reports that a child process has failed.
_LAUNCHER_PACKAGES = ("torch.distributed.elastic.", "torch.multiprocessing.")


def record_exception(recorder: Recorder, error: BaseException) -> None:
    """Record the exception that ends the program, once, and flush everything."""
    if not recorder.has_started and not _is_crash_in_set_up(recorder, error):
        return
    if not recorder.is_first_time(Kind.EXCEPTION):
        return
    message = secrets().hide(str(error))[:_MAX_MESSAGE_LENGTH]
    stack = traceback_stack(error.__traceback__)
    recorder.event(
        Kind.EXCEPTION, type(error).__name__, MessageDetails(message=message), stack=stack
    )
    _wait_for_devices(recorder)
    for hook in recorder.hooks.on_exception:
        hook(error)
    recorder.drain()  # the launcher may kill this process before it can exit


def record_exit(recorder: Recorder, status: int) -> None:
    """Record the exit with the final weights and gradients, once, and flush everything."""
    if not recorder.has_started or not recorder.is_first_time(Kind.EXIT):
        return
    recorder.schedule.end_pause()
    event = recorder.event(Kind.EXIT, details=ExitDetails(status=status), stack=())
    try:
        # More work for a device that is stuck would fill its queue, and block this process.
        if _wait_for_devices(recorder):
            for model in recorder.catalog.models():
                read_weights(recorder, event, model)
            recorder.read(event, Role.GRADIENT, gradients_of(recorder.catalog.all_parameters()))
        for hook in recorder.hooks.on_exit:
            hook()
        if status == 0 and not recorder.counts[Kind.EXCEPTION, Phase.INSTANT]:
            _advise_of_unused_options(recorder)
    finally:
        recorder.drain()


def _wait_for_devices(recorder: Recorder) -> bool:
    """Write all readings that arrive, and return whether the devices still work.

    What a device never sends is recorded as a gap.
    """
    if recorder.log.drain():
        return True
    missing = recorder.log.awaited_readings
    if missing and recorder.is_first_time(_wait_for_devices):
        cause = f"the device failed or is stuck, and never sent its last {missing} readings"
        recorder.event(Kind.GAP, details=GapDetails(cause=cause, probe="devices"), stack=())
        recorder.log.commit()
    return False


def _is_crash_in_set_up(recorder: Recorder, error: BaseException) -> bool:
    """Return whether a process that fails before it has recorded anything was going to train.

    Launchers and helpers import torch too, and their failures must not pass for a rank's.
    """
    if not isinstance(error, Exception) or isinstance(error, subprocess.CalledProcessError):
        return False
    if type(error).__module__.startswith(_LAUNCHER_PACKAGES):
        return False
    assert recorder.folder is not None
    others = recorded_processes(recorder.folder)
    if process_name(os.getppid()) in others:  # a helper that a rank has started
        return False
    has_rank = has_process_group() or variables.first_integer(variables.RANKS, -1) >= 0
    if not others or has_rank:
        return True
    return any(isinstance(instance, Optimizer) for instance, _ in recorder.origins.items())


def _advise_of_unused_options(recorder: Recorder) -> None:
    """Say if `--steps` or `--match` chose nothing, which is known only at the end."""
    if not recorder.step or variables.AGENT in os.environ:  # a helper, or a replay
        return
    settings = recorder.settings
    if settings.steps and all((start or 0) > recorder.step for start, _ in settings.steps):
        recorder.advise(f"--steps chose nothing: the run ended after {recorder.step} steps")
        return
    if not recorder.submodules_seen:
        return
    for pattern in settings.match:
        only_this_pattern = replace(settings, match=[pattern])
        if not any(map(only_this_pattern.matches, recorder.submodules_seen)):
            examples = ", ".join(sorted(recorder.submodules_seen)[:_MAX_EXAMPLE_MODULES])
            recorder.advise(
                f"--match '{pattern}' fits no module that rank {recorder.log.rank} called in "
                f"those steps (some that it did: {examples})"
            )
