"""Finds updates of a distributed optimizer whose gradients no collective has averaged.

Each rank then updates its shard from its own batch, and gathers the others' shards. So the replicas
stay equal, and no comparison between them shows it.
"""

from ranktrace._analyzer.distributed.collectives import REDUCING, carries_tensors
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind

# Whether gradients are reduced is a matter of configuration, which the first steps show.
_STEPS_SEARCHED = 8


@rank_summary
def first_unreduced_step(rank: Rank) -> int | None:
    """Return the first step in which a rank of Megatron applies shards of its own gradient."""
    declarations = rank.of_kind(Kind.PARALLEL_GROUPS)
    if not declarations or len(declarations[0].details["data"]) < 2:
        return None
    data_ranks = set(declarations[0].details["data"])
    for step in rank.steps[:_STEPS_SEARCHED]:
        if _applies_shards(step) and not _reduces_among(rank, step, data_ranks):
            return step.number
    return None


def _applies_shards(step: Step) -> bool:
    """Whole gradients have replicas, with which they are compared."""
    for update in step.updates:
        if any(digest.contents.has_shards for digest in update.applied):
            return bool(step.of_kind(Kind.BACKWARD))
    return False


def _reduces_among(rank: Rank, step: Step, ranks: set[int]) -> bool:
    for call in step.of_kind(Kind.COLLECTIVE):
        # To accumulate in float32, Megatron exchanges a flat buffer and adds up the parts itself.
        is_flat = len(call.details.get("shape", ())) == 1
        may_reduce = call.subject in REDUCING or (call.subject == "all_to_all" and is_flat)
        if (
            may_reduce
            and carries_tensors(call)
            and len(ranks.intersection(rank.group_of(call))) > 1
        ):
            return True
    return False
