"""Finds a forward pass that uses autocast's cached copies of weights from before an update."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event, ForwardEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.event_details import AutocastKeptDetails, CallOutcome
from ranktrace._tracer.format.vocabulary import Kind, Role


class _StaleForward(NamedTuple):
    update: Update  # changes the weights
    forward: ForwardEvent  # does not see that


@rule(
    "autocast-spans-update",
    Category.PRECISION,
    Severity.ERROR,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.update_values],
    also_reads=[Probe.MODULES, Probe.AUTOCAST],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An autocast region stays open across an update and the next forward pass.

    **Why it matters.** Autocast caches its 16-bit copy of each weight until the outermost region
    closes. The optimizer updates the weights, and the model goes on using the old copies.

    ```python
    with torch.autocast("cuda"):
        for batch in loader:
            ...
            optimizer.step()
    ```

    **Fix.** Put only the forward pass and the loss in the region.

    **Not reported.** A region that closes in each iteration or spans only another model's update,
    `cache_enabled=False`, and weights that are not float32, which autocast does not cache.
    """
    for region in rank.of_kind(Kind.AUTOCAST_KEPT):
        if stale := _stale_forward(rank, region):
            yield Fault(
                step=region.step,
                ranks=[rank.number],
                message="This autocast region stays open across an update, so later forward "
                "passes use its cached copies of the old weights.",
                sites=site(region)
                + site(stale.update.call, "changes the weights")
                + site(stale.forward, "does not see that"),
                remedy="Put only the forward pass and the loss inside autocast.",
            )
            return


def _stale_forward(
    rank: Rank, region: Event[AutocastKeptDetails, CallOutcome]
) -> _StaleForward | None:
    """Check whether the region's next forward pass repeats one from before an update.

    The event `region` is recorded when a region is found to be still open after an update.
    """
    in_region = rank.of_kind(Kind.FORWARD)[region.details.get("first_forward", 0) :]
    later = between(in_region, region.seq)
    if not later:
        return None
    again = later[0]
    first = next(forward for forward in in_region if forward.name == again.name)
    for update in rank.updates:
        is_between = first.seq < update.call.last_seq < again.seq
        if is_between and _changes_cached_weights(update, again.subject):
            return _StaleForward(update, again)
    return None


def _changes_cached_weights(update: Update, model: str) -> bool:
    """Return whether an update has a weight that autocast caches: an unsharded float32 matrix."""
    for weight in update.outermost_step.tensors(Role.UPDATED_WEIGHT, model).values():
        layout = weight.layout
        if (
            layout["dtype"] == "float32"
            and len(layout["shape"]) > 1
            and "whole_shape" not in layout
        ):
            return True
    return False
