"""Reports the first exception that ended a rank, and tells it from those that it caused."""

from collections.abc import Iterator

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.events import ExceptionEvent
from ranktrace._analyzer.trace.run import Run, RunStatus, is_lost_peer
from ranktrace._analyzer.trace.sites import call_chain
from ranktrace._analyzer.words import span_of_ranks

# The line that raised and its nearest callers. The job's log has the whole traceback.
_FRAMES_SHOWN = 3


@rule(
    "rank-crashed",
    Category.COLLECTIVE,
    Severity.ERROR,
    explained_by=["parameter-frozen-after-wrap"],
    holds_despite_gaps=True,  # its only evidence is the exception, which is in the trace
)
def check(run: Run) -> Iterator[Fault]:
    """A rank dies of an exception.

    **Why it matters.** Its peers then fail with connection errors that say nothing about the
    cause, and those fill the log.

    **Fix.** Start from this exception and ignore the peers'. `trace replay` runs the step again,
    and the rank's black box holds its last batches.

    **Not reported.** Exceptions that are caught, Ctrl-C, and an abort while Python exits.
    """
    if run.first_exception is None or run.status == RunStatus.KILLED:
        return
    first_rank, exception = run.first_exception
    if exception.subject == "KeyboardInterrupt":
        return
    if is_lost_peer(exception) and len(run.ranks) > 1:
        return  # another rule says what became of the peer

    culprits = []
    victims = []
    for rank in run.ranks.values():
        raised = rank.exception
        if raised is None:
            continue
        is_same_failure = raised.stack == exception.stack and not is_lost_peer(raised)
        if rank is first_rank or is_same_failure:
            culprits.append(rank.number)
        else:
            victims.append(rank.number)
    consequence = ""
    if victims:
        consequence = (
            f"As a result {span_of_ranks(victims)} failed too, with errors that only follow from "
            "this one."
        )
    yield Fault(
        step=exception.step,
        ranks=list(run.ranks),
        blame=culprits if len(culprits) < len(run.ranks) else [],
        message=f"{span_of_ranks(culprits).capitalize()} raised {_describe(exception)}",
        sites=call_chain(exception.stack[:_FRAMES_SHOWN]),
        consequence=consequence,
        remedy=_remedy(run, exception),
    )


def _describe(exception: ExceptionEvent) -> str:
    """Return an exception's class and the first line of its message."""
    lines = exception.details["message"].strip().splitlines()
    return f"{exception.subject}: {lines[0]}" if lines else exception.subject


def _remedy(run: Run, exception: ExceptionEvent) -> str:
    if is_lost_peer(exception) and run.missing_ranks:
        return (
            "This only follows from a lost peer. There is no trace of "
            f"{span_of_ranks(run.missing_ranks)}, as after a death during start-up: look in the "
            "job's log and the system log there."
        )
    return "Start from this exception."
