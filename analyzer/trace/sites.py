"""Lines of the user's program that a finding, a diff or a replay points to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.locations import LibraryLocation, Location


class Site(NamedTuple):
    """A line of the user's code, or of the package that runs the loop, and its part in a fault."""

    location: Location
    label: str = ""  # printed beside the line, such as "wrapped here"


def site(event: Event | None, label: str = "") -> list[Site]:
    """Return the innermost line of an event's stack.

    The result is a list, which is empty if there is no event or no stack, so that sites can be
    joined with `+`.
    """
    if event is None or not event.stack:
        return []
    return [Site(event.stack[0], label)]


def sites_of(events: Iterable[Event | None]) -> list[Site]:
    """Return the innermost line of each event that has one."""
    sites = []
    for event in events:
        sites += site(event)
    return sites


def site_of_first(events: Sequence[Event], label: str = "") -> list[Site]:
    """Return the site of the first of some events, if there are any."""
    return site(events[0], label) if events else []


def site_of_last(events: Sequence[Event], label: str = "") -> list[Site]:
    """Return the site of the last of some events, if there are any."""
    return site(events[-1], label) if events else []


def site_and_caller(event: Event | None) -> list[Site]:
    """Return an event's two innermost lines, for calls that programs tend to wrap in a helper."""
    if event is None:
        return []
    return [Site(frame) for frame in event.stack[:2]]


def call_chain(frames: Sequence[Location]) -> list[Site]:
    """Return a site for each frame of a stack, with all but the innermost labelled as callers."""
    if not frames:
        return []
    return [Site(frames[0])] + [Site(frame, "called from here") for frame in frames[1:]]


def with_callers(sites: Iterable[tuple[Location, str]]) -> list[Site]:
    """Add the user's lines under which the lines of an installed package ran.

    Only the package's first line keeps its place. Its other lines go to the end, so that they do
    not crowd out the user's.
    """
    given = [Site(*each) for each in sites]
    listed = {each.location for each in given}
    leading: list[Site] = []
    trailing: list[Site] = []
    has_library_line = False
    for each in given:
        location = each.location
        if not isinstance(location, LibraryLocation):
            leading.append(each)
            continue
        if has_library_line:
            trailing.append(each)
        else:
            leading.append(each)
            has_library_line = True
        if location.caller and location.caller not in listed:
            listed.add(location.caller)
            leading.append(Site(location.caller, "called from here"))
    return leading + trailing
