"""Takes a rank from the start of the script to a snapshot, without the training in between.

A few real steps come first, so that the program creates the objects that the snapshot fills. Dry
steps then run the loop up to the snapshot's step, whereas a splice jumps there at once.
"""

import time
from collections import deque
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ranktrace._replay.agent.checkpoint import CheckpointRestorer
from ranktrace._replay.agent.data_position import DataPosition
from ranktrace._replay.agent.dry_steps import DrySteps
from ranktrace._replay.agent.restore import SnapshotRestorer
from ranktrace._replay.agent.snapshot import SnapshotReader
from ranktrace._replay.agent.zero_parameters import refresh_zero_parameters
from ranktrace._replay.checkpoints.files import UnreadableCheckpoint
from ranktrace._replay.mailbox import Mailbox, ShortcutFailure, SnapshotRoute
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer

# Dry steps get this share of the time allowed before their pace is judged: the first may compile.
_SHARE_TO_JUDGE_PACE = 0.1


class ShortcutError(Exception):
    """The snapshot cannot be reached. The message is a clause that says why."""

    def __init__(self, reason: str, failure: ShortcutFailure) -> None:
        super().__init__(reason)
        self.failure = failure


class FastForward:
    """One rank's way to its snapshot. The controller calls `advance` at the end of each step."""

    def __init__(
        self, recorder: Recorder, route: SnapshotRoute, mailbox: Mailbox, is_edited: bool
    ) -> None:
        self._recorder = recorder
        self._route = route
        snapshot = SnapshotReader(Path(route.snapshot))
        self._restorer: SnapshotRestorer | CheckpointRestorer
        if route.checkpoint is None:
            self._restorer = SnapshotRestorer(recorder, snapshot, is_edited)
        else:
            try:
                self._restorer = CheckpointRestorer(recorder, snapshot, route.checkpoint, mailbox)
            except UnreadableCheckpoint as error:
                failure = ShortcutFailure(recorder.step, is_snapshot_at_fault=True)
                raise ShortcutError(f"the checkpoint {error}", failure) from error
        self._data_position = DataPosition(recorder.marks, snapshot, route.passes)
        recorder.marks = self._data_position
        self._dry_steps: DrySteps | None = None
        self._dry_since: float | None = None
        if route.method == ReplayMethod.DRY_STEPS:
            self._dry_steps = DrySteps(recorder, self._data_position, route.shapes)

    def advance(self) -> bool:
        """Prepare the next step, and return whether the snapshot's state is now in place."""
        recorder = self._recorder
        route = self._route
        if recorder.step < route.warm_up:
            return False
        if self._dry_steps:
            while recorder.step in route.passed_over:
                recorder.skip_to(recorder.step + 1)
            if recorder.step < route.step:
                self._dry_steps.start()
                self._check_pace()
                return False
            self._dry_steps.stop()
        else:
            _force_learning_rates(route.rates)
        self._data_position.is_active = False
        self._restorer.restore()
        refresh_zero_parameters(recorder)
        recorder.skip_to(route.step)
        return True

    def before_batch_or_forward(self) -> None:
        """Restore those parts of a checkpoint that the job saved after the step's boundary."""
        if isinstance(self._restorer, CheckpointRestorer):
            self._restorer.correct()

    def _check_pace(self) -> None:
        """The estimate cannot know how long workers take to load what the GPU never waited for."""
        route = self._route
        if self._dry_since is None:
            self._dry_since = time.monotonic()
            return
        seconds = time.monotonic() - self._dry_since
        step = self._recorder.step
        needed = seconds * (route.step - route.warm_up) / (step - route.warm_up)
        has_run_long_enough = seconds > _SHARE_TO_JUDGE_PACE * route.seconds_allowed
        if has_run_long_enough and needed > route.seconds_allowed:
            reason = f"{step - route.warm_up} dry steps took {seconds:.0f} s, which is too slow"
            raise ShortcutError(reason, ShortcutFailure(step, seconds_needed=needed))


def _force_learning_rates(rates: list[list[Any]]) -> None:
    """Give each of the coming updates its recorded learning rates.

    After a splice, a loop that works out the rate from its own counter would be behind.
    """
    coming = deque(rates)

    def set_rates(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not coming or is_wrapper_optimizer(optimizer):
            return
        for group, rate in zip(optimizer.param_groups, coming.popleft(), strict=False):
            if isinstance(rate, float) and isinstance(group.get("lr"), float):
                group["lr"] = rate

    register_optimizer_step_pre_hook(set_rates)
