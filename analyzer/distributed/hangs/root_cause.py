"""Decides whether a job hangs, and which wait or which dead rank is the cause.

In a hang most ranks wait for ranks that wait themselves. `collective-hang` reports the wait at the
end of that chain, and `rank-died` the rank that vanished while others needed it.
"""

from ranktrace._analyzer.distributed.collectives import has_timed_out, repeats_previous_step
from ranktrace._analyzer.distributed.hangs.waits import (
    OUTLIVED_BY_SECONDS,
    CollectiveWait,
    open_waits,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._tracer.format.vocabulary import Kind

# After a shorter wait, the job may simply have been stopped while one rank was a little behind.
_MIN_WAIT_SECONDS = 10
# Events that the recorder writes by itself, and that therefore show no progress of the program.
_NOT_PROGRESS = (Kind.STALL, Kind.EXCEPTION, Kind.BLACK_BOX, Kind.EXIT)


class Hang:
    """The waits in which ranks are stuck, and the one of them that explains the others."""

    def __init__(self, run: Run, waits: list[CollectiveWait]) -> None:
        self._run = run
        self.wait_by_rank = _wait_by_rank(waits)
        self.root = max(waits, key=self._explanatory_power)

    @property
    def stragglers(self) -> list[Rank]:
        """The ranks that are absent from the root wait, and wait for nobody themselves."""
        return self._absent_and_not_waiting(self.root)

    @property
    def blamed(self) -> list[Rank]:
        """The stragglers, unless they keep to their routine and the others make an extra call."""
        root = self.root
        is_extra_call = len(root.waiting) <= len(root.absent) and not _is_routine(root)
        if is_extra_call and all(self._has_gone_on_as_usual(rank) for rank in root.absent):
            return root.waiting
        return self.stragglers

    @property
    def is_final(self) -> bool:
        """Whether the job has failed, or has waited longer than a rank may be silently at work."""
        if self._run.status == RunStatus.CRASHED or any(map(has_timed_out, self.root.waiting)):
            return True
        return self.root.seconds >= self._run.hang_after

    def _absent_and_not_waiting(self, wait: CollectiveWait) -> list[Rank]:
        return [rank for rank in wait.absent if rank.number not in self.wait_by_rank]

    def _has_gone_on_as_usual(self, rank: Rank) -> bool:
        if rank.number in self.wait_by_rank:
            return _is_routine(self.wait_by_rank[rank.number])
        return rank.ended_well

    def _explanatory_power(self, wait: CollectiveWait) -> tuple[bool, bool, bool, float]:
        """Return a sort key that is largest for the wait that best explains the hang.

        The end of a chain of waits says most. If no chain ends, the waits form a circle.
        """
        holds_up_a_rank = any(self.wait_by_rank[rank.number] is wait for rank in wait.waiting)
        is_behind_another = not holds_up_a_rank and any(map(wait.is_reached_by, wait.waiting))
        ends_a_chain = not wait.absent or bool(self._absent_and_not_waiting(wait))
        return not is_behind_another, ends_a_chain, not _is_routine(wait), wait.seconds


def find_hang(run: Run) -> Hang | None:
    """Return the hang in which a run ended or still is, if any rank is stuck."""
    waits = [wait for wait in open_waits(run) if _is_stuck(run, wait)]
    return Hang(run, waits) if waits else None


def _is_stuck(run: Run, wait: CollectiveWait) -> bool:
    if any(map(has_timed_out, wait.waiting)):
        return True
    # Ranks also lose each other when a job is stopped, so that counts only in a crash.
    if run.status == RunStatus.CRASHED:
        if any(rank.exception and not is_lost_peer(rank.exception) for rank in wait.absent):
            return False  # the absent rank's own exception says all
        if any(rank.exception and is_lost_peer(rank.exception) for rank in wait.waiting):
            return True
    min_seconds = min(_MIN_WAIT_SECONDS, run.hang_after)
    if wait.seconds < min_seconds:
        return False
    # A rank that was at work in the second half of that time may yet come.
    awaited = wait.absent or wait.waiting
    return all(_silent_seconds(rank, wait) >= min_seconds / 2 for rank in awaited)


def _silent_seconds(rank: Rank, wait: CollectiveWait) -> float:
    """Return the time from a rank's last progress until the waiting ranks were last seen."""
    end = wait.since + wait.seconds
    for event in reversed(rank.events):
        if event.kind not in _NOT_PROGRESS:
            last_progress_ns: int = event.end_ns or event.start_ns
            return end - last_progress_ns / 1e9
    return end


def _wait_by_rank(waits: list[CollectiveWait]) -> dict[int, CollectiveWait]:
    """Return the wait that holds up each waiting rank."""
    by_rank = {}
    for wait in waits:
        for rank in wait.waiting:
            by_rank[rank.number] = wait
    # A device that has reached several collectives is held up by the first.
    for wait in waits:
        for rank in filter(wait.is_reached_by, wait.waiting):
            call = wait.collective.calls[rank.number]
            if call.seq < by_rank[rank.number].collective.calls[rank.number].seq:
                by_rank[rank.number] = wait
    return by_rank


def _is_routine(wait: CollectiveWait) -> bool:
    """Return whether some waiting rank made the same call in the step before."""
    calls = wait.collective.calls
    return any(repeats_previous_step(rank, calls[rank.number]) for rank in wait.waiting)


def find_dead_rank(run: Run) -> Rank | None:
    """Return the rank that vanished without an exception, and so made its peers fail or wait."""
    waits = open_waits(run)
    awaited: set[Rank] = set()
    waiting: set[Rank] = set()
    for wait in waits:
        awaited.update(wait.absent)
        waiting.update(wait.waiting)
    suspects = [rank for rank in run.ranks.values() if not rank.exception and not rank.ended_well]

    timed_out = False
    if run.first_exception:
        failed_rank, exception = run.first_exception
        if not is_lost_peer(exception):
            return None
        timed_out = has_timed_out(failed_rank)

    if run.first_exception and not timed_out:
        # A connection closed. A rank that ended normally but too early explains that too.
        if any(rank.ended_well for rank in awaited):
            return None
    else:
        # NCCL raises nothing: the peers wait until the launcher or a timeout ends them.
        suspects = [rank for rank in suspects if rank in awaited and rank not in waiting]
        if timed_out or any(wait.seconds >= OUTLIVED_BY_SECONDS for wait in waits):
            # A rank that lived through a long wait was hanging, and not dead.
            end = max(rank.last_alive for rank in run.ranks.values())
            suspects = [rank for rank in suspects if rank.last_alive < end - OUTLIVED_BY_SECONDS]

    # The launcher ends the survivors too, but they have written something since.
    return min(
        suspects, key=lambda rank: (not rank.exit, rank in waiting, rank.last_alive), default=None
    )
