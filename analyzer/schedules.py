"""A rank's learning-rate schedulers, each with its advances and its optimizer's updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tracer.format.vocabulary import Kind

from .events import Event
from .rank import Rank
from .remembering import remembered
from .updates import Update


@dataclass(frozen=True)
class Schedule:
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
    def is_self_paced(self) -> bool:
        """Whether it counts its calls, and is not told a position or a metric."""
        return not any(advance.details["has_argument"] for advance in self.advances)

    def calls_before(self, seq: int) -> list[Event]:
        """As the program made them: a framework may advance it several times in one."""
        early = (advance for advance in self.advances if advance.seq < seq)
        return list(dict.fromkeys(e.inside(Kind.FRAMEWORK_SCHEDULER_STEP) or e for e in early))


@remembered
def schedules(rank: Rank) -> list[Schedule]:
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
        Schedule(origins.get(label), events, updates.get(events[0].details["optimizer"], []))
        for label, events in advances.items()
    ]


def highest(rates: Iterable[object]) -> float:
    """NaN if none is a number, as when an optimizer sets its own."""
    return max((rate for rate in rates if isinstance(rate, int | float)), default=math.nan)


def highest_rate(update: Update) -> float:
    return highest(group.get("lr") for group in update.hyperparameters)
