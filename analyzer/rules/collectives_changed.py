from collections.abc import Iterator

from ..baseline.change import Change, rule_against, several_ranks
from ..baseline.pair import Pair
from ..baseline.traffic import changed_traffic
from ..finding import Category


@rule_against(
    "collectives-changed",
    Category.COLLECTIVE,
    needs=[several_ranks],
    explained_by=["sync", "replica", "collective", "synchronisation-changed"],
)
def check(pair: Pair) -> Iterator[Change]:
    """A collective of the forward pass, the loss or the loop is gone, or is new.

    **Why it matters.** A count of tokens, batch statistics, negatives or a metric that are not
    combined are each rank's own. The gradients are still averaged, so the replicas agree, on
    something else than one process would compute.

    ```python
    loss = total / count  # the good run has dist.all_reduce(count) before this
    ```

    **Fix.** Bring the collective back.

    **Not reported.** Other sizes and counts, barriers, and what comes once in a while, unless the
    runs have the same length. A new collective of a few numbers for the log is `info`.
    """
    yield from changed_traffic(pair, of_gradients=False)
