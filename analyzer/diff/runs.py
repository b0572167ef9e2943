"""Two recordings of what should be the same computation, call by call and bit for bit."""

import math

from tracer.format.errors import TraceError
from tracer.format.vocabulary import DEEP_KINDS, Kind

from ..events import Event
from ..rank import Rank
from ..run import Run
from ..stored import dropped_from
from ..words import counted, span_of_ranks
from .calls import COMPARED, compare_call, numbered
from .comparison import Comparison


def diff_runs(ours: Run, theirs: Run, ranks: tuple[int, int] | None = None) -> Comparison:
    """Rank for rank, or only the given rank of each."""
    if ranks is None:
        sizes = [max(rank.world_size for rank in run.ranks.values()) for run in (ours, theirs)]
        if sizes[0] != sizes[1]:
            raise TraceError(
                f"{ours.path} has {counted(sizes[0], 'rank')} and {theirs.path} has {sizes[1]}; "
                "runs are compared rank for rank"
            )
        pairs = [(number, number) for number in ours.ranks if number in theirs.ranks]
        comparison = Comparison((str(ours.path), str(theirs.path)))
        if left_out := ours.ranks.keys() ^ theirs.ranks.keys():
            comparison.notes.append(f"Only one of the runs has {span_of_ranks(left_out)}.")
    else:
        pairs = [ranks]
        comparison = Comparison((f"{ours.path}/rank{ranks[0]}", f"{theirs.path}/rank{ranks[1]}"))
    for a, b in pairs:
        first, second = ours.rank(a), theirs.rank(b)
        # Tails correspond only when both programs ended there.
        same_end = first.step_count == second.step_count and first.ended_well and second.ended_well
        last_step = min(first.step_count, second.step_count) - (not same_end)
        if last_step < 0:
            continue
        last = first.steps[last_step].last
        compare_calls(comparison, first, second, last.last_seq if last else math.inf)
        _find_extra_calls(comparison, first, second, last_step)
    if not comparison.compared:
        raise TraceError(f"{' and '.join(comparison.sides)} have no step and no tensor in common")
    if ours.step_count != theirs.step_count:
        comparison.notes.append(
            f"The runs have {ours.step_count} and {counted(theirs.step_count, 'step')}. "
            "Only those that both have are compared."
        )
    return comparison


def compare_calls(comparison: Comparison, ours: Rank, theirs: Rank, until: float) -> None:
    """Hold all that we did up to the sequence number `until` against its counterpart."""
    kinds = _common_kinds(ours, theirs)
    counterparts = dict(numbered(theirs, kinds))
    for key, call in numbered(ours, kinds):
        if call.seq > until:
            break
        if (other := counterparts.get(key)) is None:
            comparison.add_calls(ours.number, call, "called", "not called")
        else:
            compare_call(comparison, ours.number, call, other, until)


def _find_extra_calls(comparison: Comparison, ours: Rank, theirs: Rank, last_step: int) -> None:
    kinds = _common_kinds(ours, theirs)
    known = dict(numbered(ours, kinds))
    before: Event | None = None
    for key, call in numbered(theirs, kinds):
        if call.step > last_step:
            break
        if key in known:
            before = known[key]
        elif before:
            extra = f"{call.kind} {call.subject}".strip()
            comparison.add_calls(ours.number, before, "went on", f"then called {extra}")
            break


def _common_kinds(ours: Rank, theirs: Rank) -> frozenset[Kind]:
    """Submodules and ops count only if both recorded the same ones, and still have them."""
    depths = [(r.settings.level, r.settings.steps, r.settings.match) for r in (ours, theirs)]
    is_thinned = any("detail" in dropped_from(rank) for rank in (ours, theirs))
    return COMPARED | DEEP_KINDS if depths[0] == depths[1] and not is_thinned else COMPARED
