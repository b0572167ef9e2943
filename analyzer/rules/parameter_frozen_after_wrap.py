"""Finds gradients that DDP never averaged because it waits for those of frozen parameters."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.words import some_of


@rule(
    "parameter-frozen-after-wrap",
    Category.SYNC,
    Severity.ERROR,
    needs=[needs.ddp, needs.two_replicas],
)
def check(run: Run) -> Iterator[Fault]:
    """A parameter is frozen after the model was wrapped in DistributedDataParallel.

    **Why it matters.** DDP reduces gradients in buckets, and starts a bucket only when all its
    gradients have arrived. The frozen one never does, so the parameters that share its bucket or
    follow it keep their local gradients. DDP raises an error only at the next forward pass.

    ```python
    ddp = DistributedDataParallel(model)
    model.encoder.requires_grad_(False)
    ```

    **Fix.** Freeze before wrapping, or wrap the model again.

    **Not reported.** Freezing under `find_unused_parameters=True`, or for a pass whose gradients
    are not applied, as with a GAN's discriminator.
    """
    for unsynced in unsynced_gradients(run, UnsyncedCause.FROZEN_PARAMETER):
        frozen = unsynced.culprit.wrapper_calls[-1].details["frozen"]
        was = "was" if len(frozen) == 1 else "were"
        yield Fault(
            step=unsynced.step,
            ranks=unsynced.ranks,
            tensors=unsynced.tensors,
            message=f"{some_of(frozen)} {was} frozen after the wrap in DistributedDataParallel, "
            "which now waits for gradients that never come and does not average the others.",
            sites=[
                *site_of_first(unsynced.changes(frozen, "frozen"), "frozen here"),
                *site(unsynced.culprit.wrap, "wrapped here"),
                *site(unsynced.culprit.backward, "not averaged"),
            ],
            consequence=unsynced.consequence,
            remedy="Freeze before wrapping, or wrap the model again afterwards.",
        )
