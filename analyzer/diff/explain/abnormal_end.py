"""Where a side of a diff hung or died. What it never computed cannot be called equal."""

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


def stop_of(run: Run, name: str) -> AbnormalEnd | None:
    """None if the run ended normally or is at work. `name` is what the diff calls it."""
    # A replay is stopped on purpose, and a damaged file lacks an end that the run may have had.
    if run.status == RunStatus.COMPLETE or run.replay_note or run.damage:
        return None
    failure = run.first_exception
    waits = [wait for wait in open_waits(run) if wait.absent]
    longest = max(waits, key=lambda wait: wait.seconds, default=None)
    has_hung = longest is not None and longest.seconds >= OUTLIVED_BY_SECONDS
    if run.status == RunStatus.RUNNING and not has_hung:
        return None
    if failure and not is_lost_peer(failure[1]) and not has_hung:
        rank, exception = failure
        verb = "crashed" if run.status == RunStatus.CRASHED else "was killed"
        detail = f"Rank {rank.number} raised {exception.subject}."
        return AbnormalEnd(
            run, name, verb, rank.step_count, rank.number, detail, exception.stack[:1]
        )
    if longest and has_hung:
        return _in_collective(run, name, "hung", longest)
    verb = "crashed" if run.status == RunStatus.CRASHED else "was killed"
    if longest:
        return _in_collective(run, name, verb, longest)
    rank = min(run.ranks.values(), key=lambda each: (each.ended_well, each.step_count))
    seen = last_position(rank)
    detail = f"Rank {rank.number} was last seen {seen.place}."
    lines = (seen.line,) if seen.line else ()
    return AbnormalEnd(run, name, verb, rank.step_count, rank.number, detail, lines)


def _in_collective(run: Run, name: str, verb: str, wait: CollectiveWait) -> AbnormalEnd:
    rank = wait.waiting[0]
    call = wait.collective.calls[rank.number]
    waiting = span_of_ranks([each.number for each in wait.waiting])
    absent = span_of_ranks([each.number for each in wait.absent])
    detail = f"{waiting.capitalize()} waited in {describe_collective(call)} for {absent}."
    return AbnormalEnd(run, name, verb, call.step, rank.number, detail, call.stack[:1])
