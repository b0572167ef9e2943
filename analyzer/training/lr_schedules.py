"""A rank's learning-rate schedulers, each with its `step()` calls and its optimizer's updates.

A call of `scheduler.step()` is an *advance*, to tell it from a training step. A scheduler's
*position* is its own count of advances, which torch calls `last_epoch`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, SchedulerStepEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_decay import DecayEnd, end_of_decay
from ranktrace._analyzer.training.optimizers import highest_number
from ranktrace._tracer.format.event_details import (
    CallOutcome,
    FrameworkSchedulerStepDetails,
    SchedulerAttachedDetails,
    SchedulerDetails,
)
from ranktrace._tracer.format.vocabulary import Kind

AttachedScheduler = Event[SchedulerAttachedDetails, CallOutcome]


@dataclass(frozen=True)
class LrSchedule:
    """One scheduler that has advanced at least once."""

    origin: Event[SchedulerDetails, CallOutcome] | None  # its line is the constructor's
    advances: list[SchedulerStepEvent]
    updates: list[Update]  # of its optimizer, skipped ones too

    @property
    def label(self) -> str:
        """The scheduler's label, such as `LambdaLR`."""
        return self.advances[0].subject

    @property
    def optimizer(self) -> str:
        """The label of the optimizer whose rate the scheduler sets."""
        return self.advances[0].details["optimizer"]

    @property
    def classes(self) -> list[str]:
        """The class names of the scheduler, or of its parts if it is made of others."""
        return list(self.origin.details["classes"]) if self.origin else []

    @property
    def horizon(self) -> int | None:
        """The number of advances that the scheduler was laid out for, if it states one."""
        return self.advances[-1].details["horizon"]

    @property
    def numbers(self) -> list[int]:
        """The whole numbers that a custom rate function can see. One may be its length."""
        return list(self.origin.details.get("numbers", ())) if self.origin else []

    @property
    def rates(self) -> list[float]:
        """The highest learning rate after each advance."""
        return [rate_after(advance) for advance in self.advances]

    @property
    def initial_position(self) -> float | None:
        """The position before the first advance, which is not 0 in a restored scheduler."""
        return self.origin.details["position"] if self.origin else None

    @property
    def position(self) -> float:
        """The position after the last advance."""
        first = self.advances[0].outcome.get("position") or 0
        last = self.advances[-1].outcome.get("position") or 0
        if self.counts_own_steps and first == last:
            # A subclass may keep count in its own way, or not at all.
            return max(last, len(self.advances))
        return last

    @property
    def end(self) -> DecayEnd | None:
        """The position at which the decay ends, as far as the rates show."""
        if not self.counts_own_steps:
            return None
        end = end_of_decay(self.rates)
        if end is None:
            return None
        return end.shifted(self.position - len(self.advances) + 1)

    @property
    def counts_own_steps(self) -> bool:
        """Whether the scheduler counts its calls, and is never passed a position or a metric."""
        return not any(advance.details["has_argument"] for advance in self.advances)

    def calls_before(self, seq: int) -> list[Event]:
        """Return the program's own `step()` calls before a sequence number.

        A framework may advance the scheduler several times within one of them.
        """
        advances = between(self.advances, before=seq)
        calls = [framework_call_of(advance) or advance for advance in advances]
        return list(dict.fromkeys(calls))


@cached
def lr_schedules(rank: Rank) -> list[LrSchedule]:
    """Return the schedulers that advanced, in the order of their first advances."""
    advances_by_label: dict[str, list[SchedulerStepEvent]] = {}
    for advance in rank.of_kind(Kind.SCHEDULER_STEP):
        if advance.succeeded:
            advances_by_label.setdefault(advance.subject, []).append(advance)
    updates_by_optimizer: dict[str, list[Update]] = {}
    for update in rank.updates:
        for optimizer in update.optimizers:
            updates_by_optimizer.setdefault(optimizer, []).append(update)
    declarations = {event.subject: event for event in rank.of_kind(Kind.SCHEDULER)}

    schedules = []
    for label, advances in advances_by_label.items():
        updates = updates_by_optimizer.get(advances[0].details["optimizer"], [])
        schedules.append(LrSchedule(declarations.get(label), advances, updates))
    return schedules


def attached_scheduler(rank: Rank, update: Update) -> AttachedScheduler | None:
    """Return the event of the scheduler that an update's optimizer has, be it advanced or not."""
    for attached in rank.of_kind(Kind.SCHEDULER_ATTACHED):
        if attached.subject in update.optimizers:
            return attached
    return None


def rate_after(advance: SchedulerStepEvent) -> float:
    """Return the highest learning rate that an advance set, or NaN if it is unknown."""
    return highest_number(advance.outcome.get("lr", ()))


def framework_call_of(
    advance: SchedulerStepEvent,
) -> Event[FrameworkSchedulerStepDetails, CallOutcome] | None:
    """Return the `step()` of a framework's wrapper, such as Accelerate's, that made an advance."""
    return advance.inside(Kind.FRAMEWORK_SCHEDULER_STEP)


def count_micro_batches(rank: Rank, updates: Sequence[Update]) -> int:
    """Count the backward passes that led to some updates, and any left over at the run's end."""
    first_step = updates[0].step
    last_step = updates[-1].step
    if last_step == rank.step_count - 1:
        last_step += 1
    count = 0
    for backward in rank.of_kind(Kind.BACKWARD):
        if first_step <= backward.step <= last_step and not backward.inside(Kind.BACKWARD):
            count += 1
    return count
