"""The warnings that Python shows, each once."""

import functools
import warnings
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.recorder import Recorder

_MOST_WARNINGS, _LONGEST_MESSAGE = 200, 1000


def install(recorder: Recorder) -> None:
    # Programs and libraries replace `showwarning`; all warnings pass this on their way there.
    intercept(recorder, warnings, "_showwarnmsg", functools.partial(_show, recorder))


def _show(recorder: Recorder, warning: Any, /) -> Observation:
    message = str(warning.message)[:_LONGEST_MESSAGE]
    has_room = recorder.counts[Kind.WARNING, Phase.INSTANT] < _MOST_WARNINGS
    if has_room and recorder.is_first_time((Kind.WARNING, message)):
        message = secrets().hide(str(warning.message))[:_LONGEST_MESSAGE]
        recorder.event_when_open(Kind.WARNING, warning.category.__name__, {"message": message})
    yield from ()
