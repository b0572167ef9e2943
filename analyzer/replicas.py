"""Which ranks hold the same parameters, and the moments at which their values must agree."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tracer.format.reader import Reading, Tensor
from tracer.format.vocabulary import Kind, Role

from .collectives import POINT_TO_POINT
from .differences import Difference, between_readings, difference
from .events import Event
from .likeness import Signature, signatures
from .partners import odd_ones_out
from .rank import Rank
from .remembering import remembered
from .run import Run
from .steps import Ending

WEIGHT_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT)
# More than one, because some gradients start at zero, as LoRA's do.
_STEPS_TO_INFER_FROM = 5


class Replicas(NamedTuple):
    """Ranks that hold the same values for some or all parameters of a model."""

    model: str  # its shared name
    ranks: tuple[int, ...]
    inferred: frozenset[str] | None = None  # the parameters, where no framework declared them


class Sighting(NamedTuple):
    rank: Rank
    event: Event
    reading: Reading


@dataclass(eq=False)
class Moment:
    """The weights or the gradients of replicas, at the same point of training on each rank."""

    replicas: Replicas
    role: str
    sightings: dict[int, Sighting] = field(default_factory=dict)

    @property
    def first(self) -> Sighting:
        return next(iter(self.sightings.values()))

    @property
    def step(self) -> int:
        return max(sighting.event.step for sighting in self.sightings.values())

    @property
    def is_of_weights(self) -> bool:
        return self.role in WEIGHT_ROLES

    def tensors(self, rank: int) -> dict[str, Tensor]:
        tensors, wanted = self.sightings[rank].reading.tensors(), self.replicas.inferred
        return {name: each for name, each in tensors.items() if wanted is None or name in wanted}

    def between(self, a: int, b: int) -> Difference:
        ours, theirs = self.sightings[a].reading, self.sightings[b].reading
        if self.replicas.inferred is None:
            return between_readings(ours, theirs)
        if not (ours.has_detail and theirs.has_detail):  # the roll-up covers other tensors too
            return Difference({}, 0, 0.0)
        return difference(self.tensors(a), self.tensors(b))

    @cached_property
    def difference(self) -> Difference:
        """Between the lowest rank and the one furthest from it."""
        variants = {s.reading.rollup: rank for rank, s in self.sightings.items()}
        differences = [self.between(self.first.rank.number, rank) for rank in variants.values()]
        return max(differences, key=lambda each: each.size)

    def minority(self) -> list[int]:
        return odd_ones_out(
            {rank: tuple(t.hash for t in self.tensors(rank).values()) for rank in self.sightings}
        )


@remembered
def moments(run: Run) -> dict[Replicas, list[Moment]]:
    """In order of time. Only what at least two ranks show is a moment."""
    inferred = inferred_replicas(run)
    found: dict[Replicas, dict[Hashable, Moment]] = defaultdict(dict)
    for rank in run.ranks.values():
        clocks: dict[tuple[int, ...], _Clock] = {}
        repeats: Counter[Hashable] = Counter()
        for event, reading in _comparable_readings(rank):
            model = rank.shared_name(reading.owner)
            declared = [Replicas(model, reading.replicas)] if reading.replicas else None
            for replicas in declared or [
                each for each in inferred.get(model, ()) if rank.number in each.ranks
            ]:
                if replicas.ranks not in clocks:
                    clocks[replicas.ranks] = _Clock(rank, replicas.ranks)
                time = (reading.role, clocks[replicas.ranks].time(event, reading.role))
                repeats[replicas, time] += 1
                key = (time, repeats[replicas, time])
                moment = found[replicas].setdefault(key, Moment(replicas, reading.role))
                moment.sightings[rank.number] = Sighting(rank, event, reading)
    shared = {
        replicas: sorted((m for m in by_time.values() if len(m.sightings) > 1), key=_order)
        for replicas, by_time in found.items()
    }
    return {replicas: each for replicas, each in shared.items() if each}


def _order(moment: Moment) -> tuple[int, int, bool]:
    return moment.step, moment.first.event.position(moment.role), moment.is_of_weights


class _Clock:
    """Time as replicas share it: by their collectives, since under Join their steps drift apart."""

    def __init__(self, rank: Rank, ranks: tuple[int, ...]) -> None:
        members = set(ranks)
        includes: dict[str, bool] = {}
        self._ticks = []
        for event in rank.of_kind(Kind.COLLECTIVE):
            if (group := event.details["group"]) not in includes:
                includes[group] = members.issubset(rank.group_of(event))
            if includes[group] and event.subject not in POINT_TO_POINT:
                self._ticks.append(event)

    def time(self, event: Event, role: str) -> Hashable:
        if event.kind == Kind.EXIT:
            return Kind.EXIT
        ticks = bisect.bisect(self._ticks, event.position(role), key=lambda tick: tick.seq)
        return ticks, event.step - (self._ticks[ticks - 1].step if ticks else 0)


def _comparable_readings(rank: Rank) -> Iterator[tuple[Event, Reading]]:
    for step in rank.steps:
        # Later forwards of a step may see weights that are perturbed on purpose, as in SAM.
        seen: set[str] = set()
        has_backward = bool(step.of_kind(Kind.BACKWARD)) or not rank.of_kind(Kind.BACKWARD)
        for event in step.events:
            readings: Iterable[Reading] = ()
            if event.kind == Kind.FORWARD and event.details["grad"] and step.ending != Ending.TAIL:
                readings = [r for r in event.read_as(Role.WEIGHT) if r.owner not in seen]
                seen.update(reading.owner for reading in readings)
            elif event.kind == Kind.OPTIMIZER_STEP and event.succeeded:
                # Under Join, a rank that has run out of data still steps a sharded optimizer.
                applied = event.read_as(Role.APPLIED_GRADIENT) if has_backward else []
                readings = applied + event.read_as(Role.UPDATED_WEIGHT)
            elif event.kind == Kind.EXIT and rank.ended_well:
                readings = event.read_as(Role.WEIGHT)
            yield from ((event, reading) for reading in readings)
        # With no optimizer to read them, the gradients that count are the last backward's.
        if step.ending == Ending.BY_HAND or (step.ending == Ending.TAIL and rank.exit):
            for backward in step.of_kind(Kind.BACKWARD)[-1:]:
                yield from ((backward, reading) for reading in backward.read_as(Role.GRADIENT))


@remembered
def inferred_replicas(run: Run) -> dict[str, list[Replicas]]:
    """By model, for the parameters that no framework declares."""
    groups: dict[tuple[str, str, int], tuple[int, ...]] = {}
    for number in range(_STEPS_TO_INFER_FROM):
        holders: dict[Signature, set[int]] = defaultdict(set)
        for rank in run.ranks.values():
            for signature in signatures(rank, number):
                holders[signature].add(rank.number)
        for (model, name, *_), ranks in sorted(holders.items(), key=lambda item: -len(item[1])):
            for member in ranks if len(ranks) > 1 else ():
                groups.setdefault((model, name, member), tuple(sorted(ranks)))
    names: dict[tuple[str, tuple[int, ...]], set[str]] = defaultdict(set)
    for (model, name, _), members in groups.items():
        names[model, members].add(name)
    replicas: dict[str, list[Replicas]] = defaultdict(list)
    for (model, members), parameters in names.items():
        replicas[model].append(Replicas(model, members, frozenset(parameters)))
    return replicas
