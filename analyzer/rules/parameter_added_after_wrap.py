from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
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
    for found in unsynced_gradients(run, UnsyncedCause.UNKNOWN_PARAMETER):
        change = next(iter(found.changes(found.tensors, "added", "unfrozen")), None)
        verb = change.details["change"] if change else "added or unfrozen"
        was, its = (
            ("was", "its gradient") if len(found.tensors) == 1 else ("were", "their gradients")
        )
        callers = [Site(frame, "called from here") for frame in change.stack[1:2]] if change else []
        yield Fault(
            step=found.step,
            ranks=found.ranks,
            tensors=found.tensors,
            message=f"{some_of(found.tensors)} {was} {verb} after the wrap in "
            f"DistributedDataParallel, which therefore never averages {its}.",
            sites=[
                *site(change, f"{verb} here"),
                *callers,
                *site(found.culprit.wrap, "wrapped here"),
            ],
            consequence=found.consequence,
            remedy="Make this change before wrapping, or wrap the model again afterwards.",
        )
