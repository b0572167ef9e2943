"""What a rule reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.locations import LibraryLocation, Location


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
    """Add the user's lines that an installed package's lines run under.

    Only the package's first line keeps its place, so that its others do not crowd out the user's.
    """
    given = [Site(*each) for each in sites]
    present = {each.location for each in given}
    first: list[Site] = []
    last: list[Site] = []
    has_library_line = False
    for each in given:
        location = each.location
        if not isinstance(location, LibraryLocation):
            first.append(each)
            continue
        if has_library_line:
            last.append(each)
        else:
            first.append(each)
            has_library_line = True
        if location.caller and location.caller not in present:
            present.add(location.caller)
            first.append(Site(location.caller, "called from here"))
    return first + last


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
