"""The collectives in which ranks were still waiting when they were last seen."""

from dataclasses import dataclass
from itertools import islice, takewhile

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
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind

OUTLIVED_BY_SECONDS = 10  # a few beats of the watchdog, so the silent rank has died


@dataclass(frozen=True)
class CollectiveWait:
    """A meeting that some ranks wait in, and that others, or their devices, never came to.

    If none is absent, all devices have reached it and it does not finish.
    """

    collective: MatchedCollective
    waiting: list[Rank]
    absent: list[Rank]

    @property
    def since(self) -> float:
        """A host may queue a call long before its device is done with the earlier ones."""
        return max(
            max(self.collective.calls[rank.number].start_ns / 1e9, device_backlog(rank).last_finish)
            for rank in self.waiting
        )

    @property
    def seconds(self) -> float:
        return max(rank.last_alive for rank in self.waiting) - self.since

    def is_reached_by(self, rank: Rank) -> bool:
        """Whether that rank's device is known to stand in it."""
        call = self.collective.calls.get(rank.number)
        return call is not None and device_backlog(rank).is_reached(call)


@cached
def open_waits(run: Run) -> list[CollectiveWait]:
    """The first of each series. That a call returned proves nothing: NCCL only enqueues it."""
    waits = (
        filter(
            None,
            (_wait_in(run, collective) for collective in series.incomplete(_first_due(series))),
        )
        for series in match_collectives(run)
    )
    return [wait for each in waits for wait in islice(each, 1)]


def _first_due(series: CollectiveSequence) -> int:
    """The index of the first meeting that some device has yet to finish."""
    first = len(series)
    for number, calls in series.calls.items():
        for seq in device_backlog(series.run.ranks[number]).calls:
            index = int(calls["seq"].searchsorted(seq))
            if index < len(calls) and calls["seq"][index] == seq:
                first = min(first, index)
                break
    return first


def _wait_in(run: Run, collective: MatchedCollective) -> CollectiveWait | None:
    absent = [run.ranks[number] for number in collective.absent if number in run.ranks]
    calls = {run.ranks[number]: call for number, call in collective.calls.items()}
    waiting = [rank for rank, call in calls.items() if _waits_in(rank, call)]
    if not (reached := [rank for rank in waiting if device_backlog(rank).is_reached(calls[rank])]):
        return CollectiveWait(collective, waiting, absent) if waiting and absent else None
    end = max(rank.last_alive for rank in reached) - OUTLIVED_BY_SECONDS
    absent += [rank for rank in reached if rank.last_alive <= end]
    for rank, call in calls.items():
        if call.seq in device_backlog(rank).calls and not device_backlog(rank).is_reached(call):
            absent.append(rank)
    waiting = [rank for rank in reached if rank.last_alive > end]
    return CollectiveWait(collective, waiting, absent) if absent or not collective.absent else None


def _waits_in(rank: Rank, call: Event) -> bool:
    is_only_posted = call.details.get("direct") and not _is_awaited(rank, call)
    if rank.ended_well or is_only_posted:
        return False
    if device_backlog(rank).is_reached(call):
        return True
    if is_queued(call) and (
        call.seq not in device_backlog(rank).calls or is_device_progress_known(rank)
    ):
        return False  # its device is past the call, or has not got there
    # A trace that stops while its peers go on shows a full disk and no hang.
    return rank.step_count <= call.step + 2


def _is_awaited(rank: Rank, call: Event) -> bool:
    later = takewhile(lambda wait: wait.seq > call.seq, reversed(rank.of_kind(Kind.WAIT)))
    return any(wait.link is call for wait in later)
