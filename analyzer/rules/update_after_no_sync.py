"""Finds gradients that DDP never averaged because the last pass ran under `no_sync()`."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._tracer.format.vocabulary import Kind


@rule("update-after-no-sync", Category.SYNC, Severity.ERROR, needs=[needs.ddp, needs.two_replicas])
def check(run: Run) -> Iterator[Fault]:
    """The last forward pass before an update runs under `no_sync()`.

    **Why it matters.** `no_sync()` postpones the averaging to the next pass outside it. If the
    update comes first, each rank applies its local gradients and the replicas part for good.

    ```python
    with ddp.no_sync():
        ddp(x).backward()
    optimizer.step()
    ```

    **Fix.** Run the last micro-batch of every step outside `no_sync()`, its forward pass too.
    Mind the short step at the end of an epoch.

    **Not reported.** Local SGD, where the program averages the weights later.
    """
    for unsynced in unsynced_gradients(run, UnsyncedCause.NO_SYNC):
        forward = unsynced.culprit.wrapper_calls[-1]
        update = unsynced.point.by_rank[unsynced.rank.number].event
        yield Fault(
            step=unsynced.step,
            ranks=unsynced.ranks,
            tensors=unsynced.tensors,
            message="The last forward pass before the update ran under no_sync(), "
            "so each rank applied its own gradients.",
            sites=[
                *site(_no_sync_block_around(forward, unsynced.rank)),
                *site(forward, "the last forward pass"),
                *site(update, "the update"),
            ],
            consequence=unsynced.consequence,
            remedy="Run each step's last micro-batch outside no_sync(), forward and backward.",
        )


def _no_sync_block_around(forward: Event, rank: Rank) -> Event | None:
    # Stop at the first: going through all blocks would load every step of a large run.
    for block in rank.of_kind(Kind.NO_SYNC):
        if block.spans(forward):
            return block
    return None
