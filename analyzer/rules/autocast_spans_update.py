from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run


@rule(
    "autocast-spans-update",
    Category.PRECISION,
    Severity.ERROR,
    needs=[needs.optimizer, needs.forward],
)
def check(run: Run) -> Iterator[Fault]:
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

    **Not reported.** A region that closes in each iteration, `cache_enabled=False`, and weights
    that are not float32, which autocast does not cache.
    """
    for rank in run.ranks.values():
        for region in rank.of_kind(Kind.AUTOCAST_KEPT):
            updates = [u for u in rank.updates if u.call.last_seq < region.seq and not u.skipped][
                -1:
            ]
            weights = [
                t for u in updates for t in u.outermost_step.tensors(Role.UPDATED_WEIGHT).values()
            ]
            if any(
                t.layout["dtype"] == "float32"
                and len(t.layout["shape"]) > 1
                and "whole_shape" not in t.layout
                for t in weights
            ):
                forwards = (each for each in rank.of_kind(Kind.FORWARD) if each.seq > region.seq)
                yield Fault(
                    step=region.step,
                    ranks=[rank.number],
                    message="This autocast region stays open across an update, so later forward "
                    "passes use its cached copies of the old weights.",
                    sites=site(region)
                    + site(updates[0].call, "changes the weights")
                    + site(next(forwards, None), "does not see that"),
                    remedy="Put only the forward pass and the loss inside autocast.",
                )
                break
