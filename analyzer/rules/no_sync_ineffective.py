from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.distributed.ddp.backward_passes import (
    DdpBackward,
    ddp_backwards,
    wrapped_models,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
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
    for model in wrapped_models(rank) if rank.of_kind(Kind.NO_SYNC) else ():
        held_back = [each for each in ddp_backwards(rank, model) if each.no_sync]
        if synced := [each for each in held_back if _was_synchronised(each)]:
            first = synced[0]
            forward = next(call for call in first.wrapper_calls if call.details["sync"])
            all_reduces = sum(len(each.all_reduces) for each in synced)
            yield Fault(
                step=first.backward.step,
                ranks=[rank.number],
                message="no_sync() encloses the backward pass but not its forward pass, "
                "so the gradients were synchronised anyway.",
                sites=[
                    *site(forward, "DDP decides here"),
                    *site(first.no_sync, "too late"),
                    *site(first.backward, "all-reduces"),
                ],
                consequence=f"As a result {len(synced)} of "
                f"{counted(len(held_back), 'backward pass')} under no_sync() communicated, "
                f"in {counted(all_reduces, 'all-reduce')}.",
                remedy="Move the forward pass into the no_sync() block.",
            )


def _was_synchronised(backward: DdpBackward) -> bool:
    return bool(backward.all_reduces) and any(c.details["sync"] for c in backward.wrapper_calls)
