"""Reports gradients that survive their update, or that another optimizer's backward left."""

from collections.abc import Iterator
from itertools import islice

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.gradient_reuse import (
    LeftoverGradients,
    StaleGradients,
    first_stale_gradients,
    leftover_gradients,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind

# A leftover that occurs once may be the boundary between two stages of training.
_MIN_LEFTOVERS = 2


@rule(
    "gradients-not-cleared",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.backward],
    silence_needs=[needs.gradient_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A backward pass adds to a gradient that an update has already applied.

    **Why it matters.** Every update then applies the sum of all gradients so far. The loss often
    falls at first, and training then becomes unstable. It is `info` where the leftover comes
    from a backward that fed another optimizer, as a generator's does in its critic.

    ```python
    loss.backward()
    optimizer.step()  # and no zero_grad()
    ```

    **Fix.** Call `optimizer.zero_grad()` once for each update.

    **Not reported.** Gradients that are cleared in any other way, since values decide and not
    calls, an optimizer that accumulates by itself, and a GAN's spill that is cleared before it is
    used.
    """
    if stale := first_stale_gradients(rank):
        yield _applied_again(rank, stale)
        return
    leftovers = list(islice(leftover_gradients(rank), _MIN_LEFTOVERS))
    if len(leftovers) == _MIN_LEFTOVERS:
        yield _left_behind(rank, leftovers[0])


def _applied_again(rank: Rank, stale: StaleGradients) -> Fault:
    names = names_of(stale.parameters)
    update_call = stale.update.call if stale.update else None
    return Fault(
        step=(update_call or stale.backward).step,
        ranks=[rank.number],
        tensors=names,
        message=f"This backward adds to the gradients of {some_of(names)} that the last update "
        "has already applied.",
        sites=site(stale.backward) + site(update_call, "applies them again"),
        remedy=_remedy(rank, stale),
    )


def _remedy(rank: Rank, stale: StaleGradients) -> str:
    if rank.of_kind(Kind.PARALLEL_GROUPS):
        return "Call zero_grad_buffer() on their model too: zero_grad() does not clear main_grad."
    if stale.update is None:
        return "Call zero_grad() on their model after each update."
    zero_grad = rank.steps[stale.backward.step].last_before(stale.backward, Kind.ZERO_GRAD)
    if zero_grad is None:
        return "Call zero_grad() on their optimizer after each update."
    return (
        f"The zero_grad() of {zero_grad.subject} before this backward does not reach them. Call "
        "it on the optimizer that holds them."
    )


def _left_behind(rank: Rank, leftover: LeftoverGradients) -> Fault:
    names = names_of(leftover.parameters)
    return Fault(
        step=leftover.update.step,
        ranks=[rank.number],
        tensors=names,
        message=f"This backward adds to the gradients of {some_of(names)} that a backward for "
        "another optimizer left behind.",
        sites=site(leftover.backward)
        + site(leftover.left_by, "leaves them")
        + site(leftover.update.call, "applies both"),
        remedy="Call zero_grad() on their optimizer just before this backward.",
        severity=Severity.INFO,
    )
