"""Gathers one rank's evidence for deciding which rank caused a divergence.

It needs only that rank's trace, so workers can compute it for the ranks of a large run.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ranktrace._analyzer.compare.divergence import CALL
from ranktrace._analyzer.compare.unsharded import UnshardedFingerprint, local_tensors, tensor_gap
from ranktrace._analyzer.distributed.collectives import collective_signature
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Under which roles the tensor of each role was read the time before.
_PREVIOUS_ROLES: dict[str, tuple[Role, ...]] = {
    Role.WEIGHT: (Role.UPDATED_WEIGHT,),
    Role.BUFFER: (Role.UPDATED_BUFFER, Role.BUFFER),
    Role.UPDATED_BUFFER: (Role.BUFFER,),
    Role.APPLIED_GRADIENT: (Role.GRADIENT,),
}


class WeightMove(NamedTuple):
    """What one update did to a weight."""

    size: float
    result: UnshardedFingerprint


class BlameEvidence(NamedTuple):
    """What one rank had at a divergence. All but `value` is only for a differing tensor."""

    value: Hashable  # equal on the ranks that agree; None if this one read nothing
    tensor: RecordedTensor | None = None
    earlier_hashes: frozenset[int] = frozenset()  # its previous one, and of collectives since then
    sent_hashes: frozenset[int] = frozenset()
    summand: RecordedTensor | None = None  # this rank's term of the sum that the tensor should be
    move: WeightMove | None = None


def gather_evidence(role: str, name: str, rank: Rank, event: Event) -> BlameEvidence:
    """Return a rank's evidence about the named value, which it read at `event`."""
    value = _comparable_value(role, name, event)
    tensor = find_tensor(event, role, name)
    if tensor is None:
        return BlameEvidence(value)
    if role == Role.UPDATED_WEIGHT:
        return BlameEvidence(value, tensor, move=_weight_move(rank, event, name))
    return BlameEvidence(
        value,
        tensor,
        earlier_hashes=frozenset(_earlier_hashes(rank, event, role, name)),
        sent_hashes=frozenset(event.column(Role.SENT, "hash").values()),
        summand=_summand(rank, event, role, name),
    )


def find_tensor(event: Event, role: str, name: str) -> RecordedTensor | None:
    """Return the first tensor of this role and name that a call read, of whichever model."""
    for (_, tensor_name), tensor in event.tensors(role).items():
        if tensor_name == name:
            return tensor
    return None


def _comparable_value(role: str, name: str, event: Event) -> Hashable:
    if role == CALL:
        return collective_signature(event) if event.kind == Kind.COLLECTIVE else event.subject
    if role == Role.HYPERPARAMETER:
        key = name.rpartition(".")[2]
        return repr([group.get(key) for group in event.details["groups"]])
    if not all(reading.has_detail for reading in event.readings_of(role)):
        return event.rollups(role)
    hashes = event.column(role, "hash")
    return tuple(hashes[key] for key in hashes if key[1] == name) or None


def _earlier_hashes(rank: Rank, event: Event, role: str, name: str) -> set[int]:
    """Return the tensor's previous hash, and those of all that collectives have delivered since.

    It looks back through this step and the one before.
    """
    hashes: set[int] = set()
    if role not in _PREVIOUS_ROLES:
        return hashes
    recent: list[Event] = []
    for step in rank.steps[max(event.step - 1, 0) : event.step + 1]:
        recent += [each for each in step.events if each.seq < event.seq]
    for earlier in reversed(recent):
        hashes.update(earlier.column(Role.RECEIVED, "hash").values())
        for previous_role in _PREVIOUS_ROLES[role]:
            if previous := find_tensor(earlier, previous_role, name):
                return hashes | {previous.hash}
    return hashes


def _summand(rank: Rank, event: Event, role: str, name: str) -> RecordedTensor | None:
    if role == Role.RECEIVED:
        return find_tensor(event, Role.SENT, name)
    if role not in (Role.APPLIED_GRADIENT, Role.GRADIENT):
        return None
    if event.kind == Kind.BACKWARD:
        return find_tensor(event, Role.LOCAL_GRADIENT, name)
    backward = rank.steps[event.step].last_before(event, Kind.BACKWARD)
    return find_tensor(backward, Role.LOCAL_GRADIENT, name) if backward else None


def _weight_move(rank: Rank, update: Event, name: str) -> WeightMove | None:
    for forward in rank.steps[update.step].training_forwards:
        if before := local_tensors(rank, forward, Role.WEIGHT).get(name):
            after = local_tensors(rank, update, Role.UPDATED_WEIGHT)[name]
            return WeightMove(tensor_gap(before, after).size, after.fingerprint)
    return None
