import re
from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, Site, site
from ..rank import Rank
from ..rule import rule
from ..run import Run, Status, is_lost_peer
from ..whereabouts import whereabouts


@rule(
    "rank-died",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks],
    explained_by=["collective-mismatch", "rank-crashed"],
)
def check(run: Run) -> Iterator[Fault]:
    """A rank vanishes without an exception, and its peers lose their connection to it.

    **Why it matters.** The log shows only the peers' errors. The usual causes are the kernel's
    out-of-memory killer, a segmentation fault, and a lost node.

    **Fix.** Look in that node's system log, and at the memory that the line named here needs.

    **Not reported.** A job that was stopped as a whole, and a peer's timeout while this rank lived.
    """
    failure = run.first_exception
    if failure is None or run.status != Status.CRASHED or not is_lost_peer(failure[1]):
        return
    exception = failure[1]
    if re.search("time(d )?out", exception.details["message"], re.IGNORECASE):
        return
    # The launcher ends the survivors, but they have written something since.
    silent = [rank for rank in run.ranks.values() if not rank.exception and not rank.ended_well]
    victim = min(
        silent, key=lambda rank: (not rank.exit, _is_waiting(rank), rank.last_alive), default=None
    )
    if victim is None:
        return
    last, is_inside, _ = seen = whereabouts(victim)
    place = (
        f"{'inside' if is_inside else 'after'} {last.name}" if last else "before its first event"
    )
    how = (
        f"exited with status {victim.exit.details['status']}"
        if victim.exit
        else "died without an exception"
    )
    yield Fault(
        step=victim.step_count,
        ranks=list(run.ranks),
        blame=[victim.number],
        message=f"Rank {victim.number} {how}, {place}.",
        sites=([Site(seen.line)] if seen.line else [])
        + site(exception, f"rank {failure[0].number} lost it here"),
        consequence="As a result its peers failed with connection errors.",
        remedy="Look in the system log of its node for the out-of-memory killer or a "
        "segmentation fault.",
    )


def _is_waiting(rank: Rank) -> bool:
    last, is_inside, _ = whereabouts(rank)
    return is_inside and last is not None and last.kind in (Kind.COLLECTIVE, Kind.WAIT)
