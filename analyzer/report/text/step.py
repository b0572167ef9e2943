"""One step's events in order, with callees indented under their callers."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from ranktrace._analyzer.report.content.describe import (
    describe_event,
    has_failed,
    is_metadata_event,
    is_recomputed,
)
from ranktrace._analyzer.report.text.folding import CallRow, folded, nested
from ranktrace._analyzer.report.text.terminal import Lines, format_location, source_lines, table
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.locations import LibraryLocation, Location
from ranktrace._tracer.format.vocabulary import Kind

_LONGEST_SOURCE, _MOST_FRAMES = 60, 12


def step_lines(run: Run, ranks: Sequence[Rank], step: int, *, folds: bool = True) -> Lines:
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
        if shown := _calls(first, step):
            rows = folded(nested(shown)) if folds else nested(shown)
            cells = _Cells(run, first, shown[0].start_ns).of(rows)
            yield from table(list(cells), right=[0], indent="  ")
        else:
            yield Text("  no events")
        yield from _caller_lines(run, shown)
        for stall in first.steps[step].of_kind(Kind.STALL)[-1:]:
            yield from _stall_lines(run, stall)


def _calls(rank: Rank, step: int) -> list[Event]:
    return [event for event in rank.steps[step].events if not is_metadata_event(event)]


def _caller_lines(run: Run, events: Sequence[Event]) -> Lines:
    """The user's lines, where the table has those of an installed package."""
    innermost = [event.stack[0] for event in events if event.stack]
    callers = [at.caller for at in innermost if isinstance(at, LibraryLocation) and at.caller]
    yield from source_lines(run, [(at, "called from here") for at in dict.fromkeys(callers)])


def _stall_lines(run: Run, stall: Event) -> Lines:
    yield Text(f"  After {stall.details['seconds']} s without an event, its threads stood at:")
    for thread in stall.details["threads"]:
        yield Text(f"    {thread['name']}", "bold")
        for frame in thread["frames"][:_MOST_FRAMES]:
            yield Text(f"      {format_location(run, Location(*frame))} in {frame[2]}")


class _Cells:
    def __init__(self, run: Run, rank: Rank, start_ns: int) -> None:
        self._run, self._rank, self._start_ns = run, rank, start_ns
        self._titles = model_titles(rank)

    def of(self, rows: list[CallRow], depth: int = 0, outer: int = 1) -> Iterator[list[str | Text]]:
        """`outer` is the number of calls or repeats that enclose these rows."""
        for row in rows:
            time = Text(f"{(row.first.start_ns - self._start_ns) / 1e6:,.1f} ms", "dim")
            indent, times = "  " * depth, _times(row.count, outer)
            if row.events:
                name = Text(indent + self._name(row.events) + times)
                if has_failed(row.first):
                    name.stylize("bold red")
                yield [time, name, _remarks(row.events), *self._source(row.first)]
            else:
                yield [time, Text(f"{indent}repeated{times}:", "bold"), "", "", ""]
            yield from self.of(row.children, depth + 1, row.count)

    def _name(self, events: list[Event]) -> str:
        event = events[0]
        if len(events) > 1 and is_recomputed(event):
            return "forward"
        if event.kind not in (Kind.FORWARD, Kind.MODE) or not event.subject:
            return event.name
        model, path = self._rank.shared_name(event.subject), event.details.get("module")
        if title := self._titles.get(model):
            return f"{event.kind} {path} of {title}" if path else f"{event.kind} {title}"
        return f"{event.kind} {model}" + (f".{path}" if path else "")

    def _source(self, event: Event) -> list[str | Text]:
        if not event.stack or (event.parent and event.parent.stack[:1] == event.stack[:1]):
            return ["", ""]
        source = self._run.source_line(event.stack[0])
        if len(source) > _LONGEST_SOURCE:
            source = source[: _LONGEST_SOURCE - 3] + "..."
        return [Text(format_location(self._run, event.stack[0]), "cyan"), source]


def _times(count: int, outer: int) -> str:
    if count == outer:
        return ""
    return f" x {count:,} in all" if count % outer else f" x {count // outer:,}"


def _remarks(events: list[Event]) -> str:
    """Of the first call and, where they differ, of the last."""
    first, last = describe_event(events[0]), describe_event(events[-1])
    return first if first == last else f"{first} ... {last}"
