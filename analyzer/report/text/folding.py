"""Arranges a step's calls as a tree of rows for `trace show --step`, and folds what repeats.

A step with 64 micro-batches would fill many screens. So a call that repeats becomes one row with a
count, and a sequence of calls that repeats is shown once, under a heading with the count.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.report.content.events import describe_event, has_failed, is_recomputed
from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.vocabulary import Kind

_MIN_REPEATS = 3
_MAX_SEQUENCE_LENGTH = 200  # in rows; this bounds the search
_MAX_ROWS_LEFT_UNFOLDED = 16  # so that a few micro-batches keep their own losses

# These enclose calls without being their parents.
_REGION_KINDS = (Kind.NO_SYNC, Kind.PAUSE, Kind.MODULE)
# Calls that differ in one of these details never share a row.
_DISTINGUISHING_DETAILS = (
    "grad",
    "training",
    "autocast",
    "sync",
    "op",
    "group",
    "module",
    "cause",
    "message",
)


@dataclass
class CallRow:
    """A row for one call or several similar ones. Without `events`, it heads a folded sequence."""

    events: list[Event]
    children: list["CallRow"] = field(default_factory=list)
    count: int = 1  # of calls or of repeats, in the whole step

    @property
    def height(self) -> int:
        """The number of lines that the row takes with its descendants."""
        return 1 + sum(child.height for child in self.children)

    @property
    def first(self) -> Event:
        """The earliest call in the row, or in the sequence that it heads."""
        return self.events[0] if self.events else self.children[0].first


class _OpenRow(NamedTuple):
    depth: int
    row: CallRow


class _Repetition(NamedTuple):
    """A sequence of `length` rows that occurs `repeats` times in succession."""

    length: int
    repeats: int

    @property
    def rows_covered(self) -> int:
        return self.length * self.repeats


def nest_calls(events: Sequence[Event]) -> list[CallRow]:
    """Return a row for each event, as a child of the call or the region that encloses it."""
    roots: list[CallRow] = []
    regions: list[Event] = []
    stack: list[_OpenRow] = []
    for event in events:
        regions = [region for region in regions if region.spans(event)]
        depth = len(list(event.ancestors())) + len(regions)
        if event.kind in _REGION_KINDS:
            regions.append(event)
        while stack and stack[-1].depth >= depth:
            stack.pop()
        row = CallRow([event])
        siblings = stack[-1].row.children if stack else roots
        siblings.append(row)
        stack.append(_OpenRow(depth, row))
    return roots


def fold_repeats(rows: list[CallRow]) -> list[CallRow]:
    """Return `rows` with repeated calls and repeated sequences folded, at every depth."""
    for row in rows:
        row.children = fold_repeats(row.children)
    # Single calls first, so that sequences match however often each of their calls repeats.
    rows = _fold_once(rows, max_length=1)
    while True:
        shorter = _fold_once(rows, _MAX_SEQUENCE_LENGTH)
        if len(shorter) >= len(rows):
            return rows
        rows = shorter


def _fold_once(rows: list[CallRow], max_length: int) -> list[CallRow]:
    """Go once through sibling rows, and fold repeated sequences of up to `max_length` rows."""
    if len(rows) < 2:
        return rows
    # Similar rows get the same small number, which is quicker to compare than their keys.
    numbers: dict[Hashable, int] = {}
    symbols = [numbers.setdefault(_similarity_key(row), len(numbers)) for row in rows]
    result: list[CallRow] = []
    start = 0
    while start < len(rows):
        repetition = _longest_repetition(symbols, start, max_length)
        covered = rows[start : start + repetition.rows_covered]
        if _is_worth_folding(covered, repetition):
            result.append(_fold(covered, repetition))
            start += len(covered)
        elif repetition.length == 1:
            result += covered
            start += len(covered)
        else:  # another repetition may begin inside this one
            result.append(rows[start])
            start += 1
    return result


def _longest_repetition(symbols: list[int], start: int, max_length: int) -> _Repetition:
    """Return the repetition that begins at `start` and covers the most symbols."""
    best = _Repetition(length=1, repeats=1)
    for length in range(1, min(max_length, (len(symbols) - start) // 2) + 1):
        if symbols[start + length] != symbols[start]:
            continue
        # Several repeats of the best sequence, taken as one, cannot cover more than it does.
        if best.repeats > 1 and length % best.length == 0 and 2 * length <= best.rows_covered:
            continue
        sequence = symbols[start : start + length]
        end = start + length
        while symbols[end : end + length] == sequence:
            end += length
        found = _Repetition(length, (end - start) // length)
        repeats_enough = length == 1 or found.repeats >= _MIN_REPEATS
        if repeats_enough and found.rows_covered > best.rows_covered:
            best = found
    return best


def _is_worth_folding(rows: list[CallRow], repetition: _Repetition) -> bool:
    """Fold what is long, and what is short only if nothing is lost by that."""
    if repetition.length == 1 and repetition.repeats > 1 and is_recomputed(rows[0].first):
        return True
    if repetition.repeats < _MIN_REPEATS:
        return False
    if sum(row.height for row in rows) > _MAX_ROWS_LEFT_UNFOLDED:
        return True
    if repetition.length > 1 or any(row.children for row in rows):
        return False
    return len({describe_event(row.first) for row in rows}) == 1


def _fold(rows: list[CallRow], repetition: _Repetition) -> CallRow:
    if repetition.length == 1:
        return _merge(rows)
    sequence = [_merge(rows[index :: repetition.length]) for index in range(repetition.length)]
    return CallRow([], sequence, repetition.repeats)


def _merge(similar: Sequence[CallRow]) -> CallRow:
    """Merge similar rows into one, and likewise their first children, their second, and so on."""
    events: list[Event] = []
    for row in similar:
        events += row.events
    children_by_position = zip(*(row.children for row in similar), strict=True)
    children = [_merge(each) for each in children_by_position]
    return CallRow(events, children, sum(row.count for row in similar))


def _similarity_key(row: CallRow) -> Hashable:
    """Return a key that is equal for rows which may be merged."""
    children = tuple(map(_similarity_key, row.children))
    if not row.events:
        return children
    event = row.events[0]
    if has_failed(event):
        return event.seq  # unique, so that a failed call is never hidden
    is_finite = not any(reading.digest.nonfinite for reading in event.readings)
    if is_recomputed(event):
        return "recomputed", is_finite, children
    name = event.name
    if event.inside(Kind.BACKWARD):  # there each parameter may have its own optimizer, as `SGD#7`
        name = name.partition("#")[0]
    details = tuple(str(event.details.get(key)) for key in _DISTINGUISHING_DETAILS)
    return name, event.stack[:1], details, is_finite, children
