"""One step's events in order, with callees indented under their callers."""

from collections.abc import Sequence

from rich.text import Text

from tracer.format.reader import Location
from tracer.format.vocabulary import Kind

from ...events import Event
from ...rank import Rank
from ...run import Run
from ...words import span_of_ranks
from ..describe import describe_event, is_description
from .terminal import Lines, place, table

_LONGEST_SOURCE, _MOST_FRAMES = 60, 12


def step_lines(run: Run, ranks: Sequence[Rank], step: int) -> Lines:
    """Ranks that made the same calls from the same lines are shown once."""
    alike: dict[object, list[Rank]] = {}
    for rank in ranks:
        events = _calls(rank, step) if step <= rank.step_count else None
        calls = events and tuple((e.name, e.stack[:1], e.succeeded) for e in events)
        alike.setdefault(calls if calls is None else tuple(calls), []).append(rank)
    for index, (first, *others) in enumerate(alike.values()):
        yield from [Text()] * bool(index)
        if step > first.step_count:
            absent = span_of_ranks(rank.number for rank in (first, *others))
            yield Text(f"Step {step} was not reached by {absent}.", "bold")
            continue
        tail = ", the tail after the last update" if step == first.step_count else ""
        same = f" ({span_of_ranks(r.number for r in others)}: the same calls)" if others else ""
        yield Text.assemble((f"Step {step} on rank {first.number}{tail}", "bold"), same)
        events = _calls(first, step)
        yield from (
            table(_rows(run, events), right=[0], indent="  ") if events else [Text("  no events")]
        )
        for stall in first.steps[step].of_kind(Kind.STALL)[-1:]:
            yield from _stall_lines(run, stall)


def _calls(rank: Rank, step: int) -> list[Event]:
    return [event for event in rank.steps[step].events if not is_description(event)]


def _stall_lines(run: Run, stall: Event) -> Lines:
    yield Text(f"  After {stall.details['seconds']} s without an event, its threads stood at:")
    for thread in stall.details["threads"]:
        yield Text(f"    {thread['name']}", "bold")
        for frame in thread["frames"][:_MOST_FRAMES]:
            yield Text(f"      {place(run, Location(*frame))} in {frame[2]}")


def _rows(run: Run, events: Sequence[Event]) -> list[list[str | Text]]:
    regions: list[Event] = []  # open ones that enclose calls without being their parents
    rows: list[list[str | Text]] = []
    for event in events:
        regions = [region for region in regions if region.spans(event)]
        depth = len(list(event.ancestors())) + len(regions)
        regions += [event] * (event.kind in (Kind.NO_SYNC, Kind.PAUSE, Kind.MODULE))
        has_own_line = event.stack and not (
            event.parent and event.parent.stack[:1] == event.stack[:1]
        )
        source = run.source_line(event.stack[0]) if has_own_line else ""
        rows.append(
            [
                Text(f"{(event.start_ns - events[0].start_ns) / 1e6:,.1f} ms", "dim"),
                Text("  " * depth + event.name, "" if event.succeeded else "bold red"),
                describe_event(event),
                Text(place(run, event.stack[0]) if has_own_line else "", "cyan"),
                source if len(source) <= _LONGEST_SOURCE else source[: _LONGEST_SOURCE - 3] + "...",
            ]
        )
    return rows
