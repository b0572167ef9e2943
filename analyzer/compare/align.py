"""Pairs the calls of two sides. Diffs, `check --against` and replays each bring their own policy.

A policy gives each call a key, and only calls with equal keys can be counterparts. There is one
algorithm:

1. If the policy asks for it, stretches that are the same on both sides are paired first, as a text
   diff pairs lines. An inserted call then shifts no other.
2. Of the calls that are left, the n-th with a key is paired with the n-th with that key.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import Match, SequenceMatcher
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._tracer.format.vocabulary import Kind

_Call = TypeVar("_Call")
_Keyed = TypeVar("_Keyed", contravariant=True)
_Keys = tuple[Hashable, ...]

# Stretches are sought among this many calls at a time. The search is quadratic, and a step can have
# 100,000 ops.
_WINDOW = 2000


@dataclass(frozen=True)
class AlignmentPolicy(Generic[_Keyed]):
    """What makes two calls counterparts."""

    key: Callable[[_Keyed], Hashable]
    pairs_stretches_first: bool = False


def _name_and_grad_mode(call: Event) -> Hashable:
    # Source lines are no part of any key, because an edit of the script shifts them.
    return call.name, is_kind(call, Kind.FORWARD) and call.details["grad"]


def _kind_and_subject(call: Event) -> Hashable:
    return call.kind, call.subject


def _kind_and_subject_of_any_loader(call: Event) -> Hashable:
    # After a replay skips ahead, a DataLoader that is made anew for each epoch has another label.
    return call.kind, "" if call.kind == Kind.BATCH else call.subject


# For a diff of two sides that make the same calls, in whichever step each falls.
BY_OCCURRENCE = AlignmentPolicy(_kind_and_subject)
# For a diff of one step in which the sides make different calls.
AS_TEXT_DIFF = AlignmentPolicy(_name_and_grad_mode, pairs_stretches_first=True)
# For verifying a replay against its recording, or against another replay.
FOR_REPLAY = AlignmentPolicy(_kind_and_subject_of_any_loader)
# For callers that stop at the first pair that does not match: `check --against`, and the search for
# the first op in which two replays differ.
BY_POSITION: AlignmentPolicy[object] = AlignmentPolicy(lambda _: None)


class EditKind(StrEnum):
    """What became of a call, going from the first side to the second."""

    SAME = "same"
    MISSING = "missing"  # only the first side makes the call
    INSERTED = "inserted"  # only the second side makes it
    MOVED_FROM = "moved from"  # at the place where the first side makes it
    MOVED_TO = "moved to"  # at the place where the second side makes it


class AlignedRow(NamedTuple):
    """One line of an edit script, with the index of its call on each side that makes it."""

    kind: EditKind
    ours: int | None
    theirs: int | None


def align(
    ours: Sequence[_Call], theirs: Sequence[_Call], policy: AlignmentPolicy[_Call]
) -> Iterator[tuple[_Call | None, _Call | None]]:
    """Yield each call once, beside its counterpart or None. Our calls come in their order."""
    for row in edit_script(ours, theirs, policy):
        if row.kind != EditKind.MOVED_TO:
            our_call = None if row.ours is None else ours[row.ours]
            their_call = None if row.theirs is None else theirs[row.theirs]
            yield our_call, their_call


def edit_script(
    ours: Sequence[_Call], theirs: Sequence[_Call], policy: AlignmentPolicy[_Call]
) -> list[AlignedRow]:
    """Return the alignment as a text diff shows it. A call that has moved has two rows."""
    our_keys = tuple(map(policy.key, ours))
    their_keys = tuple(map(policy.key, theirs))
    stretches = _common_stretches(our_keys, their_keys) if policy.pairs_stretches_first else ()

    rows: list[AlignedRow] = []
    a = b = 0  # the first call of each side that has no row yet
    for stretch in (*stretches, Match(len(ours), len(theirs), 0)):
        rows += [AlignedRow(EditKind.MISSING, index, None) for index in range(a, stretch.a)]
        rows += [AlignedRow(EditKind.INSERTED, None, index) for index in range(b, stretch.b)]
        for offset in range(stretch.size):
            rows.append(AlignedRow(EditKind.SAME, stretch.a + offset, stretch.b + offset))
        a, b = stretch.a + stretch.size, stretch.b + stretch.size
    _pair_remaining(rows, our_keys, their_keys)
    return rows


def _pair_remaining(rows: list[AlignedRow], our_keys: _Keys, their_keys: _Keys) -> None:
    """Turn the n-th missing and the n-th inserted call with one key into a call that has moved."""
    inserted: dict[Hashable, deque[int]] = defaultdict(deque)  # positions in `rows`
    for position, row in enumerate(rows):
        if row.ours is None and row.theirs is not None:
            inserted[their_keys[row.theirs]].append(position)
    for position, row in enumerate(rows):
        if row.ours is None or row.theirs is not None:
            continue
        if waiting := inserted.get(our_keys[row.ours]):
            target = waiting.popleft()
            rows[position] = AlignedRow(EditKind.MOVED_FROM, row.ours, rows[target].theirs)
            rows[target] = AlignedRow(EditKind.MOVED_TO, row.ours, rows[target].theirs)


@functools.lru_cache(64)  # most steps repeat the calls of an earlier one
def _common_stretches(ours: _Keys, theirs: _Keys) -> tuple[Match, ...]:
    """Return the stretches that are the same on both sides, in order."""
    stretches = []
    a = b = 0
    while a < len(ours) and b < len(theirs):
        head = _common_prefix_length(ours[a:], theirs[b:])
        stretches.append(Match(a, b, head))
        a, b = a + head, b + head

        our_window, their_window = ours[a : a + _WINDOW], theirs[b : b + _WINDOW]
        is_full = _WINDOW in (len(our_window), len(their_window))
        matcher = SequenceMatcher(None, our_window, their_window, autojunk=is_full)
        blocks = matcher.get_matching_blocks()[:-1]
        if is_full and blocks:
            # The end of a window may be matched wrongly, so go on after its longest block.
            longest = max(blocks, key=lambda block: block.size)
            blocks = blocks[: blocks.index(longest) + 1]
        stretches += [Match(a + block.a, b + block.b, block.size) for block in blocks]

        if not is_full:
            break
        if blocks:
            last = stretches[-1]
            a, b = last.a + last.size, last.b + last.size
        else:
            a, b = a + len(our_window), b + len(their_window)
    return tuple(stretches)


def _common_prefix_length(ours: _Keys, theirs: _Keys) -> int:
    for index, (our_key, their_key) in enumerate(zip(ours, theirs, strict=False)):
        if our_key != their_key:
            return index
    return min(len(ours), len(theirs))
