"""How far a rank's device is with the collectives that its host has queued."""

from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import CollectiveProgress, Kind

# The watchdog says which ones a device has reached once the host has been quiet for this long.
_SURVEYED_AFTER_SECONDS = 5


class Unfinished(NamedTuple):
    step: int
    is_reached: bool


class DeviceBacklog(NamedTuple):
    """Times are in seconds since the epoch."""

    calls: dict[int, Unfinished]  # by `seq`, in order
    last_finish: float = 0.0
    last_call: float = 0.0

    def is_reached(self, call: Event) -> bool:
        return call.seq in self.calls and self.calls[call.seq].is_reached


def is_queued(call: Event) -> bool:
    """Whether its end means only that, and the device's progress is recorded apart."""
    return bool(call.outcome.get("queued"))


def progress_of(rank: Rank) -> dict[int, tuple[str, float]]:
    """The last state of each queued collective that has one, and its time, by `seq`."""
    records = (each for each in rank.file.records() if each.kind == Kind.PROGRESS)
    return {each.link: (each.details["state"], each.time_ns / 1e9) for each in records}


@cross_rank_summary
def device_backlog(rank: Rank) -> DeviceBacklog:
    """One that was overtaken has finished unseen, as when its group was destroyed."""
    queued = [] if rank.ended_well else list(filter(is_queued, rank.of_kind(Kind.COLLECTIVE)))
    if not queued:
        return DeviceBacklog({})
    progress, unfinished = progress_of(rank), []
    lanes, last_step, last_finish = set[object](), -1, 0.0  # of the later calls that are done
    for call in reversed(queued):
        lane = call.details["group"], call.details.get("peer"), call.subject == "recv"
        state, time = progress.get(call.seq, ("", 0.0))
        if state == CollectiveProgress.DONE:
            lanes.add(lane)
            last_step, last_finish = max(last_step, call.step), max(last_finish, time)
        elif lane not in lanes and call.step + 1 >= last_step:
            unfinished.append(
                (call.seq, Unfinished(call.step, state == CollectiveProgress.REACHED))
            )
    return DeviceBacklog(dict(reversed(unfinished)), last_finish, queued[-1].start_ns / 1e9)


def stuck_call(rank: Rank) -> Event | None:
    """The first that the device has reached and not finished. A receive may only be posted."""
    calls = device_backlog(rank).calls.items()
    reached = [rank.event(each.step, seq) for seq, each in calls if each.is_reached]
    return min(reached, key=lambda call: bool(call.details.get("direct")), default=None)


def is_device_progress_known(rank: Rank) -> bool:
    """Whether a call that is not marked as reached is known not to be."""
    _, last_finish, last_call = device_backlog(rank)
    return rank.last_alive - max(last_call, last_finish) >= _SURVEYED_AFTER_SECONDS
