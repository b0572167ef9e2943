"""Gives torch the numerical settings that it had, wherever the script took them from."""

from typing import Any

from ranktrace._tracer.runtime.determinism import numerics
from ranktrace._tracer.runtime.recorder import Recorder


def repeat_settings(recorder: Recorder, by_step: dict[str, dict[str, Any]]) -> None:
    """Each at the first batch or forward of its step, just where it was read."""
    due = dict(by_step)

    def restore() -> None:
        if recorded := due.pop(str(recorder.step), None):
            numerics.restore(recorded)

    recorder.before_batch_or_forward.insert(0, restore)
