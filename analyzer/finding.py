"""What a rule reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from tracer.format.locations import LibraryLocation, Location

from .events import Event


class Severity(StrEnum):
    """Listed from the gravest down."""

    ERROR = "error"  # wrong whatever the author meant
    WARNING = "warning"  # almost always wrong
    INFO = "info"  # may be a choice


class Category(StrEnum):
    REPLICA = "replica"
    SYNC = "sync"
    COLLECTIVE = "collective"
    UPDATE = "update"
    SCHEDULE = "schedule"
    PRECISION = "precision"
    NUMERICS = "numerics"
    LOSS = "loss"
    DATA = "data"
    MODE = "mode"
    CHECKPOINT = "checkpoint"
    DETERMINISM = "determinism"


class Site(NamedTuple):
    """A line of the user's or of the package that runs the loop, and its part in the fault."""

    location: Location
    label: str = ""


def site(event: Event | None, label: str = "") -> list[Site]:
    """The innermost line at an event, if there is one."""
    return [Site(event.stack[0], label)] if event and event.stack else []


def site_and_caller(event: Event | None) -> list[Site]:
    """For a call that programs tend to make from a helper of their own."""
    return [Site(frame) for frame in event.stack[:2]] if event else []


def with_callers(sites: Iterable[tuple[Location, str]]) -> list[Site]:
    """After the lines of an installed package, add the user's lines that they run under."""
    result = [Site(*each) for each in sites]
    for location, _ in list(result):
        caller = location.caller if isinstance(location, LibraryLocation) else None
        if caller and all(each.location != caller for each in result):
            result.append(Site(caller, "called from here"))
    return result


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What a rule's check yields. Equal faults of several ranks become one finding."""

    step: int
    ranks: Sequence[int]  # affected
    message: str
    remedy: str
    sites: Sequence[Site] = ()  # the most telling first
    consequence: str = ""
    tensors: Sequence[str] = ()
    blame: Sequence[int] = ()  # empty when all are at fault, or when it cannot be known
    severity: Severity | None = None  # where the evidence allows less than the rule's own


@dataclass(frozen=True, kw_only=True)
class Finding(Fault):
    rule: str
    category: Category
    severity: Severity = Severity.ERROR
    effects: Sequence["Finding"] = ()  # what other rules found, and this explains

    @property
    def is_alarm(self) -> bool:
        return self.severity != Severity.INFO
