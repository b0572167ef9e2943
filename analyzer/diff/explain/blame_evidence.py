"""What one rank's trace says about the first divergence. Any worker can take it down."""

from collections.abc import Hashable
from typing import NamedTuple

from ranktrace._analyzer.compare.unsharded import WholeFingerprint, as_read, gap
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_READ_BEFORE: dict[str, tuple[Role, ...]] = {
    Role.WEIGHT: (Role.UPDATED_WEIGHT,),
    Role.BUFFER: (Role.UPDATED_BUFFER, Role.BUFFER),
    Role.UPDATED_BUFFER: (Role.BUFFER,),
    Role.APPLIED_GRADIENT: (Role.GRADIENT,),
}


class Testimony(NamedTuple):
    value: Hashable
    tensor: RecordedTensor | None = None
    seen_before: frozenset[int] = frozenset()  # its last hash, and those of collectives since
    sent: frozenset[int] = frozenset()
    contribution: RecordedTensor | None = None  # to the sum that the tensor should be
    move: tuple[float, WholeFingerprint] | None = None  # how far its update took it, and where


def testify(role: str, name: str, rank: Rank, event: Event) -> Testimony:
    value = _value(role, name, event)
    if (tensor := named(event, role, name)) is None:
        return Testimony(value)
    if role == Role.UPDATED_WEIGHT:
        return Testimony(value, tensor, move=_move(rank, event, name))
    seen, sent = _seen_before(rank, event, role, name), event.column(Role.SENT, "hash").values()
    contribution = _contribution(rank, event, role, name)
    return Testimony(value, tensor, frozenset(seen), frozenset(sent), contribution)


def named(event: Event, role: str, name: str) -> RecordedTensor | None:
    return next((t for (_, each), t in event.tensors(role).items() if each == name), None)


def _value(role: str, name: str, event: Event) -> Hashable:
    if not role:
        return event.subject
    if role == Role.HYPERPARAMETER:
        key = name.rpartition(".")[2]
        return repr([group.get(key) for group in event.details["groups"]])
    hashes = tuple(each for (_, n), each in event.column(role, "hash").items() if n == name)
    has_detail = all(reading.has_detail for reading in event.readings_of(role))
    return (hashes if has_detail else event.rollups(role)) or None


def _seen_before(rank: Rank, event: Event, role: str, name: str) -> set[int]:
    earlier = _READ_BEFORE.get(role, ())
    seen: set[int] = set()
    events = [
        e for step in rank.steps[max(event.step - 1, 0) : event.step + 1] for e in step.events
    ]
    for other in (each for each in reversed(events) if each.seq < event.seq and earlier):
        seen.update(other.column(Role.RECEIVED, "hash").values())
        if tensor := next(filter(None, (named(other, each, name) for each in earlier)), None):
            return seen | {tensor.hash}
    return seen


def _contribution(rank: Rank, event: Event, role: str, name: str) -> RecordedTensor | None:
    if role == Role.RECEIVED:
        return named(event, Role.SENT, name)
    backward = rank.steps[event.step].last_before(event, Kind.BACKWARD)
    is_gradient = role in (Role.APPLIED_GRADIENT, Role.GRADIENT)
    source = event if event.kind == Kind.BACKWARD else backward
    return named(source, Role.LOCAL_GRADIENT, name) if source and is_gradient else None


def _move(rank: Rank, update: Event, name: str) -> tuple[float, WholeFingerprint] | None:
    forwards = rank.steps[update.step].training_forwards
    found = (as_read(rank, each, Role.WEIGHT).get(name) for each in forwards)
    if (before := next(filter(None, found), None)) is None:
        return None
    after = as_read(rank, update, Role.UPDATED_WEIGHT)[name]
    return gap(before, after).size, after.fingerprint
