"""Lists the steps in which two ranks make different calls, in hunks like those of a text diff."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ranktrace._analyzer.compare.align import AS_TEXT_DIFF, EditKind, edit_script
from ranktrace._analyzer.compare.calls import COMPARED_KINDS, comparable_calls, see_same_backwards
from ranktrace._analyzer.diff.sections import CallEdit, CallHunk
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import dropped_from
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, Kind

# How many unchanged calls are shown before and after each change.
_CONTEXT = 2


def common_kinds(ours: Rank, theirs: Rank) -> frozenset[Kind]:
    """Return the kinds of call to compare between two ranks.

    Submodules and ops count only if both ranks recorded the same ones, and still have them.
    Backward passes do not count if one rank has some that the other's release could not see.
    """
    kinds = COMPARED_KINDS
    if not see_same_backwards(ours, theirs):
        kinds -= {Kind.BACKWARD}
    is_thinned = any("detail" in dropped_from(rank) for rank in (ours, theirs))
    if is_thinned or _recording_depth(ours) != _recording_depth(theirs):
        return kinds
    return kinds | DEEP_KINDS


def _recording_depth(rank: Rank) -> object:
    return rank.settings.level, rank.settings.steps, rank.settings.match


def calls_by_step(rank: Rank, kinds: frozenset[Kind]) -> dict[int, list[Event]]:
    """Return a rank's comparable calls by step. A step without any gives an empty list."""
    calls: dict[int, list[Event]] = defaultdict(list)
    for call in comparable_calls(rank, kinds):
        calls[call.step].append(call)
    return calls


def call_hunks(
    ours: Rank, theirs: Rank, kinds: frozenset[Kind], steps: Iterable[int]
) -> list[CallHunk]:
    """Return how the calls differ in these steps. Steps that differ alike share one hunk."""
    our_calls, their_calls = calls_by_step(ours, kinds), calls_by_step(theirs, kinds)
    hunks: dict[Hashable, CallHunk] = {}
    for step in steps:
        edits = _edits(our_calls[step], their_calls[step])
        changes = tuple((e.change, e.event.name) for e in edits if e.change != EditKind.SAME)
        if changes:
            hunk = hunks.setdefault(changes, CallHunk((ours.number, theirs.number), [], edits))
            hunk.steps.append(step)
    return list(hunks.values())


def _edits(ours: Sequence[Event], theirs: Sequence[Event]) -> list[CallEdit]:
    """Return the calls that differ, with their context."""
    rows = edit_script(ours, theirs, AS_TEXT_DIFF)
    shown: set[int] = set()
    for index, row in enumerate(rows):
        if row.kind != EditKind.SAME:
            shown.update(range(index - _CONTEXT, index + _CONTEXT + 1))
    edits: list[CallEdit] = []
    for index, row in enumerate(rows):
        if index not in shown:
            continue
        if row.ours is None or row.kind == EditKind.MOVED_TO:
            assert row.theirs is not None
            event = theirs[row.theirs]
        else:
            event = ours[row.ours]
        edits.append(CallEdit(row.kind, event, follows_gap=bool(edits) and index - 1 not in shown))
    return edits
