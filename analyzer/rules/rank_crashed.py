from collections.abc import Iterator

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.words import span_of_ranks


@rule(
    "rank-crashed",
    Category.COLLECTIVE,
    Severity.ERROR,
    explained_by=["parameter-frozen-after-wrap"],
)
def check(run: Run) -> Iterator[Fault]:
    """A rank dies of an exception.

    **Why it matters.** Its peers then fail with connection errors that say nothing about the
    cause, and those fill the log.

    **Fix.** Start from this exception and ignore the peers'. `trace replay` runs the step again,
    and the rank's black box holds its last batches.

    **Not reported.** Exceptions that are caught, Ctrl-C, and an abort while Python exits.
    """
    failure = run.first_exception
    if (
        failure is None
        or run.status == RunStatus.KILLED
        or failure[1].subject == "KeyboardInterrupt"
    ):
        return
    rank, exception = failure
    if is_lost_peer(exception) and len(run.ranks) > 1:
        return  # another rule says what became of the peer
    others = [each for each in run.ranks.values() if each.exception and each is not rank]
    alike = [
        r.number
        for r in others
        if r.exception and r.exception.stack == exception.stack and not is_lost_peer(r.exception)
    ]
    peers = [each.number for each in others if each.number not in alike]
    culprits = sorted([rank.number, *alike])
    message = next(iter(exception.details["message"].strip().splitlines()), "")
    yield Fault(
        step=exception.step,
        ranks=list(run.ranks),
        blame=culprits if len(culprits) < len(run.ranks) else [],
        message=f"{span_of_ranks(culprits).capitalize()} raised "
        f"{exception.subject}{': ' * bool(message)}{message}",
        sites=[
            Site(frame, "called from here" if depth else "")
            for depth, frame in enumerate(exception.stack[:3])
        ],
        consequence=f"As a result {span_of_ranks(peers)} failed too, with errors that only follow "
        "from this one."
        if peers
        else "",
        remedy=_remedy(run, exception),
    )


def _remedy(run: Run, exception: Event) -> str:
    if is_lost_peer(exception) and run.missing_ranks:
        return (
            "This only follows from a lost peer. There is no trace of "
            f"{span_of_ranks(run.missing_ranks)}, as after a death during start-up: look in the "
            "job's log and the system log there."
        )
    return "Start from this exception."
