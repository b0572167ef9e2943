"""Finds backward passes under DDP's `no_sync()` that all-reduce their gradients anyway."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.distributed.ddp.backward_passes import (
    DdpBackward,
    ddp_backwards,
    wrapped_models,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind


@rule("no-sync-ineffective", Category.SYNC, Severity.WARNING, needs=[needs.ddp])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """`no_sync()` encloses the backward pass but not its forward pass, so it has no effect.

    **Why it matters.** DDP decides in the forward pass whether to synchronise. The weights stay
    right, but every micro-batch pays for an all-reduce, and code that expects local gradients
    gets averaged ones.

    ```python
    loss = ddp(x)
    with ddp.no_sync():
        loss.backward()
    ```

    **Fix.** Move the forward pass into the `with` block.

    **Not reported.** Accumulation without `no_sync()`, and collectives of other models or groups.
    """
    if not rank.of_kind(Kind.NO_SYNC):
        return
    for model in wrapped_models(rank):
        under_no_sync = [backward for backward in ddp_backwards(rank, model) if backward.no_sync]
        synced = [each for each in under_no_sync if each.all_reduces and _syncing_forwards(each)]
        if not synced:
            continue
        first = synced[0]
        all_reduces = sum(len(backward.all_reduces) for backward in synced)
        yield Fault(
            step=first.backward.step,
            ranks=[rank.number],
            message="no_sync() encloses the backward pass but not its forward pass, "
            "so the gradients were synchronised anyway.",
            sites=[
                *site_of_first(_syncing_forwards(first), "DDP decides here"),
                *site(first.no_sync, "too late"),
                *site(first.backward, "all-reduces"),
            ],
            consequence=f"As a result {len(synced)} of "
            f"{counted(len(under_no_sync), 'backward pass')} under no_sync() communicated, "
            f"in {counted(all_reduces, 'all-reduce')}.",
            remedy="Move the forward pass into the no_sync() block.",
        )


def _syncing_forwards(backward: DdpBackward) -> list[Event]:
    """Return the calls of the wrapper in which DDP decided to synchronise this backward pass."""
    return [call for call in backward.wrapper_calls if call.details["sync"]]
