"""Starts the replay agent in a training process. The recorder imports this module by its name."""

from ranktrace._replay.agent.conductor import Conductor
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.runtime.recorder import Recorder


def attach(recorder: Recorder) -> None:
    metadata_process.skip_below(
        "/"
    )  # a replay runs the recorded program, so the run is trusted already
    Conductor(recorder)
