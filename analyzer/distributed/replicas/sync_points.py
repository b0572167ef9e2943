"""Which ranks hold the same parameters, and the moments at which their values must agree."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.distance import (
    TensorDifferences,
    compare_readings,
    compare_tensors,
)
from ranktrace._analyzer.compare.weights import WEIGHT_ROLES, WeightReading, compare_weights
from ranktrace._analyzer.distributed.data_parallel import minority_ranks, opening_steps
from ranktrace._analyzer.distributed.replicas.inference import Likeness, likenesses
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.readings import ROLES, alike, repeats, sightings_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import Reading, RecordedTensor

# More than one, because some gradients start at zero, as LoRA's do.
STEPS_TO_INFER_FROM = 5


class ReplicaGroup(NamedTuple):
    """Ranks that hold the same values for some or all parameters of a model."""

    model: str  # its shared name
    ranks: tuple[int, ...]
    inferred: frozenset[str] | None = None  # the parameters, where no framework declared them


class ReplicaReading(NamedTuple):
    rank: Rank
    event: Event
    reading: Reading


class SyncPoint:
    """The weights or the gradients of replicas, at the same point of training on each rank.

    Its steps are read only for `sightings`, and for what needs those.
    """

    def __init__(self, run: Run, replicas: ReplicaGroup, rows: np.ndarray, step: int) -> None:
        """`rows` has one sighting of each rank."""
        self._run, self._rows = run, rows
        self.replicas, self.step = replicas, step
        self.role: str = ROLES[rows["role"].item(0)]

    @property
    def ranks(self) -> list[int]:
        return list(self._rows["rank"].tolist())

    @property
    def numbers(self) -> Iterator[tuple[int, int]]:
        """Each rank, and how many sightings of this role it had before."""
        return zip(self.ranks, self._rows["number"].tolist(), strict=True)

    @property
    def holder(self) -> tuple[Rank, str]:
        """The lowest rank, and its label of the model."""
        rank = self._run.ranks[self._rows["rank"].item(0)]
        return rank, sightings_of(rank).holders[self._rows["holder"].item(0)].owner

    @cached_property
    def by_rank(self) -> dict[int, ReplicaReading]:
        return {each.rank.number: each for each in map(self._sighting, self._rows)}

    @cached_property
    def first(self) -> ReplicaReading:
        return self._sighting(self._rows[0])

    @property
    def differs(self) -> bool:
        """Whether there is a `difference`, which the roll-ups mostly tell."""
        if self._agree_on("rollup"):
            return False
        return (self.replicas.inferred is None and self._agree_on("names")) or bool(self.difference)

    def differs_only_in(self, names: set[str]) -> bool:
        """True proves that `difference` has no other tensors, and costs far less."""
        if not names or not self._agree_on("names"):
            return False
        variants = {
            rollup: at for rollup, *at in self._rows[["rollup", "rank", "reading"]].tolist()
        }
        ours = self._digest(*self._rows[["rank", "reading"]].item(0))
        others = np.array([name not in names for _, name in ours.contents.keys], bool)
        digests = (self._digest(*at) for at in (variants.values() if others.any() else ()))
        return bool(len(others)) and all(
            each.contents.layouts == ours.contents.layouts
            and not (each.hashes != ours.hashes)[others].any()
            for each in digests
        )

    @property
    def has_equal_buffers(self) -> bool:
        return self._agree_on("buffers")

    @property
    def is_of_weights(self) -> bool:
        return self.role in WEIGHT_ROLES

    def tensors(self, rank: int) -> dict[str, RecordedTensor]:
        tensors, wanted = self.by_rank[rank].reading.tensors(), self.replicas.inferred
        return {name: each for name, each in tensors.items() if wanted is None or name in wanted}

    def between(self, a: int, b: int) -> TensorDifferences:
        ours, theirs = self.by_rank[a].reading, self.by_rank[b].reading
        inferred = self.replicas.inferred
        if inferred is not None and not (ours.has_detail and theirs.has_detail):
            return TensorDifferences({}, 0, 0.0)  # the roll-up covers other tensors too
        if self.is_of_weights:
            sides = WeightReading(*self.by_rank[a]), WeightReading(*self.by_rank[b])
            return compare_weights(*sides, only=inferred)
        if inferred is None:
            return compare_readings(ours, theirs)
        return compare_tensors(self.tensors(a), self.tensors(b))

    @cached_property
    def difference(self) -> TensorDifferences:
        """Between the lowest rank and the one furthest from it."""
        if self.replicas.inferred is None and self._agree_on("rollup"):
            return TensorDifferences({}, self._rows["count"].item(0), 0.0)
        variants = {s.reading.rollup: rank for rank, s in self.by_rank.items()}
        differences = [self.between(self.first.rank.number, rank) for rank in variants.values()]
        return max(differences, key=lambda each: each.size)

    def minority(self) -> list[int]:
        return minority_ranks(
            {rank: tuple(t.hash for t in self.tensors(rank).values()) for rank in self.by_rank}
        )

    def _agree_on(self, field: str) -> bool:
        return len(set(self._rows[field].tolist())) == 1

    def _digest(self, rank: int, reading: int) -> Digest:
        return self._run.ranks[rank].file.digests.of(reading)

    def _sighting(self, replica: np.void) -> ReplicaReading:
        number, step, seq, row, *_ = replica.item()
        event = self._run.ranks[number].event(step, seq)
        reading = next(each for each in event.readings if each.row == row)
        return ReplicaReading(self._run.ranks[number], event, reading)


@cached
def sync_points(run: Run) -> dict[ReplicaGroup, list[SyncPoint]]:
    """In order of time. Only what at least two ranks show is a moment."""
    found: dict[ReplicaGroup, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for rank in run.ranks.values() if len(run.ranks) > 1 else ():
        seen = sightings_of(rank)
        for replicas, holders in _holders(run, rank).items():
            is_whole = len(holders) == len(seen.holders)
            rows = seen.rows if is_whole else seen.rows[np.isin(seen.rows["holder"], holders)]
            times = np.array([rows["role"], *seen.times(rows, replicas.ranks)], "i4")
            found[replicas].append((rows, np.vstack([times, repeats(times)])))
    shared = {replicas: _shared(run, replicas, each) for replicas, each in found.items()}
    return {replicas: each for replicas, each in shared.items() if each}


def _holders(run: Run, rank: Rank) -> dict[ReplicaGroup, list[int]]:
    holders: dict[ReplicaGroup, list[int]] = defaultdict(list)
    for number, (_, model, declared) in enumerate(sightings_of(rank).holders):
        inferred = [r for r in inferred_replicas(run).get(model, ()) if rank.number in r.ranks]
        for replicas in [ReplicaGroup(model, declared)] if declared else inferred:
            holders[replicas].append(number)
    return holders


def _shared(
    run: Run, replicas: ReplicaGroup, seen: list[tuple[np.ndarray, np.ndarray]]
) -> list[SyncPoint]:
    """`seen` has each rank's sightings with their times."""
    order, starts, sizes = alike(np.hstack([times for _, times in seen]))
    rows = np.concatenate([each for each, _ in seen])[order]
    steps, first = np.maximum.reduceat(rows["step"], starts), rows[starts]
    is_of_weights = np.isin(first["role"], [ROLES.index(role) for role in WEIGHT_ROLES])
    in_time = np.lexsort((order[starts], is_of_weights, first["position"], steps))
    return [
        SyncPoint(run, replicas, rows[start : start + size], step)
        for start, size, step in np.array([starts, sizes, steps]).T[in_time].tolist()
        if size > 1
    ]


@cross_rank_summary
def first_likenesses(rank: Rank) -> dict[int, list[Likeness]]:
    steps = opening_steps(rank, STEPS_TO_INFER_FROM)
    return {step.number: list(likenesses(rank, step)) for step in steps}


@cached
def inferred_replicas(run: Run) -> dict[str, list[ReplicaGroup]]:
    """By model, for the parameters that no framework declares."""
    groups: dict[tuple[str, str, int], tuple[int, ...]] = {}
    peers = run.ranks.values() if len(run.ranks) > 1 else ()
    for number in sorted({number for rank in peers for number in first_likenesses(rank)}):
        holders: dict[Likeness, set[int]] = defaultdict(set)
        for rank in peers:
            for likeness in first_likenesses(rank).get(number, ()):
                holders[likeness].add(rank.number)
        for (model, name, *_), ranks in sorted(holders.items(), key=lambda item: -len(item[1])):
            members = tuple(sorted(ranks))
            for member in ranks if len(ranks) > 1 else ():
                groups.setdefault((model, name, member), members)
    names: dict[tuple[str, tuple[int, ...]], set[str]] = defaultdict(set)
    for (model, name, _), members in groups.items():
        names[model, members].add(name)
    replicas: dict[str, list[ReplicaGroup]] = defaultdict(list)
    for (model, members), parameters in names.items():
        replicas[model].append(ReplicaGroup(model, members, frozenset(parameters)))
    return replicas
