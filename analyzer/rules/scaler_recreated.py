"""Finds an optimizer that passes from one `GradScaler` to another with a different scale."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "scaler-recreated",
    Category.PRECISION,
    Severity.WARNING,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values],
    also_reads=[Probe.CHECKPOINTS],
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
    for old_step, new_step in _changes_of_scaler(rank):
        if state_loads(rank, "scaler", old_step.seq, new_step.seq):
            continue
        last_updates = _calls_of(rank, Kind.SCALER_UPDATE, old_step.subject)
        first_uses = _calls_of(rank, Kind.SCALE_LOSS, new_step.subject)
        if not last_updates or not first_uses:
            continue
        old_scale = last_updates[-1].value(Role.LOSS_SCALE)
        new_scale = first_uses[0].value(Role.LOSS_SCALE)
        if old_scale and new_scale and old_scale != new_scale:
            declarations = _calls_of(rank, Kind.SCALER, new_step.subject)
            yield Fault(
                step=new_step.step,
                ranks=[rank.number],
                message="A new scaler takes over the optimizer, and the loss scale jumps "
                f"from {old_scale:g} back to {new_scale:g}.",
                sites=site_of_first(declarations) + site(new_step),
                remedy="Make one scaler for the whole run.",
            )
            return


def _changes_of_scaler(rank: Rank) -> Iterator[tuple[Event, Event]]:
    """Yield each two consecutive `scaler.step()` calls of one optimizer by different scalers."""
    last_steps: dict[str, Event] = {}  # by optimizer
    for call in rank.of_kind(Kind.SCALER_STEP):
        optimizer = call.details["optimizer"]
        previous = last_steps.get(optimizer)
        if previous and previous.subject != call.subject:
            yield previous, call
        last_steps[optimizer] = call


def _calls_of(rank: Rank, kind: Kind, scaler: str) -> list[Event]:
    return [event for event in rank.of_kind(kind) if event.subject == scaler]
