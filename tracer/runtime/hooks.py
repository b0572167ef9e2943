"""The callbacks through which probes and replays learn what the recorder is doing.

To subscribe, append to a list: `recorder.hooks.on_step_end.append(self.flush)`. Callbacks run in
the order of their list, inside `Recorder.guarded`.
"""

from collections.abc import Callable

from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.levels.op_calls import OpCall, OpWatcher
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

Callback = Callable[[], object]
# Takes the event, the role, the local pieces of the tensors, and their fingerprints.
ReadCallback = Callable[[int, Role, TensorList, list[FingerprintRows]], None]


class RecorderHooks:
    """One list of callbacks for each moment of a recording."""

    def __init__(self) -> None:
        # The life of a trace

        # A trace has been opened, so state from an earlier trace or a parent process is stale.
        self.on_trace_opened: list[Callback] = []
        # What is recorded may have changed: the level, or the tensors that are kept.
        self.on_settings_changed: list[Callback] = []
        # The program is ending with this exception, which has been recorded already.
        self.on_exception: list[Callable[[BaseException], None]] = []
        # The trace is about to end. Anything that is still held must be written now.
        self.on_exit: list[Callback] = []

        # The training loop

        # A pass over a loader, a batch or a forward pass is about to begin.
        self.before_training: list[Callback] = []
        # A batch or a forward pass is about to begin. These run after `before_training`.
        self.before_batch_or_forward: list[Callback] = []
        # A step has ended and no observed call is open. `recorder.step` is the next step.
        self.on_step_end: list[Callback] = []
        # The program saves, or prepares to. This takes a name for the call, and the path if known.
        self.on_save: list[Callable[[str, str | None], None]] = []

        # Each run of a probe

        # The probe is about to read tensors. These return a mask of those that another stream or
        # thread may be writing, and which are left out. It is empty if there are none.
        self.is_being_written: list[Callable[[Role, TensorList], list[bool]]] = []
        # The probe has fingerprinted tensors.
        self.on_read: list[ReadCallback] = []
        # The probe has returned. Events that these record are committed with the probe's.
        self.before_commit: list[Callback] = []
        # The probe's events have been written.
        self.after_commit: list[Callback] = []

        # The level `op`, for replays

        # Each watcher is called before and after every op.
        self.op_watchers: list[OpWatcher] = []
        # An op has raised an exception.
        self.on_op_failure: list[Callable[[OpCall], None]] = []
