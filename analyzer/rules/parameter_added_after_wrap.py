"""Finds gradients that DDP never averaged because it does not know their parameters."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import call_chain, site
from ranktrace._analyzer.words import some_of


@rule(
    "parameter-added-after-wrap",
    Category.SYNC,
    Severity.ERROR,
    needs=[needs.ddp, needs.two_replicas],
)
def check(run: Run) -> Iterator[Fault]:
    """A parameter is added, replaced or unfrozen after the wrap in DistributedDataParallel.

    **Why it matters.** DDP averages the gradients of the parameters that were trainable when it
    was constructed, and no others. Every rank trains its own copy of a later one, with no error
    at any time.

    ```python
    ddp = DistributedDataParallel(model)
    model.add_adapter()
    ```

    **Fix.** Finish the model before wrapping it, or wrap it again after the change.

    **Not reported.** Parameters that DDP was told to ignore, and gradients that the program
    averages itself.
    """
    for unsynced in unsynced_gradients(run, UnsyncedCause.UNKNOWN_PARAMETER):
        names = unsynced.tensors
        verb = "added or unfrozen"
        sites = []
        if changes := unsynced.changes(names, "added", "unfrozen"):
            latest = changes[0]
            verb = latest.details["change"]
            sites = site(latest, f"{verb} here") + call_chain(latest.stack)[1:2]
        was, gradients = ("was", "its gradient") if len(names) == 1 else ("were", "their gradients")
        yield Fault(
            step=unsynced.step,
            ranks=unsynced.ranks,
            tensors=names,
            message=f"{some_of(names)} {was} {verb} after the wrap in "
            f"DistributedDataParallel, which therefore never averages {gradients}.",
            sites=sites + site(unsynced.culprit.wrap, "wrapped here"),
            consequence=unsynced.consequence,
            remedy="Make this change before wrapping, or wrap the model again afterwards.",
        )
