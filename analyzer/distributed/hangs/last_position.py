"""Where a rank was last seen."""

from typing import NamedTuple

from ranktrace._analyzer.distributed.hangs.device_queue import is_queued, stuck_call
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Kind

_NOT_THE_PROGRAMS = (Kind.STALL, Kind.SNAPSHOT, Kind.BLACK_BOX, Kind.GAP, Kind.SETTINGS, Kind.EXIT)
_REGIONS = (Kind.NO_SYNC, Kind.PAUSE)


class LastPosition(NamedTuple):
    event: Event | None  # its exception, else its innermost open call, else its last event
    is_inside: bool
    stall: Event | None  # if the watchdog has seen it stand still since

    @property
    def place(self) -> str:
        if self.event is None:
            return "before its first event"
        return f"{'inside' if self.is_inside else 'after'} {self.event.name}"

    @property
    def line(self) -> Location | None:
        # A host that has run ahead of its device stalls at some later line.
        stall = None if self.event and self.is_inside and is_queued(self.event) else self.stall
        frames = (frame for event in (stall, self.event) if event for frame in event.stack)
        return next(frames, None)


def last_position(rank: Rank) -> LastPosition:
    if rank.exception:
        return LastPosition(rank.exception, False, None)
    events = [event for event in rank.steps[-1].events if event.kind not in _NOT_THE_PROGRAMS]
    unfinished = [e for e in events if e.end_seq is None and e.kind not in _REGIONS]
    finished = [step.last for step in rank.steps[-2:] if step.last]
    last = next(reversed(unfinished or events or finished), None)
    stall = rank.events[-1] if rank.events and rank.events[-1].kind == Kind.STALL else None
    if stuck := stuck_call(rank):
        return LastPosition(stuck, True, stall)
    return LastPosition(last, bool(unfinished), stall)
