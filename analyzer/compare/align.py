"""Lines up the calls of two ranks, step by step, as a text diff lines up lines."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile

from ranktrace._analyzer.compare.calls import numbered
from ranktrace._analyzer.diff.sections import CallEdit, CallHunk, EditKind
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind

_CONTEXT = 2
_LONGEST_MATCHED = 2000  # calls; matching is quadratic, and a step can have 100,000 ops

_Tokens = tuple[Hashable, ...]
# How a call fares, and its position on each side.
_Row = tuple[EditKind, int | None, int | None]


def calls_by_step(rank: Rank, kinds: frozenset[Kind]) -> dict[int, list[Event]]:
    calls: dict[int, list[Event]] = defaultdict(list)
    for _, call in numbered(rank, kinds):
        calls[call.step].append(call)
    return calls


def aligned(
    ours: Sequence[Event], theirs: Sequence[Event]
) -> Iterator[tuple[Event | None, Event | None]]:
    """Each call with its counterpart, also where that has moved."""
    for change, a, b in _align(_tokens(ours), _tokens(theirs)):
        if change != EditKind.MOVED_TO:
            yield None if a is None else ours[a], None if b is None else theirs[b]


def hunks(ours: Rank, theirs: Rank, kinds: frozenset[Kind], steps: Iterable[int]) -> list[CallHunk]:
    """Steps that differ in the same way share one."""
    found: dict[Hashable, CallHunk] = {}
    calls = [calls_by_step(rank, kinds) for rank in (ours, theirs)]
    for step in steps:
        a, b = calls[0][step], calls[1][step]
        if (tokens := (_tokens(a), _tokens(b)))[0] != tokens[1]:
            edits = _edits(_align(*tokens), a, b)
            key = tuple((e.change, e.event.name) for e in edits if e.change != EditKind.SAME)
            found.setdefault(key, CallHunk((ours.number, theirs.number), [], edits)).steps.append(
                step
            )
    return list(found.values())


def _edits(rows: list[_Row], ours: Sequence[Event], theirs: Sequence[Event]) -> list[CallEdit]:
    changed = [index for index, row in enumerate(rows) if row[0] != EditKind.SAME]
    shown = {near for index in changed for near in range(index - _CONTEXT, index + _CONTEXT + 1)}
    edits: list[CallEdit] = []
    for index, (change, a, b) in enumerate(rows):
        if index in shown:
            event = theirs[b or 0] if a is None or change == EditKind.MOVED_TO else ours[a]
            edits.append(CallEdit(change, event, bool(edits) and index - 1 not in shown))
    return edits


def _tokens(calls: Sequence[Event]) -> _Tokens:
    """No lines, which an edit of the script shifts."""
    return tuple((call.name, call.kind == Kind.FORWARD and call.details["grad"]) for call in calls)


@functools.lru_cache(64)
def _align(ours: _Tokens, theirs: _Tokens) -> list[_Row]:
    rows: list[_Row] = []
    a = b = 0
    for start_a, start_b, size in (*_matches(ours, theirs), (len(ours), len(theirs), 0)):
        rows += [(EditKind.MISSING, index, None) for index in range(a, start_a)]
        rows += [(EditKind.INSERTED, None, index) for index in range(b, start_b)]
        rows += [(EditKind.SAME, start_a + index, start_b + index) for index in range(size)]
        a, b = start_a + size, start_b + size
    inserted: dict[Hashable, list[int]] = defaultdict(list)
    for position, (change, _, index) in reversed(list(enumerate(rows))):
        if change == EditKind.INSERTED and index is not None:
            inserted[theirs[index]].append(position)
    for position, (change, index, _) in enumerate(rows):
        if change == EditKind.MISSING and index is not None and inserted[ours[index]]:
            target = inserted[ours[index]].pop()
            rows[position] = (EditKind.MOVED_FROM, index, rows[target][2])
            rows[target] = (EditKind.MOVED_TO, index, rows[target][2])
    return rows


def _matches(ours: _Tokens, theirs: _Tokens) -> Iterator[tuple[int, int, int]]:
    """The stretches that are alike: where each begins on both sides, and its length."""
    a = b = 0
    while a < len(ours) and b < len(theirs):
        pairs = zip(ours[a:], theirs[b:], strict=False)
        head = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        yield a, b, head
        a, b = a + head, b + head
        window = ours[a : a + _LONGEST_MATCHED], theirs[b : b + _LONGEST_MATCHED]
        is_long = max(map(len, window)) == _LONGEST_MATCHED
        blocks = SequenceMatcher(None, *window, autojunk=is_long).get_matching_blocks()[:-1]
        # The end of a window may be matched wrongly, so the next begins at the longest stretch.
        if is_long and blocks:
            blocks = blocks[: 1 + max(range(len(blocks)), key=lambda index: blocks[index].size)]
        yield from ((a + each.a, b + each.b, each.size) for each in blocks)
        if not is_long:
            return
        last = blocks[-1] if blocks else None
        a += last.a + last.size if last else len(window[0])
        b += last.b + last.size if last else len(window[1])
