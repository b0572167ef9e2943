"""Reports the rank that `distributed/hangs/root_cause.py` finds to have vanished."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.hangs.root_cause import find_dead_rank
from ranktrace._analyzer.trace.run import Run, RunStatus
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
    if run.status != RunStatus.CRASHED:
        return
    dead = find_dead_rank(run)
    if dead is None:
        return
    if dead.exit:
        how = f"exited with status {dead.exit.details['status']}"
        remedy = "Look in its output for why it exited, and have all ranks end together."
    else:
        how = "died without an exception"
        remedy = (
            "Look in the system log of its node for the out-of-memory killer or a segmentation "
            "fault."
        )
    position = last_position(dead)
    sites = [Site(position.line)] if position.line else []
    if run.first_exception:
        failed_rank, exception = run.first_exception
        sites += site(exception, f"rank {failed_rank.number} lost it here")
    yield Fault(
        step=dead.step_count,
        ranks=list(run.ranks),
        blame=[dead.number],
        message=f"Rank {dead.number} {how}, {position.place}.",
        sites=sites,
        consequence="As a result its peers failed too.",
        remedy=remedy,
    )
