"""Tells how far a rank's device is with the collectives that its host has queued.

With NCCL a collective returns once it is queued, so the host can be far ahead of the device. The
recorder's watchdog writes `progress` rows when the device reaches or finishes such a call.
"""

from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import CollectiveEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import CollectiveProgress, Kind

# The watchdog records which calls a device has reached at its first beat after a quiet second.
# This is that delay, with a margin.
_PROGRESS_KNOWN_AFTER_SECONDS = 5


class ProgressRecord(NamedTuple):
    """The last thing recorded about a queued collective."""

    state: str  # a `CollectiveProgress`
    time: float  # in seconds since the epoch


class UnfinishedCall(NamedTuple):
    """A queued collective that the device has not finished."""

    step: int
    is_reached: bool  # whether the device is known to have begun it


class DeviceBacklog(NamedTuple):
    """A rank's unfinished collectives. Times are in seconds since the epoch."""

    calls: dict[int, UnfinishedCall]  # by `seq`, in order
    last_finish: float = 0.0  # when the device last finished a collective
    last_call: float = 0.0  # when the host last queued one

    def is_reached(self, call: CollectiveEvent) -> bool:
        """Return whether the device has begun this call and not finished it."""
        return call.seq in self.calls and self.calls[call.seq].is_reached


def is_queued(call: CollectiveEvent) -> bool:
    """Return whether a call returned when it was queued, and not when it was done."""
    return bool(call.outcome.get("queued"))


def progress_of(rank: Rank) -> dict[int, ProgressRecord]:
    """Return the last recorded progress of each queued collective that has any, by `seq`."""
    progress = {}
    for row in rank.file.records():
        if row.kind == Kind.PROGRESS:
            progress[row.link] = ProgressRecord(row.details["state"], row.time_ns / 1e9)
    return progress


@cross_rank_summary
def device_backlog(rank: Rank) -> DeviceBacklog:
    """Return the collectives that a rank's device has yet to finish; none if it ended well."""
    if rank.ended_well:
        return DeviceBacklog({})
    queued = [call for call in rank.of_kind(Kind.COLLECTIVE) if is_queued(call)]
    if not queued:
        return DeviceBacklog({})

    # A call that later ones have overtaken finished unseen, as when its group was destroyed. It is
    # overtaken by a finished call in the same queue, or by one that is two or more steps later.
    progress = progress_of(rank)
    finished_queues: set[object] = set()
    last_finished_step = -1
    last_finish = 0.0
    unfinished = {}
    for call in reversed(queued):
        queue = (call.details["group"], call.details.get("peer"), call.subject == "recv")
        state, time = progress.get(call.seq, ProgressRecord("", 0.0))
        if state == CollectiveProgress.DONE:
            finished_queues.add(queue)
            last_finished_step = max(last_finished_step, call.step)
            last_finish = max(last_finish, time)
        elif queue not in finished_queues and call.step + 1 >= last_finished_step:
            unfinished[call.seq] = UnfinishedCall(call.step, state == CollectiveProgress.REACHED)
    in_order = dict(reversed(unfinished.items()))
    return DeviceBacklog(in_order, last_finish, queued[-1].start_ns / 1e9)


def stuck_call(rank: Rank) -> CollectiveEvent | None:
    """Return the first collective that the device has reached and not finished.

    A direct send or receive may merely be posted, so any other call is preferred to it.
    """
    calls = device_backlog(rank).calls
    reached: list[CollectiveEvent] = [
        rank.event(call.step, seq) for seq, call in calls.items() if call.is_reached
    ]
    return min(reached, key=lambda call: bool(call.details.get("direct")), default=None)


def is_device_progress_known(rank: Rank) -> bool:
    """Return whether the watchdog had time to look, so that unmarked calls are not reached."""
    backlog = device_backlog(rank)
    quiet_seconds = rank.last_alive - max(backlog.last_call, backlog.last_finish)
    return quiet_seconds >= _PROGRESS_KNOWN_AFTER_SECONDS
