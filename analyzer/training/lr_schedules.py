"""A rank's learning-rate schedulers, each with its advances and its optimizer's updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.lr_decay import DecayEnd, end_of_decay
from ranktrace._tracer.format.vocabulary import Kind


@dataclass(frozen=True)
class LrSchedule:
    origin: Event | None  # its line is the constructor's
    advances: list[Event]
    updates: list[Update]  # skipped ones too

    @property
    def label(self) -> str:
        return self.advances[0].subject

    @property
    def optimizer(self) -> str:
        return str(self.advances[0].details["optimizer"])

    @property
    def horizon(self) -> int | None:
        """The number of advances that it was laid out for, where it says so."""
        horizon: int | None = self.advances[-1].details["horizon"]
        return horizon

    @property
    def numbers(self) -> list[int]:
        """The whole numbers that its function can see, if that is not one of torch's."""
        return list(self.origin.details.get("numbers", ())) if self.origin else []

    @property
    def rates(self) -> list[float]:
        """After each advance."""
        return [highest(advance.outcome.get("lr", ())) for advance in self.advances]

    @property
    def position(self) -> float:
        """After the last advance. A subclass may keep count in its own way, or not at all."""
        first, last = (self.advances[at].outcome.get("position") or 0 for at in (0, -1))
        if self.counts_own_steps and first == last:
            return max(last, len(self.advances))
        return last

    @property
    def end(self) -> DecayEnd | None:
        """The position at which its rates show that the decay ends."""
        if not self.counts_own_steps or not (end := end_of_decay(self.rates)):
            return None
        return end.shifted(self.position - len(self.advances) + 1)

    @property
    def counts_own_steps(self) -> bool:
        """Whether it counts its calls, and is not told a position or a metric."""
        return not any(advance.details["has_argument"] for advance in self.advances)

    def calls_before(self, seq: int) -> list[Event]:
        """As the program made them: a framework may advance it several times in one."""
        early = (advance for advance in self.advances if advance.seq < seq)
        return list(dict.fromkeys(e.inside(Kind.FRAMEWORK_SCHEDULER_STEP) or e for e in early))


@cached
def lr_schedules(rank: Rank) -> list[LrSchedule]:
    advances: dict[str, list[Event]] = {}
    for event in rank.of_kind(Kind.SCHEDULER_STEP):
        if event.succeeded:
            advances.setdefault(event.subject, []).append(event)
    origins = {event.subject: event for event in rank.of_kind(Kind.SCHEDULER)}
    updates: dict[str, list[Update]] = {}
    for update in rank.updates:
        for optimizer in update.optimizers:
            updates.setdefault(optimizer, []).append(update)
    return [
        LrSchedule(origins.get(label), events, updates.get(events[0].details["optimizer"], []))
        for label, events in advances.items()
    ]


def batches_of(rank: Rank, updates: list[Update]) -> int:
    """The backward passes that led to these updates, and any that were left over at the end."""
    first, last = updates[0].step, updates[-1].step
    if last == rank.step_count - 1:
        last += 1
    backwards = rank.of_kind(Kind.BACKWARD)
    return sum(first <= each.step <= last and not each.inside(Kind.BACKWARD) for each in backwards)


def highest(rates: Iterable[object]) -> float:
    """NaN if none is a number, as when an optimizer sets its own."""
    return max((rate for rate in rates if isinstance(rate, int | float)), default=math.nan)


def highest_rate(update: Update) -> float:
    return highest(group.get("lr") for group in update.hyperparameters)
