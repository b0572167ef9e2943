"""Replicas that nothing declares, and that a flipped bit parts before they were ever seen equal."""

from collections.abc import Iterator, Mapping

from ranktrace._analyzer.compare.distance import compare_tensors
from ranktrace._analyzer.compare.unsharded import WholeFingerprint, as_read
from ranktrace._analyzer.diff.explain.first_tensor import lone_change
from ranktrace._analyzer.diff.result import DiffResult, RankEvent
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Role

_ROLES = (Role.WEIGHT, Role.APPLIED_GRADIENT)

FirstStepTensors = list[
    dict[str, WholeFingerprint]
]  # for each of those roles, what nothing declares


def compare_near_replicas(comparison: DiffResult, ranks: Mapping[int, Rank]) -> None:
    """Their first weights and gradients are the same but for one element, which no shards are."""
    calls = {number: found for number, rank in ranks.items() if (found := _first_calls(rank))}
    if len(calls) < 2:
        return
    a, *others = calls
    ours = first_step_tensors(ranks[a])
    known = {(each.step, each.role) for each in comparison.divergences}
    for b in others if all(ours) else ():
        for name, index in single_element_changes(ours, first_step_tensors(ranks[b])):
            if (0, role := _ROLES[index]) not in known:
                peers = {number: each[index] for number, each in calls.items()}
                wholes = (as_read(ranks[number], peers[number], role)[name] for number in (a, b))
                tensors = compare_tensors(*({name: whole.pieces[0].tensor} for whole in wholes))
                with comparison.against(RankEvent(ranks[b], peers[b]), peers):
                    comparison.add_tensors(a, peers[a], role, tensors)
                return


def first_step_tensors(rank: Rank) -> FirstStepTensors:
    """Empty if its first step has no update."""
    calls = _first_calls(rank) or ()
    found = (as_read(rank, call, role) for call, role in zip(calls, _ROLES, strict=False))
    return [
        {n: w.fingerprint for n, w in each.items() if not w.pieces[0].is_declared} for each in found
    ]


def single_element_changes(
    ours: FirstStepTensors, theirs: FirstStepTensors
) -> Iterator[tuple[str, int]]:
    """Each by its name, and by the place of its role."""
    for name in (name for name in ours[1] if all(name in each for each in (*ours, *theirs))):
        pairs = [(x[name], y[name]) for x, y in zip(ours, theirs, strict=True)]
        differs = [x.hashes != y.hashes for x, y in pairs]
        if sum(differs) == 1 and ours[1][name].norm and lone_change(*pairs[differs.index(True)]):
            yield name, differs.index(True)


def _first_calls(rank: Rank) -> tuple[Event, Event] | None:
    step = rank.steps[0]
    updates = [call for update in step.updates for call in update.inner_steps]
    return (step.training_forwards[0], updates[0]) if updates and step.training_forwards else None
