"""Starts the replay agent in a training process. The recorder imports this module by its name."""

from ranktrace._replay.agent.controller import ReplayController
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.runtime.recorder import Recorder


def attach(recorder: Recorder) -> None:
    """Hook the agent into a process's recorder."""
    # A replay runs the recorded program, so its files are trusted already.
    metadata_process.skip_below("/")
    ReplayController(recorder)
