"""Tells where a rank was last seen, for findings and reports about a run that did not finish."""

from typing import NamedTuple

from ranktrace._analyzer.distributed.hangs.device_queue import is_queued, stuck_call
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind

# These events come from the recorder, and say nothing about where the program is.
_RECORDER_KINDS = (Kind.STALL, Kind.SNAPSHOT, Kind.BLACK_BOX, Kind.GAP, Kind.SETTINGS, Kind.EXIT)
# These stay open around other calls, and a rank cannot be stuck in them.
_REGION_KINDS = (Kind.NO_SYNC, Kind.PAUSE)


class LastPosition(NamedTuple):
    """The last that the trace shows of a rank."""

    event: Event | None  # its exception, else its innermost open call, else its last event
    is_inside: bool  # whether that event is a call that never returned
    stall: Event | None  # if the watchdog has seen the rank stand still since

    @property
    def place(self) -> str:
        """A phrase such as `inside all_reduce`."""
        if self.event is None:
            return "before its first event"
        return f"{'inside' if self.is_inside else 'after'} {self.event.name}"

    @property
    def line(self) -> Location | None:
        """The line of the user's program, if the trace has one."""
        # A host that has run ahead of its device stalls at some later line.
        has_run_ahead = self.event is not None and self.is_inside and is_queued(self.event)
        if self.stall is not None and self.stall.stack and not has_run_ahead:
            return self.stall.stack[0]
        if self.event is not None and self.event.stack:
            return self.event.stack[0]
        return None


def last_position(rank: Rank) -> LastPosition:
    """Return where a rank was last seen."""
    if rank.exception:
        return LastPosition(rank.exception, is_inside=False, stall=None)
    stall = None
    if rank.events and rank.events[-1].kind == Kind.STALL:
        stall = rank.events[-1]
    stuck = stuck_call(rank)
    if stuck is not None:
        return LastPosition(stuck, is_inside=True, stall=stall)

    tail = [event for event in rank.steps[-1].events if event.kind not in _RECORDER_KINDS]
    open_calls = [call for call in tail if call.end_seq is None and call.kind not in _REGION_KINDS]
    if open_calls:
        return LastPosition(open_calls[-1], is_inside=True, stall=stall)
    if tail:
        return LastPosition(tail[-1], is_inside=False, stall=stall)
    end_of_last_step = rank.steps[-2].last if rank.step_count else None
    return LastPosition(end_of_last_step, is_inside=False, stall=stall)
