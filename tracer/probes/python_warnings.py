"""Records the warnings that Python shows, each message once."""

import functools
import warnings
from typing import Any

from ranktrace._tracer.format.event_details import MessageDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.recorder import Recorder

# A warning that quotes a changing value would otherwise fill the trace.
_MAX_WARNINGS = 200
_MAX_MESSAGE_LENGTH = 1000


def install(recorder: Recorder) -> None:
    """Observe the function that calls `showwarning`, since libraries replace that one."""
    intercept(recorder, warnings, "_showwarnmsg", functools.partial(_show, recorder))


def _show(recorder: Recorder, warning: Any, /) -> Observation:
    text = str(warning.message)
    has_room = recorder.counts[Kind.WARNING, Phase.INSTANT] < _MAX_WARNINGS
    if has_room and recorder.is_first_time((Kind.WARNING, text[:_MAX_MESSAGE_LENGTH])):
        details = MessageDetails(message=secrets().hide(text)[:_MAX_MESSAGE_LENGTH])
        recorder.event_when_open(Kind.WARNING, warning.category.__name__, details)
    yield from ()
