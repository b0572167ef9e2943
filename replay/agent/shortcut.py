"""Takes a rank from the start of the script to a snapshot, without the training between."""

from pathlib import Path

from ranktrace._replay.agent.data_position import Steering, force_rates
from ranktrace._replay.agent.dry_steps import DrySteps
from ranktrace._replay.agent.restore import Restorer
from ranktrace._replay.agent.snapshot import Snapshot
from ranktrace._replay.mailbox import DRY, Shortcut
from ranktrace._tracer.runtime.recorder import Recorder


class Journey:
    def __init__(self, recorder: Recorder, shortcut: Shortcut, is_edited: bool) -> None:
        self._recorder, self._shortcut = recorder, shortcut
        snapshot = Snapshot(Path(shortcut.snapshot))
        self._restorer = Restorer(recorder, snapshot, is_edited)
        recorder.marks = self._steering = Steering(recorder.marks, snapshot, shortcut.passes)
        is_dry = shortcut.method == DRY
        self._dry = DrySteps(recorder, self._steering, shortcut.shapes) if is_dry else None

    def advance(self) -> bool:
        """At each step boundary. Returns whether the snapshot's state is now in place."""
        recorder, shortcut, dry = self._recorder, self._shortcut, self._dry
        if recorder.step < shortcut.warm_up:
            return False
        while dry and recorder.step in shortcut.passed_over:
            recorder.skip_to(recorder.step + 1)
        if dry and recorder.step < shortcut.step:
            dry.start()
            return False
        if dry:
            dry.stop()
        else:
            force_rates(shortcut.rates)
        self._steering.is_active = False
        self._restorer.restore()
        recorder.skip_to(shortcut.step)
        return True
