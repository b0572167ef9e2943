"""Compares the collectives that synchronise gradients, and their results, with a good run's."""

from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import (
    Change,
    ChangeEvidence,
    baseline_rule,
    several_ranks,
)
from ranktrace._analyzer.check.baseline.collectives import changed_collectives
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.vocabulary import Kind


@baseline_rule(
    "synchronisation-changed",
    Category.SYNC,
    needs=[several_ranks],
    explained_by=["sync", "replica", "collective", "shards-scaled-differently", "calls-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Gradients, or what they are made from, are combined across ranks otherwise than before.

    A reduction between the forward pass and the update, or any collective from backward on, is new,
    gone, or among other ranks.
    With the same seed and data, any other result from the same local gradients counts.

    **Why it matters.** Ranks that skip the reduction of a gradient or of its norm each take their
    own step. If it is that of a count of tokens or of batch statistics, the replicas still agree,
    on something else than one process would compute.

    ```python
    loss = total / count  # the good run has dist.all_reduce(count) before this
    ```

    **Fix.** Compare `trace show --step N` of both runs.

    **Not reported.** Other sizes and numbers of buckets, barriers, and sends between stages.
    """
    yield from changed_collectives(pair, synchronising=True)
    if divergence := pair.divergence_at(DivergenceStage.REDUCED, DivergenceStage.COMBINED):
        step = pair.current.rank.steps[divergence.event.step]
        reduction = step.last_before(divergence.event, Kind.COLLECTIVE)
        yield Change(
            topic="result",
            step=step.number,
            tensors=divergence.tensor_names,
            message="Each rank's own gradients are the same as in the good run, but once reduced "
            f"they differ by {percent(divergence.joint_distance, estimate=True)}, most in "
            f"{some_of(divergence.tensor_names)}.",
            sites=site(reduction) + site(divergence.event) + pair.first_site(Kind.DDP_WRAP),
            remedy="Look at the communication hook, the group, and any division by its size.",
            evidence=ChangeEvidence.RESULT,
        )
