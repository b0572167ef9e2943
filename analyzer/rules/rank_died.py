from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import has_timed_out
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.hangs.waits import OUTLIVED_BY_SECONDS, open_waits
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._analyzer.trace.sites import Site, site


@rule(
    "rank-died",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks],
    explained_by=["collective-mismatch", "rank-crashed"],
)
def check(run: Run) -> Iterator[Fault]:
    """A rank vanishes without an exception, and its peers lose it or wait for it in vain.

    **Why it matters.** The log shows only the peers' errors. The usual causes are the kernel's
    out-of-memory killer, a segmentation fault, and a lost node.

    **Fix.** Look in that node's system log, and at the memory that the line named here needs.

    **Not reported.** A job that was stopped as a whole, and a peer's timeout while this rank lived.
    """
    if run.status != RunStatus.CRASHED or not (victim := _victim(run)):
        return
    seen = last_position(victim)
    how = (
        f"exited with status {victim.exit.details['status']}"
        if victim.exit
        else "died without an exception"
    )
    witness, error = run.first_exception or (None, None)
    yield Fault(
        step=victim.step_count,
        ranks=list(run.ranks),
        blame=[victim.number],
        message=f"Rank {victim.number} {how}, {seen.place}.",
        sites=([Site(seen.line)] if seen.line else [])
        + (site(error, f"rank {witness.number} lost it here") if witness else []),
        consequence="As a result its peers failed too.",
        remedy="Look in its output for why it exited, and have all ranks end together."
        if victim.exit
        else "Look in the system log of its node for the out-of-memory killer or a "
        "segmentation fault.",
    )


def _victim(run: Run) -> Rank | None:
    silent = [rank for rank in run.ranks.values() if not rank.exception and not rank.ended_well]
    waits = open_waits(run)
    awaited = {rank for wait in waits for rank in wait.absent}
    waiting = {rank for wait in waits for rank in wait.waiting}
    failure = run.first_exception
    if failure and not is_lost_peer(failure[1]):
        return None
    if failure and not has_timed_out(failure[0]):
        # A connection closed. If nobody else is missed, a rank that ended too early closed it.
        suspects = [] if any(rank.ended_well for rank in awaited) else silent
    else:
        # NCCL raises nothing: the peers wait until the launcher or a timeout ends them.
        end = max(rank.last_alive for rank in run.ranks.values())
        is_hang = failure or any(wait.seconds >= OUTLIVED_BY_SECONDS for wait in waits)
        suspects = [
            rank
            for rank in silent
            if rank in awaited - waiting
            and (not is_hang or rank.last_alive < end - OUTLIVED_BY_SECONDS)
        ]
    # The launcher ends the survivors, but they have written something since.
    return min(
        suspects, key=lambda rank: (not rank.exit, rank in waiting, rank.last_alive), default=None
    )
