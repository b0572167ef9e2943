"""Builds a rank's profile on a worker: the values that the rank should share with others.

A *unit* is a set of ranks that should agree: a replica group, or the members of a process group.
A profile has an array of hashes for each unit that the rank is in. `selection.py` compares those.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RANKS
from ranktrace._analyzer.diff.sampling.partial_ranks import partial_rank
from ranktrace._analyzer.diff.sampling.rank_tasks import behaviour_hash
from ranktrace._analyzer.distributed.collectives import SAME_RESULT_FOR_ALL, ProcessGroupKey
from ranktrace._analyzer.distributed.replicas.inference import ReplicaGroup
from ranktrace._analyzer.trace.index.calls import has_role
from ranktrace._analyzer.trace.index.columns import Columns, select_rows, stable_hash
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Kind, Role

_PARAMETER_ROLES = (Role.WEIGHT, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)
_BUFFER_ROLES = (Role.BUFFER, Role.UPDATED_BUFFER)
_ROLES = (*_PARAMETER_ROLES, *_BUFFER_ROLES, Role.RECEIVED, Role.GRADIENT, Role.CARRIED_GRADIENT)
# This many readings of each model are searched for weights that are neither replicas nor shards.
_READINGS_TO_SEARCH = 32


class SharedValues(NamedTuple):
    """What one rank should have in common with the other ranks of a unit."""

    hashes: np.ndarray  # in order of time; 0 where the rank has no value
    layout: int  # if two ranks have the same, their hashes at each index correspond
    behaviour: int  # if that is the same too, so is all else that decides the diff
    coarse_count: int = 0  # how many of the last hashes also cover tensors that may differ


class RankProfile(NamedTuple):
    """What a worker reports of one rank."""

    hyperparameters: SharedValues  # its `behaviour` is that of the whole rank
    units: dict[ReplicaGroup | ProcessGroupKey, SharedValues]
    has_undeclared_weights: bool  # if so, replicas have to be inferred


class ProfileTask(NamedTuple):
    """What a worker needs to profile one rank."""

    number: int
    tables: Tables
    inferred: Sequence[ReplicaGroup]  # the inferred groups that the rank is in
    in_detail: bool  # leave no hash coarse, which takes reading all fingerprints


def profile_rank(task: ProfileTask) -> RankProfile:
    """Build the profile of a rank from its index."""
    return _ProfileBuilder(task).build()


class _ProfileBuilder:
    def __init__(self, task: ProfileTask) -> None:
        self._task = task
        rank = Rank(task.number, TraceFile(task.tables))
        self._file = rank.file
        self._calls = index_of(rank).calls
        self._reader = self._calls.reader
        self._hyperparameters = self._calls.hyperparameter_hashes(BETWEEN_RANKS.counts)
        # A rank with no steps, which only knows its models.
        self._models = partial_rank(task.number, self._calls, range(0))

        self._readings = self._calls.readings(_ROLES)
        self._parameters = select_rows(self._readings, self._is_compared_parameter())
        self._buffers = select_rows(self._readings, has_role(self._readings, *_BUFFER_ROLES))
        declarations = self._models.of_kind(Kind.MODEL)
        self._behaviour = stable_hash(
            behaviour_hash(rank, self._calls, self._readings),
            [self._models.shared_name(declaration.subject) for declaration in declarations],
            self._calls.reading_pattern(self._parameters),
            self._calls.reading_pattern(self._buffers),
        )

    def build(self) -> RankProfile:
        is_undeclared = self._reader.is_one_of(self._parameters["replicas"], ("", "[]"))
        undeclared = select_rows(self._parameters, is_undeclared)
        # The holders of shards are compared with those that hold shards of the same parameters.
        shard_names = self._tensor_names(self._first_updates(undeclared), sharded=True)
        behaviour = stable_hash(self._behaviour, shard_names)
        hyperparameters = self._hyperparameters[self._calls.places(Kind.OPTIMIZER_STEP)]
        unsharded_names = self._tensor_names(self._first_weights(undeclared), sharded=False)
        return RankProfile(
            hyperparameters=SharedValues(hyperparameters, behaviour, behaviour),
            units=dict([*self._replica_units(), *self._process_group_units()]),
            has_undeclared_weights=bool(unsharded_names),
        )

    def _is_compared_parameter(self) -> np.ndarray:
        """Return a mask of the readings of weights and gradients that a diff may compare."""
        readings = self._readings
        # A backward pass's own gradients count only in a step that no optimizer ends.
        backwards = self._calls.places(Kind.BACKWARD)
        has_marked_steps = len(self._calls.places(Kind.STEP_MARK)) > 0
        if not has_marked_steps:
            updates = readings["place"][has_role(readings, Role.UPDATED_WEIGHT)]
            backwards = backwards[backwards > updates.max(initial=-1)]
        is_final = has_role(readings, Role.GRADIENT) & np.isin(readings["place"], backwards)
        mask: np.ndarray = has_role(readings, *_PARAMETER_ROLES) | is_final
        return mask

    def _first_weights(self, readings: Columns) -> Columns:
        """Return the first few readings of each model's weights."""
        owner_ids, owners = self._reader.number_texts(readings["owner"])
        is_weight = has_role(readings, Role.WEIGHT)
        rows: list[int] = []
        for owner_id in range(len(owners)):
            rows += np.flatnonzero(is_weight & (owner_ids == owner_id))[
                :_READINGS_TO_SEARCH
            ].tolist()
        return select_rows(readings, np.array(rows, int))

    def _first_updates(self, readings: Columns) -> Columns:
        """Return the readings of the weights that each optimizer's first update left."""
        updated = select_rows(readings, has_role(readings, Role.UPDATED_WEIGHT))
        optimizers = self._calls.subject_hashes[updated["place"]]
        _, first_rows = np.unique(optimizers, return_index=True)
        return select_rows(updated, np.isin(updated["place"], updated["place"][first_rows]))

    def _tensor_names(self, readings: Columns, *, sharded: bool) -> list[str]:
        """Return the names of those of the readings' tensors that are shards, or that are not."""
        distinct: set[tuple[int, int]] = set()
        for first, count in zip(
            readings["first"].tolist(), readings["count"].tolist(), strict=True
        ):
            tensors = self._task.tables.rows("tensors", first, first + count)
            distinct.update(tensors[["name", "layout"]].tolist())
        text = self._file.text
        return sorted(text(name) for name, at in distinct if ("whole_shape" in text(at)) == sharded)

    def _replica_units(self) -> Iterator[tuple[ReplicaGroup, SharedValues]]:
        owner_ids, owners = self._reader.number_texts(self._parameters["owner"])
        replicas_ids, replica_texts = self._reader.number_texts(self._parameters["replicas"])
        # A part is a model's tensors with one set of declared replicas.
        part_ids = owner_ids * len(replica_texts) + replicas_ids
        for part_id in np.unique(part_ids).tolist():
            owner_id, replicas_id = divmod(part_id, len(replica_texts))
            owner = owners[owner_id]
            model = self._models.shared_name(owner)
            declared_ranks = _parse_ranks(replica_texts[replicas_id])
            if declared_ranks:
                groups = [ReplicaGroup(model, declared_ranks)]
            else:
                groups = [group for group in self._task.inferred if group.model == model]
            readings = select_rows(self._parameters, part_ids == part_id)
            for group in groups:
                yield group, self._replica_values(group, owner, readings, part_id)

    def _replica_values(
        self, group: ReplicaGroup, owner: str, readings: Columns, part_id: int
    ) -> SharedValues:
        """Return the hashes of a part's hyperparameters, its parameters and its model's buffers."""
        updates = readings["place"][has_role(readings, Role.UPDATED_WEIGHT)]
        parameters = readings["rollup"]
        buffers = self._buffer_hashes(owner)
        # A roll-up also covers running statistics, and parameters that were not inferred to agree.
        coarse_count = 0
        if not self._task.in_detail:
            coarse_count = len(buffers) + (len(parameters) if group.inferred else 0)
        elif group.inferred:
            parameters = self._hashes_of_named_tensors(readings, group.inferred)
        hashes = np.concatenate([self._hyperparameters[updates], parameters, buffers])

        # Readings are lined up by the collectives of the groups that contain all replicas.
        collectives = self._calls.collectives
        containing = collectives.groups_containing(group.ranks)
        is_containing = [label in containing for label in collectives.groups]
        names = sorted(group.inferred or ())
        layout = stable_hash(self._behaviour, part_id, names, is_containing, len(hashes))
        return SharedValues(hashes, layout, stable_hash(layout, readings["count"]), coarse_count)

    def _hashes_of_named_tensors(self, readings: Columns, names: frozenset[str]) -> np.ndarray:
        """Return a roll-up of each reading that covers only the tensors with these names."""

        def factor(name: str) -> int:
            return stable_hash(name) | 1 if name in names else 0  # an odd factor loses no bit

        rollups = np.zeros(len(readings["rollup"]), np.uint64)
        for tensors in self._reader.tensor_hashes(readings):
            factors = self._reader.map_texts(tensors.names, factor)
            np.add.at(rollups, tensors.readings, tensors.hashes * factors)
        return rollups

    def _buffer_hashes(self, owner: str) -> np.ndarray:
        """Return hashes of a model's buffers. Its running statistics may differ between ranks."""
        statistics = running_statistics(self._models, owner)
        readings = select_rows(
            self._buffers, self._reader.is_one_of(self._buffers["owner"], [owner])
        )
        has_other_buffers = readings["count"].max(initial=0) > len(statistics)
        if not has_other_buffers:
            return np.empty(0, np.uint64)
        if not self._task.in_detail:
            return readings["rollup"]
        hashes = []
        for tensors in self._reader.tensor_hashes(readings):
            hashes.append(tensors.hashes[~self._reader.is_one_of(tensors.names, statistics)])
        return np.concatenate(hashes)

    def _process_group_units(self) -> Iterator[tuple[ProcessGroupKey, SharedValues]]:
        """Yield, for each group, the hashes of the results that all of its members should get."""
        collectives = self._calls.collectives
        places = self._calls.places(Kind.COLLECTIVE)
        received = select_rows(self._readings, has_role(self._readings, Role.RECEIVED))
        is_shared = collectives.column(lambda args: args.operation in SAME_RESULT_FOR_ALL, bool)

        def for_each_collective(column: str) -> np.ndarray:
            by_place = np.zeros(len(self._calls.seqs), np.uint64)
            by_place[received["place"]] = received[column]
            return np.where(is_shared, by_place[places], np.uint64(0))

        results = for_each_collective("rollup")
        tensor_counts = for_each_collective("count")
        operations = self._calls.subject_hashes[places]
        arguments = collectives.column(
            lambda args: stable_hash(args.signature, args.shape), np.uint64
        )
        for number, (label, group) in enumerate(collectives.groups.items()):
            rows = np.flatnonzero(collectives.is_in_groups({label}))
            if not len(rows):
                continue
            key = ProcessGroupKey(label, tuple(sorted(group.members)) if group else ())
            # The sizes are only in the layout. They must agree within a group, but groups of
            # different sizes can still stand for each other.
            behaviour = stable_hash(operations[rows], self._behaviour, number, tensor_counts[rows])
            yield key, SharedValues(results[rows], stable_hash(arguments[rows]), behaviour)


@lru_cache(64)
def _parse_ranks(text: str) -> tuple[int, ...]:
    return tuple(json.loads(text or "[]"))
