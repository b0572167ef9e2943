"""Marks the steps in which the job saves a checkpoint, so that a replay can start from that.

`runtime/checkpoints/marks.py` says when a mark is gathered, and `mark_contents.py` what it holds.
"""

import os

from ranktrace._tracer.launch import variables
from ranktrace._tracer.runtime.checkpoints.marks import CheckpointMarker
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    """Follow the steps and their saves, except in a replay, whose checkpoints are thrown away."""
    if variables.AGENT in os.environ:
        return
    marker = CheckpointMarker(recorder)
    hooks = recorder.hooks
    hooks.on_trace_opened.append(marker.reset)
    hooks.on_step_end.append(marker.at_step_boundary)
    hooks.on_save.append(marker.note_save)
    hooks.before_batch_or_forward.append(marker.before_batch_or_forward)
    hooks.before_commit.append(marker.write_ready)
    hooks.on_exception.append(lambda _: marker.finish())
    hooks.on_exit.append(marker.finish)
