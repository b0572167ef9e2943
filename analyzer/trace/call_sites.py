"""The source lines of several calls, for a finding."""

from collections.abc import Iterable

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.sites import Site, site


def sites_of(events: Iterable[Event | None]) -> list[Site]:
    """Return the innermost line of each event that has one."""
    sites = []
    for event in events:
        sites += site(event)
    return sites
