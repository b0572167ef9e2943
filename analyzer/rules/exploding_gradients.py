import statistics
from collections.abc import Iterator

from .. import needs
from ..events import names_of
from ..finding import Category, Fault, Severity, site
from ..outliers import against_the_recent, is_outlier
from ..rank import Rank
from ..rule import one_for_all_shards, rank_by_rank, rule
from ..words import some_of

_FACTOR = 100


@rule(
    "exploding-gradients",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.optimizer],
    explained_by=["gradients-not-cleared"],
)
@one_for_all_shards
@rank_by_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The applied gradient grows to a hundred times its usual norm.

    **Why it matters.** It often comes a few steps before the first NaN, and it fills Adam's second
    moment so that later updates are too small.

    **Fix.** Clip the gradients, lower the learning rate, or warm it up for longer.

    **Not reported.** The first steps, and gradients that clipping has tamed.
    """
    for step, norm, recent in against_the_recent(rank, "gradient_norm"):
        if is_outlier(norm, recent, _FACTOR):
            update = rank.steps[step].updates[-1]
            norms = update.gradients("norm")
            largest = names_of(sorted(norms, key=norms.__getitem__)[-1:])
            yield Fault(
                step=step,
                ranks=[rank.number],
                tensors=largest,
                message=f"The gradient's norm is over {_FACTOR} times its usual level, and "
                f"largest in {some_of(largest)}.",
                sites=site(update.call),
                consequence=f"On rank {rank.number} it is {norm:.3g}, after about "
                f"{statistics.median(recent):.3g}.",
                remedy="Clip the gradients, or lower the learning rate.",
            )
            break
