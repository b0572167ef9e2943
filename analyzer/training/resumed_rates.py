"""Compares the learning rates after a resume with those before its checkpoint."""

import math
from itertools import pairwise

from ranktrace._analyzer.trace.events import SchedulerStepEvent, between
from ranktrace._analyzer.training.lr_schedules import rate_after
from ranktrace._analyzer.training.optimizers import highest_rate
from ranktrace._analyzer.training.resumes import Resume

# A rate that is computed twice, or stored in float32, is equal within this.
_SAME_RATE = 1e-6
# A smooth schedule's next change is less than this many times the largest of its last few.
_JUMP_FACTOR = 2
_RECENT_CHANGES = 3
# A smaller share of the rate is no jump, even in a schedule that was flat.
_SMALLEST_JUMP = 0.01
# A rate below this share of its peak has come to the end of its decay.
_SPENT = 0.02


class ResumedRates:
    """The highest learning rate of each update on both sides of a resume."""

    def __init__(self, resume: Resume) -> None:
        self.before = [highest_rate(update) for update in resume.before.updates]
        self.after = [highest_rate(update) for update in resume.after.updates]
        self._resume = resume
        self._last_advance = self._advance_at_checkpoint()
        # The rates with which the earlier training did go on, or was about to.
        self._expected = [self.before[-1]]
        self._expected += map(highest_rate, resume.updates_after_checkpoint[:1])
        if self._last_advance:
            self._expected.append(rate_after(self._last_advance))

    @property
    def is_a_new_schedule(self) -> bool:
        """Whether the scheduler is laid out differently, or the earlier decay was complete."""
        old, new = self._resume.before.schedule, self._resume.after.schedule
        if old and new and (old.classes, old.horizon) != (new.classes, new.horizon):
            return True
        if new and not old:
            return True
        if old and old.horizon and self._position_at_checkpoint >= old.horizon:
            return True
        return self.before[-1] < _SPENT * max(self.before)

    def repeated_from(self) -> int | None:
        """Return the index of the earlier update whose rate comes again out of turn, if any.

        One rate is evidence only if it is the very first. Two that differ may be from anywhere.
        """
        before, after = self.before, self.after
        if self._is_expected(after[0]):
            return None
        indices = [index for index, rate in enumerate(before) if _is_same(rate, after[0])]
        if any(index and _is_same(before[index - 1], before[-1]) for index in indices):
            return None  # the schedule is cyclic, and has taken this turn before
        if len(after) > 1 and not _is_same(after[0], after[1]):
            for index in indices:
                if index + 1 < len(before) and _is_same(before[index + 1], after[1]):
                    return None if self._closes_a_cycle(index) else index
        return 0 if 0 in indices and self.jumps() else None

    def jumps(self) -> bool:
        """Return whether the first rate is further from the last than the schedule explains."""
        return not self._is_expected(self.after[0]) and self._is_far(self.after[0])

    def position_jump(self) -> tuple[float, float] | None:
        """Return the scheduler's position before and after, if it and the rate jump."""
        old, new = self._resume.before.schedule, self._resume.after.schedule
        if not old or not new or not old.counts_own_steps or not new.counts_own_steps:
            return None
        advances = between(new.advances, self._resume.after.updates[0].call.seq)
        position = advances[0].outcome.get("position") if advances else None
        if position is None:
            return None
        # A checkpoint may be taken before or after the scheduler's step.
        if abs(position - 1 - self._position_at_checkpoint) <= 1:
            return None
        rate = rate_after(advances[0])
        # A schedule that is offset by the restored step counts from 0 and gives the right rates.
        if self._is_expected(rate) or not self._is_far(rate, steps=2):
            return None
        if position == 1 and not _is_same(rate, old.rates[0]):
            return None
        return self._position_at_checkpoint, position - 1

    @property
    def _position_at_checkpoint(self) -> float:
        if self._last_advance is None:
            return 0
        return self._last_advance.outcome.get("position") or 0

    def _advance_at_checkpoint(self) -> SchedulerStepEvent | None:
        """Return the scheduler's last step before the old optimizer's next update, if any."""
        schedule = self._resume.before.schedule
        if schedule is None:
            return None
        later = self._resume.updates_after_checkpoint
        advances = between(schedule.advances, before=later[0].call.seq if later else math.inf)
        return advances[-1] if advances else None

    def _is_expected(self, rate: float) -> bool:
        return math.isnan(rate) or any(_is_same(rate, each) for each in self._expected)

    def _is_far(self, rate: float, steps: int = 1) -> bool:
        changes = [abs(b - a) for a, b in pairwise(self.before) if not _is_same(a, b)]
        usual = max(changes[-_RECENT_CHANGES:], default=0)
        if len(self.before) > 1 and _is_same(*self.before[-2:]) and rate > self.before[-1]:
            usual = 0  # a rate that was flat does not rise by itself
        limit = max(_JUMP_FACTOR * steps * usual, _SMALLEST_JUMP * self.before[-1])
        return abs(rate - self.before[-1]) > limit

    def _closes_a_cycle(self, index: int) -> bool:
        """Return whether a rate that has risen and fallen arrives smoothly where it began."""
        has_fallen = self.before[-1] < max(self.before) and self.before[index] < self.before[-1]
        return index == 0 and has_fallen and not self._is_far(self.after[0])


def _is_same(rate: float, other: float) -> bool:
    return math.isclose(rate, other, rel_tol=_SAME_RATE)
