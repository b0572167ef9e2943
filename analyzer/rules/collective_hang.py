"""Reports the wait that `distributed/hangs/root_cause.py` finds to be the cause of a hang."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import describe_collective
from ranktrace._analyzer.distributed.hangs.device_queue import is_device_progress_known
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.hangs.root_cause import Hang, find_hang
from ranktrace._analyzer.distributed.hangs.waits import CollectiveWait
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind


class _Activity(NamedTuple):
    description: str  # continues "rank 1, which ..."
    sites: list[Site]


@rule(
    "collective-hang",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    silence_needs=[needs.all_transfers],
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

    With NCCL a host runs ahead of its GPU, so the call that is named is the one in which the
    devices stand. A rank is absent too if it has queued the call and its GPU never gets there. If
    all GPUs are in the call, nobody is blamed: look at the network and at NCCL's log.

    **Fix.** Have every rank of the group make the call. If the absent rank is stuck elsewhere,
    `trace show --step` lists its threads' stacks.

    **Not reported.** A job that is stopped as a whole, a receive that is only posted, and waiting
    for a rank that is at work, unless a timeout strikes. A rank that is silent outside any
    collective is `info` until `--hang-after` has passed or the job has failed.
    """
    hang = find_hang(run)
    if hang is None:
        return
    if hang.root.absent:
        yield _report_absent_rank(hang)
    else:
        yield _report_unfinished_collective(hang)


def _report_absent_rank(hang: Hang) -> Fault:
    collective = hang.root.collective
    absent = {rank.number for rank in hang.root.absent}
    present = [number for number in collective.calls if number not in absent]
    culprit = (hang.stragglers or hang.root.absent)[0]
    activity = _activity_of(culprit, hang)
    if hang.stragglers and culprit.number in collective.calls:
        remedy = "Look at that rank's GPU and its last kernels, and for an Xid in its system log."
    else:
        remedy = "Have every rank of the group make this call, in the same order as its others."
    may_yet_come = bool(hang.stragglers) and not culprit.ended_well and not hang.is_final
    return Fault(
        step=collective.first.step,
        ranks=sorted({*hang.wait_by_rank, culprit.number}),
        blame=[rank.number for rank in hang.blamed],
        message=f"{span_of_ranks(present).capitalize()} waited in "
        f"{describe_collective(collective.first)} for rank {culprit.number}, which "
        f"{activity.description}.",
        sites=site(collective.calls[present[0]], "waits") + activity.sites,
        consequence=_describe_wait(hang.root),
        remedy=remedy,
        severity=Severity.INFO if may_yet_come else None,
    )


def _activity_of(rank: Rank, hang: Hang) -> _Activity:
    """Say what an absent rank does instead of joining the collective."""
    label = f"rank {rank.number}"
    if wait := hang.wait_by_rank.get(rank.number):
        call = wait.collective.calls[rank.number]
        description = f"waits in {describe_collective(call)}"
        if awaited := {*wait.collective.absent, *(other.number for other in wait.absent)}:
            description += f" for {span_of_ranks(awaited)}"
        return _Activity(description, site(call, label))

    has_queued_it = rank.number in hang.root.collective.calls
    if has_queued_it and is_device_progress_known(rank) and not hang.root.is_reached_by(rank):
        return _Activity("has queued it, but its device is stuck in earlier work", [])

    position = last_position(rank)
    description = "has ended" if rank.ended_well else f"was last seen {position.place}"
    return _Activity(description, [Site(position.line, label)] if position.line else [])


def _report_unfinished_collective(hang: Hang) -> Fault:
    waiting = [rank.number for rank in hang.root.waiting]
    call = hang.root.collective.calls[waiting[0]]
    return Fault(
        step=call.step,
        ranks=sorted(hang.wait_by_rank),
        message=f"Every rank's device came to {describe_collective(call)}, but on "
        f"{span_of_ranks(waiting)} it never finished.",
        sites=site(call, "waits"),
        consequence=_describe_wait(hang.root),
        remedy="Look at the network between these ranks, and at NCCL's log with NCCL_DEBUG=INFO.",
        severity=None if hang.is_final else Severity.INFO,
    )


def _describe_wait(wait: CollectiveWait) -> str:
    sentences = []
    if wait.seconds >= 1:
        sentences.append(f"The wait was seen to last {wait.seconds:.0f} s.")
    if wait.collective.first.inside(Kind.GRAPH_REPLAY):
        sentences.append("The call is in a CUDA graph, and a device may stand anywhere in that.")
    return " ".join(sentences)
