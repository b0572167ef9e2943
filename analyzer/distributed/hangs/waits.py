"""Finds the collectives in which ranks were still waiting when they were last seen.

The rules `collective-hang` and `rank-died`, `diff` and the report's timeline use `open_waits`.
"""

from dataclasses import dataclass

from ranktrace._analyzer.distributed.collectives import (
    CollectiveSequence,
    MatchedCollective,
    match_collectives,
)
from ranktrace._analyzer.distributed.hangs.device_queue import (
    device_backlog,
    is_device_progress_known,
    is_queued,
)
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import CollectiveEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind

# A rank that its peers outlive by this much has missed a few beats of the watchdog, and has died.
OUTLIVED_BY_SECONDS = 10
# A rank that finished more steps than this after a call was not held up by it. If a peer lacks the
# call, then that peer's trace stops early, as on a full disk.
_MAX_STEPS_AFTER_WAIT = 2


@dataclass(frozen=True)
class CollectiveWait:
    """A collective that some ranks wait in, and that others, or their devices, never reached.

    If no rank is absent, all devices have reached it and it does not finish.
    """

    collective: MatchedCollective
    waiting: list[Rank]
    absent: list[Rank]

    @property
    def since(self) -> float:
        """When the last of the waiting ranks began to wait, in seconds since the epoch."""
        starts = [self.collective.calls[rank.number].start_ns / 1e9 for rank in self.waiting]
        # A host may queue a call long before its device is done with the earlier ones.
        finishes = [device_backlog(rank).last_finish for rank in self.waiting]
        return max(starts + finishes)

    @property
    def seconds(self) -> float:
        """For how long the ranks were seen to wait."""
        return max(rank.last_alive for rank in self.waiting) - self.since

    def is_reached_by(self, rank: Rank) -> bool:
        """Return whether a rank's device is known to be inside the collective."""
        call = self.collective.calls.get(rank.number)
        return call is not None and device_backlog(rank).is_reached(call)


@cached
def open_waits(run: Run) -> list[CollectiveWait]:
    """Return the first collective of each sequence that ranks still wait in.

    That a call returned proves nothing, since NCCL only queues it.
    """
    waits = []
    for sequence in match_collectives(run):
        start = min(sequence.complete_count(), _first_unfinished(sequence))
        for index in range(start, len(sequence)):
            wait = _wait_in(run, sequence[index])
            if wait is not None:
                waits.append(wait)
                break
    return waits


def _first_unfinished(sequence: CollectiveSequence) -> int:
    """Return the index of the first collective that some device has yet to finish."""
    first = len(sequence)
    for number in sequence.rows:
        unfinished = device_backlog(sequence.run.ranks[number]).calls
        if not unfinished:
            continue
        seqs = sequence.seqs(number)
        for seq in unfinished:
            index = int(seqs.searchsorted(seq))
            if index < len(seqs) and seqs[index] == seq:
                first = min(first, index)
                break
    return first


def _wait_in(run: Run, collective: MatchedCollective) -> CollectiveWait | None:
    absent = [run.ranks[number] for number in collective.absent if number in run.ranks]
    calls = {run.ranks[number]: call for number, call in collective.calls.items()}
    waiting = [rank for rank, call in calls.items() if _is_waiting_in(rank, call)]
    reached = [rank for rank in waiting if device_backlog(rank).is_reached(calls[rank])]
    if not reached:
        return CollectiveWait(collective, waiting, absent) if waiting and absent else None

    # Some devices are inside it. A rank that died, or whose device is not there yet, is absent too.
    dead_by = max(rank.last_alive for rank in reached) - OUTLIVED_BY_SECONDS
    absent += [rank for rank in reached if rank.last_alive <= dead_by]
    for rank, call in calls.items():
        backlog = device_backlog(rank)
        if call.seq in backlog.calls and not backlog.is_reached(call):
            absent.append(rank)
    if collective.absent and not absent:
        return None  # the missing members have no trace, so they may well have come
    waiting = [rank for rank in reached if rank.last_alive > dead_by]
    return CollectiveWait(collective, waiting, absent)


def _is_waiting_in(rank: Rank, call: CollectiveEvent) -> bool:
    is_only_posted = call.details.get("direct") and not _is_awaited(rank, call)
    if rank.ended_well or is_only_posted:
        return False
    backlog = device_backlog(rank)
    if backlog.is_reached(call):
        return True
    if is_queued(call) and (call.seq not in backlog.calls or is_device_progress_known(rank)):
        return False  # its device is past the call, or has not got there
    return rank.step_count <= call.step + _MAX_STEPS_AFTER_WAIT


def _is_awaited(rank: Rank, call: CollectiveEvent) -> bool:
    """Return whether the program called `wait()` for a call."""
    for wait in reversed(rank.of_kind(Kind.WAIT)):
        if wait.seq <= call.seq:
            break
        if wait.link is call:
            return True
    return False
