from collections.abc import Iterable, Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "scaler-recreated",
    Category.PRECISION,
    Severity.WARNING,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A new loss scaler takes over an optimizer in mid-training, and the scale jumps back.

    **Why it matters.** The scale that `update()` had found is lost, so the steps that follow
    overflow and are skipped again.

    ```python
    for epoch in range(epochs):
        scaler = GradScaler()
    ```

    **Fix.** Make one scaler for the whole run, or load the old one's state.

    **Not reported.** Growth by `update()`, one scaler for each optimizer, and a resume.
    """
    latest: dict[str, Event] = {}
    for call in rank.of_kind(Kind.SCALER_STEP):
        earlier = latest.get(call.details["optimizer"], call)
        latest[call.details["optimizer"]] = call
        if earlier.subject == call.subject or state_loads(rank, "scaler", earlier.seq, call.seq):
            continue
        old = _scale(reversed(rank.of_kind(Kind.SCALER_UPDATE)), earlier.subject)
        new = _scale(rank.of_kind(Kind.SCALE_LOSS), call.subject)
        if old and new and old != new:
            origin = next(
                (each for each in rank.of_kind(Kind.SCALER) if each.subject == call.subject),
                None,
            )
            yield Fault(
                step=call.step,
                ranks=[rank.number],
                message="A new scaler takes over the optimizer, and the loss scale jumps "
                f"from {old:g} back to {new:g}.",
                sites=site(origin) + site(call),
                remedy="Make one scaler for the whole run.",
            )
            break


def _scale(events: Iterable[Event], scaler: str) -> float | None:
    return next((event.value(Role.LOSS_SCALE) for event in events if event.subject == scaler), None)
