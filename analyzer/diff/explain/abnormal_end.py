"""Finds where a side of a diff hung or died. What it never computed cannot be called equal."""

from ranktrace._analyzer.diff.sections import AbnormalEnd
from ranktrace._analyzer.distributed.collectives import describe_collective
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.hangs.waits import (
    OUTLIVED_BY_SECONDS,
    CollectiveWait,
    open_waits,
)
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._analyzer.words import span_of_ranks


def abnormal_end(run: Run, side: str) -> AbnormalEnd | None:
    """Return where a run stopped, or None if it ended normally or is still at work.

    `side` is what the diff calls the run.
    """
    # A replay is stopped on purpose, and a damaged file lacks an end that the run may have had.
    if run.status == RunStatus.COMPLETE or run.replay_note or run.damage:
        return None
    waits = [wait for wait in open_waits(run) if wait.absent]
    longest_wait = max(waits, key=lambda wait: wait.seconds, default=None)
    if longest_wait and longest_wait.seconds >= OUTLIVED_BY_SECONDS:
        return _end_in_collective(run, side, "hung", longest_wait)
    if run.status == RunStatus.RUNNING:
        return None

    verb = "crashed" if run.status == RunStatus.CRASHED else "was killed"
    if run.first_exception:
        rank, exception = run.first_exception
        if not is_lost_peer(exception):
            detail = f"Rank {rank.number} raised {exception.subject}."
            lines = exception.stack[:1]
            return AbnormalEnd(run, side, verb, rank.step_count, rank.number, detail, lines)
    if longest_wait:
        return _end_in_collective(run, side, verb, longest_wait)
    rank = min(run.ranks.values(), key=lambda each: (each.ended_well, each.step_count))
    position = last_position(rank)
    detail = f"Rank {rank.number} was last seen {position.place}."
    lines = (position.line,) if position.line else ()
    return AbnormalEnd(run, side, verb, rank.step_count, rank.number, detail, lines)


def _end_in_collective(run: Run, side: str, verb: str, wait: CollectiveWait) -> AbnormalEnd:
    rank = wait.waiting[0]
    call = wait.collective.calls[rank.number]
    waiting = span_of_ranks([each.number for each in wait.waiting])
    absent = span_of_ranks([each.number for each in wait.absent])
    detail = f"{waiting.capitalize()} waited in {describe_collective(call)} for {absent}."
    return AbnormalEnd(run, side, verb, call.step, rank.number, detail, call.stack[:1])
