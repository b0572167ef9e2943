"""Finds a submodule whose output stays zero. It needs a trace recorded with `--level module`."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._tracer.format.event_details import CallOutcome, ModuleDetails
from ranktrace._tracer.format.vocabulary import Kind, Role

# A layer that is initialised to zero gives zeros for a step or two, until it has learned.
_MIN_DEAD_STEPS = 3


@rule(
    "dead-units",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.submodules],
    also_reads=[Probe.MODULES],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A module turns every input into zeros, in all its latest calls.

    **Why it matters.** No signal and no gradient passes a ReLU layer whose units are all dead, and
    they do not recover. A fingerprint covers a whole tensor, so single dead units do not show.

    **Fix.** Lower the learning rate, check the biases before it, or use a leaky activation.

    **Not reported.** Modules whose input is zero too, and layers that start at zero and then learn.
    """
    first_dead_calls = []
    for calls in _final_zero_streaks(rank):
        if len({call.step for call in calls}) >= _MIN_DEAD_STEPS:
            first_dead_calls.append(calls[0])
    if first_dead_calls:
        # The call that returns first is the innermost, which makes the zeros.
        first = min(first_dead_calls, key=lambda call: call.last_seq)
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"From here on, {first.subject} ({first.details['class']}) gives only zeros.",
            sites=site(first),
            remedy="Lower the learning rate, check the biases before it, or use a leaky "
            "activation.",
        )


def _final_zero_streaks(rank: Rank) -> list[list[Event[ModuleDetails, CallOutcome]]]:
    """Return, for each submodule that has some, its last calls in a row that gave only zeros."""
    streaks: dict[tuple[str, str], list[Event]] = {}
    for call in rank.of_kind(Kind.MODULE):
        submodule = (call.details["model"], call.subject)
        if _turns_input_into_zeros(call):
            streaks.setdefault(submodule, []).append(call)
        else:
            streaks.pop(submodule, None)
    return list(streaks.values())


def _turns_input_into_zeros(call: Event) -> bool:
    outputs = call.tensors(Role.INNER_OUTPUT).values()
    if not outputs or not all(output.is_zero for output in outputs):
        return False
    return bool(call.nonzero(Role.INNER_INPUT))
