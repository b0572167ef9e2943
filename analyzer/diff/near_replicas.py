"""Replicas that nothing declares, and that a flipped bit parts before they were ever seen equal."""

from collections.abc import Mapping

from tracer.format.vocabulary import Role

from ..differences import difference
from ..events import Event
from ..rank import Rank
from .closer import lone_change
from .comparison import Comparison, Place
from .wholes import Whole, as_read

_ROLES = (Role.WEIGHT, Role.APPLIED_GRADIENT)


def compare_near_replicas(comparison: Comparison, ranks: Mapping[int, Rank]) -> None:
    """Their first weights and gradients are the same but for one element, which no shards are."""
    calls = {number: found for number, rank in ranks.items() if (found := _first_calls(rank))}
    if len(calls) < 2:
        return
    a, *others = calls
    ours = _undeclared(ranks[a], calls[a])
    known = {(each.step, each.role) for each in comparison.divergences}
    for b in others if all(ours) else ():
        theirs = _undeclared(ranks[b], calls[b])
        for name in (name for name in ours[1] if all(name in each for each in (*ours, *theirs))):
            pairs = [(x[name], y[name]) for x, y in zip(ours, theirs, strict=True)]
            differs = [x.hashes != y.hashes for x, y in pairs]
            if sum(differs) == 1 and ours[1][name].norm:
                index = differs.index(True)
                if lone_change(*pairs[index]) and (0, _ROLES[index]) not in known:
                    tensors = difference(*({name: w.pieces[0].tensor} for w in pairs[index]))
                    peers = {number: each[index] for number, each in calls.items()}
                    with comparison.against(Place(ranks[b], peers[b]), peers):
                        comparison.add_tensors(a, peers[a], _ROLES[index], tensors)
                    return


def _first_calls(rank: Rank) -> tuple[Event, Event] | None:
    step = rank.steps[0]
    updates = [call for update in step.updates for call in update.real_steps]
    return (step.training_forwards[0], updates[0]) if updates and step.training_forwards else None


def _undeclared(rank: Rank, calls: tuple[Event, Event]) -> list[dict[str, Whole]]:
    found = (as_read(rank, call, role) for call, role in zip(calls, _ROLES, strict=True))
    return [{name: w for name, w in each.items() if not w.pieces[0].is_declared} for each in found]
