"""Compares which weights and buffers are equal across ranks with a good run."""

from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, several_ranks
from ranktrace._analyzer.check.baseline.invariants import AgreementChange, changed_rank_agreement
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_STATE_ROLES = (Role.WEIGHT, Role.BUFFER, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER)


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
    changes = list(changed_rank_agreement(pair, _latest_hashes))
    if now_different := [change for change in changes if change.now_differs]:
        yield _report(pair, now_different, now_differ=True)
    if now_equal := [change for change in changes if not change.now_differs]:
        yield _report(pair, now_equal, now_differ=False)


def _latest_hashes(matched: MatchedRank, step: Step) -> dict[TensorKey, int]:
    """Return the hash of each weight and buffer, as a step last read it."""
    hashes: dict[TensorKey, int] = {}
    for event in step.training_forwards + step.of_kind(Kind.OPTIMIZER_STEP):
        for role in _STATE_ROLES:
            hashes |= matched.column(event, role, "hash")
    return hashes


def _report(
    pair: RankPair, changes: list[AgreementChange[TensorKey]], *, now_differ: bool
) -> Change:
    names = names_of(change.subject for change in changes)
    step = min(change.step for change in changes)
    they, are, them = ("they", "are", "them") if len(names) > 1 else ("it", "is", "it")
    if now_differ:
        message = (
            f"{some_of(names)} {are} not the same on the ranks that hold {them}. In the good run "
            f"{they} {are}."
        )
        remedy = "Start them equal, and give each the same update."
    else:
        message = (
            f"{some_of(names)} {are} the same on the ranks that hold {them}. In the good run "
            f"{they} {are} not."
        )
        remedy = "Give each rank's part a seed of its own, and broadcast only replicas."
    return Change(
        topic=f"apart {now_differ}",
        step=step,
        ranks=pair.all_ranks,
        tensors=names,
        message=message,
        sites=pair.call_sites(step, Kind.FORWARD, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
        remedy=remedy,
    )
