from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "autocast-spans-update",
    Category.PRECISION,
    Severity.ERROR,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.update_values],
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
    faults = (_stale_forward(rank, region) for region in rank.of_kind(Kind.AUTOCAST_KEPT))
    if fault := next(filter(None, faults), None):
        yield fault


def _stale_forward(rank: Rank, region: Event) -> Fault | None:
    forwards = rank.of_kind(Kind.FORWARD)[region.details.get("first_forward", 0) :]
    again = next((forward for forward in forwards if forward.seq > region.seq), None)
    if again is None:
        return None
    first = next(forward for forward in forwards if forward.name == again.name)
    for update in rank.updates:
        is_between = first.seq < update.call.last_seq < again.seq
        if is_between and _changes_cached_weights(update, again.subject):
            return Fault(
                step=region.step,
                ranks=[rank.number],
                message="This autocast region stays open across an update, so later forward "
                "passes use its cached copies of the old weights.",
                sites=site(region)
                + site(update.call, "changes the weights")
                + site(again, "does not see that"),
                remedy="Put only the forward pass and the loss inside autocast.",
            )
    return None


def _changes_cached_weights(update: Update, model: str) -> bool:
    weights = update.outermost_step.tensors(Role.UPDATED_WEIGHT, model).values()
    return any(
        layout["dtype"] == "float32" and len(layout["shape"]) > 1 and "whole_shape" not in layout
        for layout in (weight.layout for weight in weights)
    )
