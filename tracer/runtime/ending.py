"""Records a process's last events. A killed process has none, and its trace is whole without."""

from ..format.vocabulary import Kind, Role
from .recorder import Recorder
from .secrecy import secrets
from .stacks import traceback_stack
from .weights import gradients, read_weights

_LONGEST_MESSAGE = 2000


def record_exception(recorder: Recorder, error: BaseException) -> None:
    if recorder.has_started and recorder.is_first_mention(Kind.EXCEPTION):
        details = {"message": secrets().hide(str(error))[:_LONGEST_MESSAGE]}
        stack = traceback_stack(error.__traceback__)
        recorder.event(Kind.EXCEPTION, type(error).__name__, details, stack=stack)
        recorder.log.commit()
        for task in recorder.on_exception:
            task(error)
        recorder.drain()  # the launcher may kill this process before it can exit


def record_exit(recorder: Recorder, status: int) -> None:
    if not recorder.has_started or not recorder.is_first_mention(Kind.EXIT):
        return
    event = recorder.event(Kind.EXIT, details={"status": status}, stack=())
    try:
        # More work for a device that is stuck would fill its queue, and block this process.
        if recorder.log.drain():
            for model in recorder.catalog.models():
                read_weights(recorder, event, model)
            recorder.read(event, Role.GRADIENT, gradients(recorder.catalog.all_parameters()))
        for task in recorder.on_exit:
            task()
    finally:
        recorder.drain()
