from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from ..baseline.change import Change, rule_against, several_ranks
from ..baseline.lockstep import Stage
from ..baseline.pair import Pair
from ..baseline.traffic import changed_traffic
from ..finding import Category, site
from ..words import percent, some_of


@rule_against(
    "synchronisation-changed",
    Category.SYNC,
    needs=[several_ranks],
    explained_by=["sync", "replica", "collective", "shards-scaled-differently"],
)
def check(pair: Pair) -> Iterator[Change]:
    """Gradients are combined across ranks in another way than in the good run.

    A collective during backward, or between it and the update, is new, gone, or among other ranks.
    With the same seed and data, any other result from the same local gradients counts.

    **Why it matters.** Ranks that skip the reduction of a gradient, of its norm or of an overflow
    flag each take their own step.

    **Fix.** Compare `trace show --step N` of both runs.

    **Not reported.** Other sizes and numbers of buckets, barriers, and sends between stages.
    """
    yield from changed_traffic(pair, of_gradients=True)
    if found := pair.parting_at(Stage.REDUCED):
        yield Change(
            topic="result",
            step=found.event.step,
            tensors=found.tensors,
            message="Each rank's own gradients are the same as in the good run, but after this "
            f"backward they differ by {percent(found.distance, estimate=True)}, most in "
            f"{some_of(found.tensors)}.",
            sites=site(found.event) + site(next(pair.ours.events(Kind.DDP_WRAP), None)),
            remedy="Look at the communication hook, the group, and any division by its size.",
            is_symptom=True,
        )
