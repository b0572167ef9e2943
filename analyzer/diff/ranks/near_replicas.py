"""Finds undeclared replicas that a flipped bit parted before they were ever seen equal.

Where no framework declares replicas, they are inferred from equal values, and so a flip in step 0
would hide them. But shards never have the same weights and gradients in all but one element.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import compare_tensors
from ranktrace._analyzer.compare.divergence import (
    ComparisonSite,
    Divergence,
    Observation,
    RankEvent,
)
from ranktrace._analyzer.compare.unsharded import (
    UnshardedFingerprint,
    local_tensors,
    single_element_change,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Role

# The undeclared weights and applied gradients of a rank's first step, by role and name.
FirstStepTensors = dict[str, dict[str, UnshardedFingerprint]]


class SingleElementChange(NamedTuple):
    """A parameter whose weight or gradient differs in one element, while the other is equal."""

    name: str
    role: str


def compare_near_replicas(
    ranks: Mapping[int, Rank], known: Iterable[Divergence]
) -> Iterator[Observation]:
    """Yield the first such flip, unless a `known` divergence covers its role in step 0."""
    calls = {number: _first_calls(rank) for number, rank in ranks.items()}
    trained = [number for number in calls if calls[number]]
    if len(trained) < 2:
        return
    lowest, *others = trained
    ours = first_step_tensors(ranks[lowest])
    if not all(ours.values()):
        return
    known_roles = {divergence.role for divergence in known if divergence.step == 0}
    for number in others:
        for name, role in single_element_changes(ours, first_step_tensors(ranks[number])):
            if role in known_roles:
                continue
            peers = {peer: calls[peer][role] for peer in trained}
            a = local_tensors(ranks[lowest], peers[lowest], role)[name].first_shard.tensor
            b = local_tensors(ranks[number], peers[number], role)[name].first_shard.tensor
            other = RankEvent(ranks[number], peers[number])
            site = ComparisonSite(lowest, peers[lowest], other, peers)
            yield from site.observe_tensors(role, compare_tensors({name: a}, {name: b}))
            return


def first_step_tensors(rank: Rank) -> FirstStepTensors:
    """Return a rank's first undeclared weights and gradients. Empty if step 0 has no update."""
    found: FirstStepTensors = {}
    for role, call in _first_calls(rank).items():
        found[role] = {}
        for name, tensor in local_tensors(rank, call, role).items():
            if not tensor.first_shard.is_declared:
                found[role][name] = tensor.fingerprint
    return found


def single_element_changes(
    ours: FirstStepTensors, theirs: FirstStepTensors
) -> Iterator[SingleElementChange]:
    """Yield the parameters in whose first step two ranks differ by just one element."""
    for name, gradient in ours[Role.APPLIED_GRADIENT].items():
        is_everywhere = all(name in tensors for tensors in (*ours.values(), *theirs.values()))
        if not is_everywhere or not gradient.norm:
            continue
        roles = [role for role in ours if ours[role][name].hashes != theirs[role][name].hashes]
        if len(roles) == 1 and single_element_change(ours[roles[0]][name], theirs[roles[0]][name]):
            yield SingleElementChange(name, roles[0])


def _first_calls(rank: Rank) -> dict[str, Event]:
    """Return the calls that read the weights and the gradients in step 0, if it has both."""
    step = rank.steps[0]
    forwards = step.training_forwards
    for update in step.updates:
        if forwards and update.inner_steps:
            return {Role.WEIGHT: forwards[0], Role.APPLIED_GRADIENT: update.inner_steps[0]}
    return {}
