"""Lines up the readings of replicas, so that those of the same point of training can be compared.

A *sync point* is one reading of weights or gradients on each rank of a replica group, at a time
when they must agree. Sync points are found, and mostly shown to agree, on the ranks' indexes alone.
"""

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
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.distributed.replicas.inference import (
    ReplicaGroup,
    inferred_replicas,
)
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.rank_index import RankIndex, index_of
from ranktrace._analyzer.trace.index.readings import REPLICATED_ROLES
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.tensor import RecordedTensor

_WEIGHT_ROLE_IDS = [REPLICATED_ROLES.index(role) for role in WEIGHT_ROLES]


class ReplicaReading(NamedTuple):
    """One rank's side of a sync point."""

    rank: Rank
    event: Event
    reading: Reading


class SyncPoint:
    """The weights or the gradients of a replica group, at the same point of training on each rank.

    `by_rank` and `first` read the ranks' steps, and so does whatever needs the tensors.
    """

    def __init__(self, run: Run, replicas: ReplicaGroup, rows: np.ndarray, step: int) -> None:
        """`rows` has one row of each rank's `ReadingTable`, the lowest rank first."""
        self._run = run
        self._rows = rows
        self.replicas = replicas
        self.step = step
        self.role: str = REPLICATED_ROLES[rows["role"].item(0)]

    @property
    def ranks(self) -> list[int]:
        """The ranks that have this reading, which may be fewer than the replica group's."""
        return list(self._rows["rank"].tolist())

    @property
    def is_of_weights(self) -> bool:
        return self.role in WEIGHT_ROLES

    @property
    def holder(self) -> tuple[Rank, str]:
        """The lowest rank, and its label for the model. Unlike `first`, this reads no step."""
        rank = self._run.ranks[self._rows["rank"].item(0)]
        return rank, index_of(rank).readings.models[self._rows["model"].item(0)].owner

    def ordinals(self) -> Iterator[tuple[int, int]]:
        """Yield each rank, and how many readings of this role its index has before this one."""
        return zip(self.ranks, self._rows["ordinal"].tolist(), strict=True)

    @cached_property
    def by_rank(self) -> dict[int, ReplicaReading]:
        """Each rank's event and reading."""
        return {replica.rank.number: replica for replica in map(self._load, self._rows)}

    @cached_property
    def first(self) -> ReplicaReading:
        """The event and reading of the lowest rank."""
        return self._load(self._rows[0])

    @property
    def has_equal_buffers(self) -> bool:
        return self._agree_on("buffers_hash")

    @property
    def differs(self) -> bool:
        """Whether `difference` has any tensor. The roll-up hashes mostly tell without it."""
        if self._agree_on("rollup"):
            return False
        # With inferred replicas, or different names, the roll-ups also cover unshared tensors.
        if self.replicas.inferred is None and self._agree_on("names_hash"):
            return True
        return bool(self.difference)

    def differs_only_in(self, names: set[str]) -> bool:
        """Return True if the digests prove that `difference` has no other tensors than these.

        That is far cheaper than `difference`. False proves nothing.
        """
        if not names or not self._agree_on("names_hash"):
            return False
        ours = self._digest(0)
        if not ours.tensor_count:
            return False
        is_other = np.array([name not in names for _, name in ours.contents.keys], bool)
        if not is_other.any():
            return True
        one_row_per_value = {rollup: at for at, rollup in enumerate(self._rows["rollup"].tolist())}
        for at in one_row_per_value.values():
            theirs = self._digest(at)
            if theirs.contents.layouts != ours.contents.layouts:
                return False
            if (theirs.hashes != ours.hashes)[is_other].any():
                return False
        return True

    @cached_property
    def difference(self) -> TensorDifferences:
        """The difference between the lowest rank and the rank that is furthest from it."""
        if self.replicas.inferred is None and self._agree_on("rollup"):
            return TensorDifferences({}, self._rows["tensor_count"].item(0), 0.0)
        one_rank_per_value = dict(zip(self._rows["rollup"].tolist(), self.ranks, strict=True))
        lowest = self.ranks[0]
        differences = [self.between(lowest, rank) for rank in one_rank_per_value.values()]
        return max(differences, key=lambda difference: difference.size)

    def between(self, a: int, b: int) -> TensorDifferences:
        """Return the difference between two ranks, in the tensors that they should share."""
        ours = self.by_rank[a]
        theirs = self.by_rank[b]
        inferred = self.replicas.inferred
        if inferred is not None and not (ours.reading.has_detail and theirs.reading.has_detail):
            return TensorDifferences({}, 0, 0.0)  # the roll-ups cover other tensors too
        if self.is_of_weights:
            return compare_weights(WeightReading(*ours), WeightReading(*theirs), only=inferred)
        if inferred is None:
            return compare_readings(ours.reading, theirs.reading)
        return compare_tensors(self.tensors(a), self.tensors(b))

    def tensors(self, rank: int) -> dict[str, RecordedTensor]:
        """Return the tensors of one rank that the replicas should share, by name."""
        tensors = self.by_rank[rank].reading.tensors()
        inferred = self.replicas.inferred
        if inferred is None:
            return tensors
        return {name: tensor for name, tensor in tensors.items() if name in inferred}

    def minority(self) -> list[int]:
        """Return the ranks whose tensors differ from the majority's; none without a majority."""
        hashes = {}
        for rank in self.ranks:
            hashes[rank] = tuple(tensor.hash for tensor in self.tensors(rank).values())
        return minority_ranks(hashes)

    def _agree_on(self, column: str) -> bool:
        return len(set(self._rows[column].tolist())) == 1

    def _digest(self, at: int) -> Digest:
        rank = self._run.ranks[self._rows["rank"].item(at)]
        return rank.file.digests.of(self._rows["file_row"].item(at))

    def _load(self, row: np.void) -> ReplicaReading:
        number, step, seq, file_row, *_ = row.item()
        rank = self._run.ranks[number]
        event = rank.event(step, seq)
        readings = {reading.row: reading for reading in event.readings}
        return ReplicaReading(rank, event, readings[file_row])


class _TimedReadings(NamedTuple):
    """A rank's readings of one replica group."""

    rows: np.ndarray  # of its `ReadingTable`
    times: np.ndarray  # a column for each, which is equal for the ranks of one sync point


@cached
def sync_points(run: Run) -> dict[ReplicaGroup, list[SyncPoint]]:
    """Return each replica group's sync points in order of time. Each has at least two ranks."""
    if len(run.ranks) < 2:
        return {}
    readings: dict[ReplicaGroup, list[_TimedReadings]] = defaultdict(list)
    for rank in run.ranks.values():
        index = index_of(rank)
        for replicas, model_ids in _replica_groups_of(run, rank).items():
            rows = index.readings.rows
            if len(model_ids) < len(index.readings.models):
                rows = rows[np.isin(rows["model"], model_ids)]
            readings[replicas].append(_TimedReadings(rows, _shared_times(index, rows, replicas)))

    found = {}
    for replicas, of_each_rank in readings.items():
        points = _line_up(run, replicas, of_each_rank)
        if points:
            found[replicas] = points
    return found


def _replica_groups_of(run: Run, rank: Rank) -> dict[ReplicaGroup, list[int]]:
    """Return the groups that a rank is in, each with its entries of `ReadingTable.models`."""
    groups: dict[ReplicaGroup, list[int]] = defaultdict(list)
    for model_id, model in enumerate(index_of(rank).readings.models):
        if model.replicas:
            groups[ReplicaGroup(model.shared_name, model.replicas)].append(model_id)
            continue
        for replicas in inferred_replicas(run).get(model.shared_name, ()):
            if rank.number in replicas.ranks:
                groups[replicas].append(model_id)
    return groups


def _shared_times(index: RankIndex, rows: np.ndarray, replicas: ReplicaGroup) -> np.ndarray:
    """Return a column for each reading, which says when it was made in terms that replicas share.

    Step numbers will not do, since they drift apart under Join. A column has the reading's role,
    the number of collectives that the replicas have run together, the steps since the last of
    those, and how many earlier readings have the same three numbers.
    """
    collectives = index.collectives
    seqs = collectives.seqs[collectives.is_in_groups(collectives.groups_containing(replicas.ranks))]
    collective_counts = seqs.searchsorted(rows["position"], side="right")
    step_after_count = np.append(0, index.steps_of(seqs))
    steps_since = rows["step"] - step_after_count[collective_counts]
    # The readings at exit belong together, whatever each rank did before.
    collective_counts[rows["is_exit"]] = -1
    steps_since[rows["is_exit"]] = 0

    times = np.array([rows["role"], collective_counts, steps_since], "i4")
    order, starts, sizes = _group_equal_columns(times)
    repeats = np.empty(len(rows), "i4")
    repeats[order] = np.arange(len(rows)) - np.repeat(starts, sizes)
    return np.vstack([times, repeats])


def _line_up(run: Run, replicas: ReplicaGroup, readings: list[_TimedReadings]) -> list[SyncPoint]:
    """Make a sync point of each set of readings that have equal times on several ranks."""
    order, starts, sizes = _group_equal_columns(np.hstack([each.times for each in readings]))
    rows = np.concatenate([each.rows for each in readings])[order]
    steps = np.maximum.reduceat(rows["step"], starts)

    # By step, then as the lowest rank read them, with an update's gradients before its weights.
    lowest = rows[starts]
    is_of_weights = np.isin(lowest["role"], _WEIGHT_ROLE_IDS)
    in_time = np.lexsort((order[starts], is_of_weights, lowest["position"], steps))
    points = []
    for start, size, step in np.array([starts, sizes, steps]).T[in_time].tolist():
        if size > 1:
            points.append(SyncPoint(run, replicas, rows[start : start + size], step))
    return points


def _group_equal_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a stable order that brings equal columns together, and each group's start and size."""
    order = np.lexsort(matrix)
    differs_from_previous = np.diff(matrix[:, order]).any(axis=0)
    starts = np.flatnonzero(np.append(True, differs_from_previous))
    return order, starts, np.diff(starts, append=len(order))
