from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import (
    describe_collective,
    has_timed_out,
    repeats_previous_step,
)
from ranktrace._analyzer.distributed.hangs.device_queue import is_device_progress_known
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.hangs.waits import CollectiveWait, open_waits
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind

# Below this, the job may simply have been stopped while one rank was a little behind.
_LEAST_WAIT_SECONDS = 10
_NO_WORK = (Kind.STALL, Kind.EXCEPTION, Kind.BLACK_BOX, Kind.EXIT)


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

    With NCCL a host runs ahead of its GPU, so the call that is named is the one in which the
    devices stand. A rank is absent too if it has queued the call and its GPU never gets there. If
    all GPUs are in the call, nobody is blamed: look at the network and at NCCL's log.

    **Fix.** Have every rank of the group make the call. If the absent rank is stuck elsewhere,
    `trace show --step` lists its threads' stacks.

    **Not reported.** A job that is stopped as a whole, a receive that is only posted, and waiting
    for a rank that is at work, unless a timeout strikes. A rank that is silent outside any
    collective is `info` until `--hang-after` has passed or the job has failed.
    """
    waits = [wait for wait in open_waits(run) if _is_stuck(run, wait)]
    if not waits:
        return
    waiting_in = {rank.number: wait for wait in waits for rank in wait.waiting}
    # A device that has reached several is held up by the first.
    for wait in waits:
        for number in (rank.number for rank in wait.waiting if wait.is_reached_by(rank)):
            own, other = wait.collective.calls[number], waiting_in[number].collective.calls[number]
            if own.seq < other.seq:
                waiting_in[number] = wait
    # The end of a chain of waits says most. Without one, they form a circle.
    wait = max(waits, key=lambda each: _significance(each, waiting_in))
    if not wait.absent:
        yield _never_finished(run, wait, sorted(waiting_in))
        return
    collective, elsewhere = wait.collective, _elsewhere(wait, waiting_in)
    culprit = (elsewhere or wait.absent)[0]
    doing, sites = _doing(culprit, waiting_in.get(culprit.number))
    call = collective.calls.get(culprit.number)
    if call and elsewhere and not wait.is_reached_by(culprit) and is_device_progress_known(culprit):
        doing, sites = "has queued it, but its device is stuck in earlier work", []
    is_certain = not elsewhere or culprit.ended_well or _is_beyond_hope(run, wait)
    present = [number for number in collective.calls if run.ranks[number] not in wait.absent]
    yield Fault(
        step=collective.first.step,
        ranks=sorted({*waiting_in, culprit.number}),
        blame=[rank.number for rank in _blamed(wait, elsewhere, waiting_in)],
        message=f"{span_of_ranks(present).capitalize()} waited in "
        f"{describe_collective(collective.first)} for rank {culprit.number}, which {doing}.",
        sites=site(collective.calls[present[0]], "waits") + sites,
        consequence=_duration(wait),
        remedy="Look at that rank's GPU and its last kernels, and for an Xid in its system log."
        if call and elsewhere
        else "Have every rank of the group make this call, in the same order as its others.",
        severity=None if is_certain else Severity.INFO,
    )


def _never_finished(run: Run, wait: CollectiveWait, ranks: list[int]) -> Fault:
    waiting = [rank.number for rank in wait.waiting]
    call = wait.collective.calls[waiting[0]]
    return Fault(
        step=call.step,
        ranks=ranks,
        message=f"Every rank's device came to {describe_collective(call)}, but on "
        f"{span_of_ranks(waiting)} it never finished.",
        sites=site(call, "waits"),
        consequence=_duration(wait),
        remedy="Look at the network between these ranks, and at NCCL's log with NCCL_DEBUG=INFO.",
        severity=None if _is_beyond_hope(run, wait) else Severity.INFO,
    )


def _significance(
    wait: CollectiveWait, waiting_in: dict[int, CollectiveWait]
) -> tuple[bool, bool, bool, float]:
    is_first = any(waiting_in[rank.number] is wait for rank in wait.waiting)
    is_behind_another = not is_first and any(map(wait.is_reached_by, wait.waiting))
    ends_a_chain = bool(_elsewhere(wait, waiting_in)) or not wait.absent
    return not is_behind_another, ends_a_chain, not _is_routine(wait), wait.seconds


def _is_beyond_hope(run: Run, wait: CollectiveWait) -> bool:
    has_failed = run.status == RunStatus.CRASHED or any(map(has_timed_out, wait.waiting))
    return has_failed or wait.seconds >= run.hang_after


def _duration(wait: CollectiveWait) -> str:
    return f"The wait was seen to last {wait.seconds:.0f} s." if wait.seconds >= 1 else ""


def _is_stuck(run: Run, wait: CollectiveWait) -> bool:
    if any(map(has_timed_out, wait.waiting)):
        return True
    has_raised = any(r.exception and not is_lost_peer(r.exception) for r in wait.absent)
    if has_raised and run.status == RunStatus.CRASHED:
        return False  # `rank-crashed` says all
    # When a job is stopped, its ranks lose each other as they go.
    has_lost_a_peer = any(r.exception and is_lost_peer(r.exception) for r in wait.waiting)
    if has_lost_a_peer and run.status == RunStatus.CRASHED:
        return True
    least = min(_LEAST_WAIT_SECONDS, run.hang_after)
    silences = (_silence(rank, wait) for rank in wait.absent or wait.waiting)
    return wait.seconds >= least and all(silence >= least / 2 for silence in silences)


def _silence(rank: Rank, wait: CollectiveWait) -> float:
    """From its last work until the waiting ranks were last seen."""
    work = (e for e in reversed(rank.events) if e.kind not in _NO_WORK)
    last = next(work, None)
    return wait.since + wait.seconds - ((last.end_ns or last.start_ns) / 1e9 if last else 0)


def _elsewhere(wait: CollectiveWait, waiting_in: dict[int, CollectiveWait]) -> list[Rank]:
    """The absent ranks that wait for nobody themselves."""
    return [rank for rank in wait.absent if rank.number not in waiting_in]


def _doing(rank: Rank, wait: CollectiveWait | None) -> tuple[str, list[Site]]:
    label = f"rank {rank.number}"
    if wait:
        call = wait.collective.calls[rank.number]
        absent = sorted({*wait.collective.absent, *(each.number for each in wait.absent)})
        for_whom = f" for {span_of_ranks(absent)}" if absent else ""
        return f"waits in {describe_collective(call)}{for_whom}", site(call, label)
    seen = last_position(rank)
    sites = [Site(seen.line, label)] if seen.line else []
    return "has ended" if rank.ended_well else f"was last seen {seen.place}", sites


def _blamed(
    wait: CollectiveWait, elsewhere: list[Rank], waiting_in: dict[int, CollectiveWait]
) -> list[Rank]:
    """Those who stay away, unless they keep to the routine and the others make an extra call."""
    is_extra = len(wait.waiting) <= len(wait.absent) and not _is_routine(wait)
    have_gone_on = all(
        _is_routine(waiting_in[rank.number]) if rank.number in waiting_in else rank.ended_well
        for rank in wait.absent
    )
    return wait.waiting if is_extra and have_gone_on else elsewhere


def _is_routine(wait: CollectiveWait) -> bool:
    return any(
        repeats_previous_step(rank, wait.collective.calls[rank.number]) for rank in wait.waiting
    )
