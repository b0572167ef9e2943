from collections.abc import Iterator
from typing import NamedTuple

from tracer.format.vocabulary import Kind

from .. import needs
from ..collectives import Meeting, describe_call, meetings
from ..finding import Category, Fault, Severity, Site, site
from ..rank import Rank
from ..rule import rule
from ..run import Run, is_lost_peer
from ..whereabouts import whereabouts
from ..words import span_of_ranks

# Below this, the job may simply have been stopped while one rank was a little behind.
_LEAST_WAIT_SECONDS = 10


class _Wait(NamedTuple):
    meeting: Meeting
    absent: list[Rank]
    seconds: float


@rule(
    "collective-hang",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    explained_by=["collective-mismatch", "rank-crashed", "rank-died"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks wait in a collective, or a send or receive, to which another rank never comes.

    **Why it matters.** The job holds its machines and does nothing until a timeout ends it, with
    an error from a rank that is not at fault.

    ```python
    if rank == 0:
        dist.all_reduce(metric)
    ```

    **Fix.** Have every rank of the group make the call. If the absent rank is stuck elsewhere,
    `trace show --step` lists its threads' stacks.

    **Not reported.** Waiting for a rank that is at work. A rank that is silent outside any
    collective is `info` until `--hang-after` has passed or a timeout has struck.
    """
    waits = [wait for sequence in meetings(run) if (wait := _first_wait(run, sequence))]
    if not waits:
        return
    waiters = {rank for wait in waits for rank in wait.meeting.calls}
    # The end of a chain of waits says most. Without one, they form a circle.
    wait = max(
        waits, key=lambda each: (any(r.number not in waiters for r in each.absent), each.seconds)
    )
    culprit = next((rank for rank in wait.absent if rank.number not in waiters), wait.absent[0])
    meeting, (last, is_inside, _) = wait.meeting, whereabouts(culprit)
    is_circle = culprit.number in waiters
    has_timed_out = any(run.ranks[rank].exception for rank in meeting.calls)
    is_certain = (
        is_circle or has_timed_out or culprit.exit is not None or wait.seconds >= run.hang_after
    )
    if culprit.exit:
        doing = "has ended"
    elif is_circle:
        other = next(each.meeting for each in waits if culprit.number in each.meeting.calls)
        last = other.calls[culprit.number]
        doing = f"waits in {describe_call(last)} for {span_of_ranks(other.absent)}"
    else:
        doing = (
            f"was last seen {'inside' if is_inside else 'after'} {last.name}"
            if last
            else "did nothing"
        )
    line = last.stack[0] if is_circle and last and last.stack else whereabouts(culprit).line
    yield Fault(
        step=meeting.first.step,
        ranks=sorted({*waiters, culprit.number}),
        blame=[]
        if is_circle
        else [rank.number for rank in wait.absent if rank.number not in waiters],
        message=f"{span_of_ranks(meeting.calls).capitalize()} waited in "
        f"{describe_call(meeting.first)} for rank {culprit.number}, which {doing}.",
        sites=site(meeting.first, "waits")
        + ([Site(line, f"rank {culprit.number}")] if line else []),
        consequence=f"The wait was seen to last {wait.seconds:.0f} s." if wait.seconds >= 1 else "",
        remedy="Have every rank of the group make this call, in the same order as its others.",
        severity=None if is_certain else Severity.INFO,
    )


def _first_wait(run: Run, sequence: list[Meeting]) -> _Wait | None:
    for meeting in sequence:
        absent = [run.ranks[number] for number in meeting.absent if number in run.ranks]
        waiting = [
            run.ranks[number] for number in meeting.calls if not run.ranks[number].ended_well
        ]
        # A trace that stops while its peers go on shows a full disk and no hang.
        if (
            not absent
            or not waiting
            or any(rank.step_count > meeting.calls[rank.number].step + 2 for rank in waiting)
        ):
            continue
        seconds = min(
            rank.last_alive - meeting.calls[rank.number].start_ns / 1e9 for rank in waiting
        )
        has_failed = any(rank.exception and is_lost_peer(rank.exception) for rank in waiting)
        is_stuck = all(
            rank.exit or _silence(rank) >= min(_LEAST_WAIT_SECONDS, seconds / 2) for rank in absent
        )
        if is_stuck and (has_failed or seconds >= min(_LEAST_WAIT_SECONDS, run.hang_after)):
            return _Wait(meeting, absent, seconds)
    return None


def _silence(rank: Rank) -> float:
    last = next((event for event in reversed(rank.events) if event.kind != Kind.STALL), None)
    return rank.last_alive - (max(last.start_ns, last.end_ns or 0) / 1e9 if last else 0)
