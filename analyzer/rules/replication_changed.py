from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, several_ranks
from ranktrace._analyzer.check.baseline.invariants import split_ranks
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


@baseline_rule(
    "replication-changed",
    Category.REPLICA,
    needs=[several_ranks],
    explained_by=[
        "replica",
        "sync",
        "collective",
        "same-data-on-all-ranks",
        "synchronisation-changed",
        "collectives-changed",
        "randomness-changed",
        "inputs-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Weights or buffers that are equal across ranks in the good run differ, or the reverse.

    No framework has to declare them: the good run shows which are replicas.

    **Why it matters.** Replicas that start or move apart are different models, of which one is
    saved. Shards or experts that are equal hold the same thing several times.

    **Fix.** Broadcast or seed what is replicated, reduce what updates it, and initialise each shard
    from a seed of its own.

    **Not reported.** Tensors that are equal in only some steps of the good run.
    """
    splits = list(split_ranks(pair, _values))
    for is_apart in (True, False):
        found = [each for each in splits if each.is_apart == is_apart]
        if names := names_of(each.fact for each in found):
            step, many = min(each.step for each in found), len(names) > 1
            yield Change(
                topic=f"apart {is_apart}",
                step=step,
                ranks=tuple(pair.runs.run.ranks),
                tensors=names,
                message=f"{some_of(names)} {'are' if many else 'is'} "
                f"{'not ' * is_apart}the same on the ranks that hold {'them' if many else 'it'}. "
                f"In the good run {'they are' if many else 'it is'}{' not' * (not is_apart)}.",
                sites=pair.landmarks(step, Kind.FORWARD, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
                remedy="Start them equal, and give each the same update."
                if is_apart
                else "Give each rank's part a seed of its own, and broadcast only replicas.",
            )


def _values(side: MatchedRank, step: Step) -> dict[TensorKey, int]:
    """The last that the step has read of each."""
    values: dict[TensorKey, int] = {}
    for event in [*step.training_forwards, *step.of_kind(Kind.OPTIMIZER_STEP)]:
        for role in (Role.WEIGHT, Role.BUFFER, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER):
            values |= side.column(event, role, "hash")
    return values
