"""Folds a step's repeated calls, and repeated sequences of calls, into one row each."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ranktrace._analyzer.report.content.describe import describe_event, has_failed, is_recomputed
from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.vocabulary import Kind

_FEWEST_REPEATS, _LONGEST_SEQUENCE = 3, 200
_MOST_ROWS_LEFT_OPEN = 16  # so that a few micro-batches keep their own losses
_REGIONS = (Kind.NO_SYNC, Kind.PAUSE, Kind.MODULE)  # they enclose calls without being parents
# Calls that differ in one of these details never share a row.
_TELLING = ("grad", "training", "autocast", "sync", "op", "group", "module", "cause", "message")


@dataclass
class CallRow:
    """Calls that are alike, or with no `events` the heading of a repeated sequence."""

    events: list[Event]
    children: list["CallRow"] = field(default_factory=list)
    count: int = 1  # of calls or of repeats, in the whole step

    @property
    def height(self) -> int:
        return 1 + sum(child.height for child in self.children)

    @property
    def first(self) -> Event:
        return self.events[0] if self.events else self.children[0].first


def nested(events: Sequence[Event]) -> list[CallRow]:
    """A row for each event, below the row of the call or region that encloses it."""
    top: list[CallRow] = []
    regions: list[Event] = []
    open_rows: list[tuple[int, CallRow]] = []
    for event in events:
        regions = [region for region in regions if region.spans(event)]
        depth = len(list(event.ancestors())) + len(regions)
        if event.kind in _REGIONS:
            regions.append(event)
        while open_rows and open_rows[-1][0] >= depth:
            open_rows.pop()
        row = CallRow([event])
        (open_rows[-1][1].children if open_rows else top).append(row)
        open_rows.append((depth, row))
    return top


def folded(rows: list[CallRow]) -> list[CallRow]:
    """Single calls first, so that sequences match however often each of their calls repeats."""
    for row in rows:
        row.children = folded(row.children)
    rows = _fold_once(rows, longest=1)
    while len(shorter := _fold_once(rows, _LONGEST_SEQUENCE)) < len(rows):
        rows = shorter
    return rows


def _fold_once(rows: list[CallRow], longest: int) -> list[CallRow]:
    if len(rows) < 2:
        return rows
    numbers: dict[Hashable, int] = {}
    likenesses = [numbers.setdefault(_likeness(row), len(numbers)) for row in rows]
    result, start = [], 0
    while start < len(rows):
        length, repeats = _longest_repetition(likenesses, start, longest)
        stretch = rows[start : start + length * repeats]
        if not _is_worth_folding(stretch, length, repeats):
            result += stretch if length == 1 else stretch[:1]
            start += repeats if length == 1 else 1
            continue
        merged = [_merged(stretch[at::length]) for at in range(length)]
        result.append(merged[0] if length == 1 else CallRow([], merged, repeats))
        start += len(stretch)
    return result


def _longest_repetition(likenesses: list[int], start: int, longest: int) -> tuple[int, int]:
    """The length and the repeats of the sequence that covers the most from `start` on."""
    best = (1, 1)
    for length in range(1, min(longest, (len(likenesses) - start) // 2) + 1):
        is_multiple = best[1] > 1 and length % best[0] == 0 and 2 * length <= best[0] * best[1]
        if is_multiple or likenesses[start + length] != likenesses[start]:
            continue
        sequence, end = likenesses[start : start + length], start + length
        while likenesses[end : end + length] == sequence:
            end += length
        repeats = (end - start) // length
        if (length == 1 or repeats >= _FEWEST_REPEATS) and end - start > best[0] * best[1]:
            best = (length, repeats)
    return best


def _is_worth_folding(stretch: list[CallRow], length: int, repeats: int) -> bool:
    if length == 1 and repeats > 1 and is_recomputed(stretch[0].first):
        return True
    if repeats < _FEWEST_REPEATS:
        return False
    if sum(row.height for row in stretch) > _MOST_ROWS_LEFT_OPEN:
        return True
    if length > 1 or any(row.children for row in stretch):
        return False
    return len({describe_event(row.first) for row in stretch}) == 1


def _merged(alike: list[CallRow]) -> CallRow:
    events = [event for row in alike for event in row.events]
    columns = zip(*(row.children for row in alike), strict=True)
    return CallRow(
        events, [_merged(list(each)) for each in columns], sum(row.count for row in alike)
    )


def _likeness(row: CallRow) -> Hashable:
    children = tuple(map(_likeness, row.children))
    if not row.events:
        return children
    event = row.events[0]
    if has_failed(event):
        return event.seq
    is_finite = not any(reading.digest.nonfinite for reading in event.readings)
    if is_recomputed(event):
        return "recomputed", is_finite, children
    name = event.name
    if event.inside(Kind.BACKWARD):  # where each parameter may have an optimizer of its own
        name = name.partition("#")[0]
    details = tuple(str(event.details.get(key)) for key in _TELLING)
    return name, event.stack[:1], details, is_finite, children
