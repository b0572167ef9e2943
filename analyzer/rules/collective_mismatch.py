from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import (
    MatchedCollective,
    collective_signature,
    describe_collective,
    match_collectives,
    repeats_previous_step,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of, span_of_ranks


@rule(
    "collective-mismatch",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    explained_by=["parameter-frozen-after-wrap", "rank-crashed"],
)
def check(run: Run) -> Iterator[Fault]:
    """The ranks of a group are in different collectives, or in one with different arguments.

    **Why it matters.** Collectives are paired by their order alone. A mismatch hangs, crashes,
    or with NCCL silently mixes unrelated buffers.

    ```python
    for batch in batches[rank::world_size]:  # one rank gets a batch more
        ddp(batch).backward()
    dist.barrier()
    ```

    **Fix.** Make every rank issue the same collectives in the same order. For uneven inputs, drop
    the remainder or use Join.

    **Not reported.** Subgroups, send and receive pairs, Join, and work on one rank that involves
    no collective.
    """
    firsts = (
        next(filter(_is_provably_mismatched, each.uneven()), None)
        for each in match_collectives(run)
    )
    mismatched = [collective for collective in firsts if collective]
    if not mismatched:
        return
    collective = min(
        mismatched, key=lambda each: max(call.start_ns for call in each.calls.values())
    )
    sides: dict[object, list[int]] = {}
    for rank, call in collective.calls.items():
        sides.setdefault((collective_signature(call), _shape(call, collective)), []).append(rank)
    calls = [(ranks, collective.calls[ranks[0]]) for ranks in sides.values()]
    shapes = len({collective_signature(call) for _, call in calls}) == 1
    described = [
        f"{span_of_ranks(ranks)} {'calls' if len(ranks) == 1 else 'call'} "
        f"{describe_collective(call)}"
        + (f" in the shape {call.details['shape']}" if shapes else "")
        + (f" in step {call.step}" if call.step != collective.first.step else "")
        for ranks, call in calls
    ]
    yield Fault(
        step=min(call.step for _, call in calls),
        ranks=list(collective.calls),
        blame=_deviators(run, calls),
        message=f"As the same collective of one group, {some_of(described, 3)}.",
        sites=[each for ranks, call in calls for each in site(call, span_of_ranks(ranks))],
        consequence="The job hangs here." if any(call.end_seq is None for _, call in calls) else "",
        remedy="Make every rank issue the same collectives in the same order. For uneven inputs, "
        "drop the remainder or use Join.",
    )


def _is_provably_mismatched(collective: MatchedCollective) -> bool:
    """Callbacks on a backend's threads may be recorded in another order than they were issued."""
    is_in_order = all(
        call.thread == 0 or call.parent or not call.succeeded for call in collective.calls.values()
    )
    shapes = {_shape(call, collective) for call in collective.calls.values()}
    return is_in_order and (collective.is_mismatched or len(shapes) > 1)


def _shape(call: Event, collective: MatchedCollective) -> tuple[int, ...] | None:
    """It counts only where every rank's payload has rows and columns."""
    shapes = [
        [size for size in each.details.get("shape", ()) if size != 1]
        for each in collective.calls.values()
    ]
    counts = call.subject == "all_reduce" and all(len(shape) > 1 for shape in shapes)
    return tuple(size for size in call.details["shape"] if size != 1) if counts else None


def _deviators(run: Run, calls: list[tuple[list[int], Event]]) -> list[int]:
    """Those who left the pattern of the step before, or else the minority."""
    unusual = [
        ranks for ranks, call in calls if not repeats_previous_step(run.ranks[ranks[0]], call)
    ]
    if len(unusual) < len(calls):
        return [rank for ranks in unusual for rank in ranks]
    total = sum(len(ranks) for ranks, _ in calls)
    has_majority = any(2 * len(ranks) > total for ranks, _ in calls)
    return [rank for ranks, _ in calls if has_majority and 2 * len(ranks) < total for rank in ranks]
