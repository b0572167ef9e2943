"""Finds collectives with `async_op=True` whose handle is never waited for."""

from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Note


@rule(
    "async-collective-not-awaited", Category.COLLECTIVE, Severity.WARNING, needs=[needs.collectives]
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The program starts an asynchronous collective and never waits for it.

    **Why it matters.** The buffer is used while the collective still writes it, so the result
    depends on timing. It often works in a small test.

    ```python
    dist.all_reduce(gradients, async_op=True)
    optimizer.step()
    ```

    **Fix.** Keep the handle, and call its `wait()` before the buffer is used.

    **Not reported.** A handle whose future is taken, as in a communication hook, a `wait()` in a
    later step, a barrier before the update, and collectives that a framework issues. NCCL keeps
    a group's collectives in order, so there it is enough to wait for the last.
    """
    awaited = _awaited_calls(rank)
    # The last call may be in flight when the run ends, or be waited for a step later.
    first_undecided_step = rank.step_count if rank.ended_well else rank.step_count - 1
    for calls in _asynchronous_calls_by_line(rank):
        due = [call for call in calls if call.step < first_undecided_step]
        dropped = [call for call in due if call not in awaited]
        # A line that is called several times counts only if more than one call is left alone.
        if not dropped or (len(dropped) == 1 and len(due) > 1):
            continue
        first = dropped[0]
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"This {first.subject} is asynchronous, and nothing waits for it "
            "before the update.",
            sites=site(first) + site(rank.steps[first.step].last, "does not wait"),
            consequence=f"{len(dropped)} of its {counted(len(due), 'call')} were left to race.",
            remedy="Keep the handle that it returns, and call wait() before the buffer is used.",
        )


def _asynchronous_calls_by_line(rank: Rank) -> list[list[Event]]:
    """Group the asynchronous collectives that the program itself starts, and that have a result."""
    by_line: dict[object, list[Event]] = defaultdict(list)
    for call in rank.of_kind(Kind.COLLECTIVE):
        if call.details.get("direct") and call.subject not in ("barrier", "send"):
            by_line[call.stack[:1]].append(call)
    return list(by_line.values())


def _awaited_calls(rank: Rank) -> set[Event]:
    """Return the calls that are waited for, or flushed by a later call of their step and group."""
    awaited = {wait.link for wait in rank.of_kind(Kind.WAIT) if wait.link}
    flushed: set[tuple[int, str]] = set()
    for call in reversed(rank.of_kind(Kind.COLLECTIVE)):
        group = call.details["group"]
        if call.subject == "barrier" or (call in awaited and _keeps_order(rank, group)):
            flushed.add((call.step, group))
        if (call.step, group) in flushed:
            awaited.add(call)
    return awaited


def _keeps_order(rank: Rank, group: str) -> bool:
    note = rank.file.note(Note.GROUP + group) or {}
    return note.get("backend") == "nccl"
