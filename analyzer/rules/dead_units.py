from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_LEAST_CALLS = 3


@rule("dead-units", Category.NUMERICS, Severity.INFO, needs=[needs.submodules])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A module turns every input into zeros, in all its latest calls.

    **Why it matters.** No signal and no gradient passes a ReLU layer whose units are all dead, and
    they do not recover. A fingerprint covers a whole tensor, so single dead units do not show.

    **Fix.** Lower the learning rate, check the biases before it, or use a leaky activation.

    **Not reported.** Modules whose input is zero too, and layers that start at zero and then learn.
    """
    streaks: dict[tuple[str, str], list[Event]] = {}
    for call in rank.of_kind(Kind.MODULE):
        key = (call.details["model"], call.subject)
        outputs = call.tensors(Role.INNER_OUTPUT).values()
        if outputs and all(each.is_zero for each in outputs) and call.nonzero(Role.INNER_INPUT):
            streaks.setdefault(key, []).append(call)
        else:
            streaks.pop(key, None)
    dead = [
        calls for calls in streaks.values() if len({call.step for call in calls}) >= _LEAST_CALLS
    ]
    if dead:
        first = min((calls[0] for calls in dead), key=lambda call: call.last_seq)
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"From here on, {first.subject} ({first.details['class']}) gives only zeros.",
            sites=site(first),
            remedy="Lower the learning rate, check the biases before it, or use a leaky "
            "activation.",
        )
