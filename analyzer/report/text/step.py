"""Renders `trace show --step`: one step's calls in order, each indented under its caller."""

from collections.abc import Hashable, Iterator, Sequence

from rich.text import Text

from ranktrace._analyzer.report.content.events import (
    call_pattern,
    describe_event,
    has_failed,
    is_metadata_event,
    is_recomputed,
)
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.text.folding import CallRow, fold_repeats, nest_calls
from ranktrace._analyzer.report.text.terminal import Lines, source_lines, table
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.forward_purpose import ForwardPurpose, forward_purposes
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.event_details import CallOutcome, StallDetails
from ranktrace._tracer.format.locations import LibraryLocation, Location
from ranktrace._tracer.format.vocabulary import Kind

_MAX_SOURCE_LENGTH = 60
_MAX_STALL_FRAMES = 12
_PURPOSE_REMARKS = {
    ForwardPurpose.TEACHER: "as a teacher",
    ForwardPurpose.GENERATION: "generating",
    ForwardPurpose.EVALUATION: "not for a loss",
}


def step_lines(run: Run, ranks: Sequence[Rank], step: int, *, folds: bool = True) -> Lines:
    """Yield the calls of `step` on `ranks`. With `folds`, repeated calls share a row.

    Ranks that made the same calls from the same lines are shown once.
    """
    groups: dict[Hashable, list[Rank]] = {}
    for rank in ranks:
        pattern = call_pattern(_calls(rank, step)) if step <= rank.step_count else None
        groups.setdefault(pattern, []).append(rank)
    for index, group in enumerate(groups.values()):
        if index:
            yield Text()
        yield from _group_lines(run, group, step, folds)


def _group_lines(run: Run, group: list[Rank], step: int, folds: bool) -> Lines:
    """Yield the step as the first of these ranks made it."""
    rank = group[0]
    numbers = [each.number for each in group]
    if step > rank.step_count:
        yield Text(f"Step {step} was not reached by {span_of_ranks(numbers)}.", "bold")
        return
    title = f"Step {step} on rank {rank.number}"
    if step == rank.step_count:
        title += ", the tail after the last update"
    others = f" ({span_of_ranks(numbers[1:])}: the same calls)" if len(group) > 1 else ""
    yield Text.assemble((title, "bold"), others)

    if calls := _calls(rank, step):
        rows = nest_calls(calls)
        if folds:
            rows = fold_repeats(rows)
        cells = _StepTableCells(run, rank, step, calls[0].start_ns).cells(rows)
        yield from table(list(cells), right=[0], indent="  ")
    else:
        yield Text("  no events")
    yield from _caller_lines(run, calls)
    if stalls := rank.steps[step].of_kind(Kind.STALL):
        yield from _stall_lines(run, stalls[-1])


def _calls(rank: Rank, step: int) -> list[Event]:
    return [event for event in rank.steps[step].events if not is_metadata_event(event)]


def _caller_lines(run: Run, calls: Sequence[Event]) -> Lines:
    """Yield the user's own lines behind calls for which the table shows an installed package's."""
    callers = []
    for call in calls:
        innermost = call.stack[0] if call.stack else None
        if isinstance(innermost, LibraryLocation) and innermost.caller:
            callers.append(innermost.caller)
    yield from source_lines(run, [(each, "called from here") for each in dict.fromkeys(callers)])


def _stall_lines(run: Run, stall: Event[StallDetails, CallOutcome]) -> Lines:
    yield Text(f"  After {stall.details['seconds']} s without an event, its threads stood at:")
    for thread in stall.details["threads"]:
        yield Text(f"    {thread['name']}", "bold")
        for frame in thread["frames"][:_MAX_STALL_FRAMES]:
            location = Location(*frame)
            yield Text(f"      {format_location(run, location)} in {location.function}")


class _StepTableCells:
    """Makes the cells of one rank's calls: time, name, remarks, location and source."""

    def __init__(self, run: Run, rank: Rank, step: int, start_ns: int) -> None:
        self._run = run
        self._rank = rank
        self._start_ns = start_ns
        self._model_titles = model_titles(rank)
        purposes = forward_purposes(rank, rank.steps[step])
        self._purposes: dict[Event, ForwardPurpose] = {
            forward.event: purpose for forward, purpose in purposes.items()
        }

    def cells(
        self, rows: list[CallRow], depth: int = 0, parent_count: int = 1
    ) -> Iterator[list[str | Text]]:
        """Yield the cells of `rows` and their descendants. `parent_count` is of the row above."""
        for row in rows:
            offset = Text(f"{(row.first.start_ns - self._start_ns) / 1e6:,.1f} ms", "dim")
            indent = "  " * depth
            repeats = _repeat_label(row.count, parent_count)
            if row.events:
                name = Text(indent + self._name(row.events) + repeats)
                if has_failed(row.first):
                    name.stylize("bold red")
                yield [offset, name, self._remarks(row.events), *self._source_cells(row.first)]
            else:
                yield [offset, Text(f"{indent}repeated{repeats}:", "bold"), "", "", ""]
            yield from self.cells(row.children, depth + 1, row.count)

    def _remarks(self, events: list[Event]) -> str:
        """Return the remarks on a row's first call and, if they differ, those on its last."""
        first = describe_event(events[0])
        last = describe_event(events[-1])
        remarks = [first if first == last else f"{first} ... {last}"]
        purpose = self._purposes.get(events[0])
        if purpose in _PURPOSE_REMARKS and purpose == self._purposes.get(events[-1]):
            remarks.append(_PURPOSE_REMARKS[purpose])
        return ", ".join(filter(None, remarks))

    def _name(self, events: list[Event]) -> str:
        """Return the name of a row's calls. A model goes by its variable, if that is known."""
        event = events[0]
        if len(events) > 1 and is_recomputed(event):
            return "forward"  # of various modules
        if event.subject and is_kind(event, Kind.FORWARD):
            return self._model_call_name(event, event.details.get("module"))
        if event.subject and is_kind(event, Kind.MODE):
            return self._model_call_name(event, event.details.get("module"))
        return event.name

    def _model_call_name(self, event: Event, submodule: str | None) -> str:
        model = self._rank.shared_name(event.subject)
        title = self._model_titles.get(model)
        if not submodule:
            return f"{event.kind} {title or model}"
        if title:
            return f"{event.kind} {submodule} of {title}"
        return f"{event.kind} {model}.{submodule}"

    def _source_cells(self, event: Event) -> list[str | Text]:
        """Return the location and the source of a call, unless its caller's row has the same."""
        if not event.stack or (event.parent and event.parent.stack[:1] == event.stack[:1]):
            return ["", ""]
        source = self._run.source_line(event.stack[0])
        if len(source) > _MAX_SOURCE_LENGTH:
            source = source[: _MAX_SOURCE_LENGTH - len("...")] + "..."
        return [Text(format_location(self._run, event.stack[0]), "cyan"), source]


def _repeat_label(count: int, parent_count: int) -> str:
    """Return how often a row repeats within each repeat of its parent, or else in all."""
    if count == parent_count:
        return ""
    if count % parent_count:
        return f" x {count:,} in all"
    return f" x {count // parent_count:,}"
