from collections.abc import Iterator

from ..finding import Category, Fault, Severity, site
from ..rule import ddp, rule, two_replicas
from ..run import Run
from ..unsynchronised import Cause, unsynchronised
from ..words import some_of


@rule("gradients-differ", Category.SYNC, Severity.ERROR, needs=[ddp, two_replicas])
def check(run: Run) -> Iterator[Fault]:
    """Replicas under DistributedDataParallel apply different gradients, for some other reason.

    **Why it matters.** DDP never synchronises weights after its construction. It relies on every
    rank applying the same gradient, so one unequal update parts the replicas for good.

    ```python
    loss.backward()
    for parameter in model.parameters():
        parameter.grad /= tokens_on_this_rank
    optimizer.step()
    ```

    **Fix.** Between backward and update, use only values that all ranks share. If backward itself
    left the gradients unequal, look for parameters that got no gradient.

    **Not reported.** Earlier micro-batches, communication hooks, and optimizers that reduce the
    gradients themselves.
    """
    for found in unsynchronised(run, Cause.CHANGED_AFTERWARDS, Cause.OTHER):
        names, backward = some_of(found.tensors), found.culprit.backward
        update = found.moment.sightings[found.rank.number].event
        if found.cause is Cause.CHANGED_AFTERWARDS:
            message = f"Backward averaged the gradients of {names}, but they differ at the update."
            remedy = (
                "Between these two lines, change gradients only by values that all ranks share."
            )
            sites = site(update, "they differ here") + site(backward, "they were equal here")
        else:
            message = f"Backward did not average the gradients of {names}."
            remedy = (
                "Use every trainable parameter inside the wrapper's forward pass and in the loss, "
                "or pass find_unused_parameters=True."
            )
            sites = site(backward) + site(found.culprit.wrap, "the wrapper")
        yield Fault(
            step=found.step,
            ranks=found.ranks,
            blame=found.moment.minority(),
            tensors=found.tensors,
            message=message,
            sites=sites,
            consequence=found.consequence,
            remedy=remedy,
        )
