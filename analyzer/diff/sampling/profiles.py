"""A worker's summary of one rank: its conduct, and the values that it should share with others."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.diff.sampling.partial_ranks import passage
from ranktrace._analyzer.diff.sections import ProcessGroupKey
from ranktrace._analyzer.distributed.collectives import POINT_TO_POINT, SAME_RESULT_FOR_ALL
from ranktrace._analyzer.distributed.replicas.sync_points import ReplicaGroup
from ranktrace._analyzer.trace.index.calls import Conduct, has_role
from ranktrace._analyzer.trace.index.columns import Rows, chosen, digest
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Kind, Note, Role

_OF_PARAMETERS = (Role.WEIGHT, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)
_OF_BUFFERS = (Role.BUFFER, Role.UPDATED_BUFFER)
_ROLES = (*_OF_PARAMETERS, *_OF_BUFFERS, Role.RECEIVED, Role.GRADIENT, Role.CARRIED_GRADIENT)
_READINGS_LOOKED_AT = 32  # of each model, for weights that nothing declares


class Column(NamedTuple):
    """What one rank should have in common with the others of a unit."""

    values: np.ndarray  # 0 where it has none
    layout: int  # where this is equal, the values at one place are counterparts
    form: int  # where this is equal, so is all else that decides the diff
    coarse: int = 0  # how many of the last values also cover tensors that may differ


class Profile(NamedTuple):
    hyperparameters: Column  # its form is the rank's conduct
    units: dict[ReplicaGroup | ProcessGroupKey, Column]
    has_undeclared: bool


class Task(NamedTuple):
    number: int
    tables: Tables
    inferred: Sequence[ReplicaGroup]  # those that it is among
    in_detail: bool  # leave no value coarse, which takes reading all fingerprints


def profile(task: Task) -> Profile:
    return _Profiler(task).profile()


@lru_cache(64)
def _ranks_in(text: str) -> tuple[int, ...]:
    return tuple(json.loads(text or "[]"))


class _Profiler:
    def __init__(self, task: Task) -> None:
        self._task, self._conduct = task, (conduct := Conduct(TraceFile(task.tables)))
        self._columns, self._rank = conduct.columns, passage(task.number, conduct, range(0))
        self._readings = readings = conduct.readings(_ROLES)
        self._parameters = chosen(readings, self._are_compared(readings))
        self._buffers = chosen(readings, has_role(readings, *_OF_BUFFERS))
        slots = (conduct.slots(each) for each in (self._parameters, self._buffers))
        names = [self._rank.shared_name(each.subject) for each in self._rank.of_kind(Kind.MODEL)]
        self._digest = digest(conduct.digest(readings), names, *slots)
        notes = (conduct.file.note(Note.GROUP + label) for label in conduct.groups[1])
        self._members = [tuple(sorted(note["ranks"])) if note else () for note in notes]

    def profile(self) -> Profile:
        conduct, readings = self._conduct, self._parameters
        undeclared = chosen(readings, self._columns.is_one_of(readings["replicas"], ("", "[]")))
        owner_of, owners = self._columns.numbered(undeclared["owner"])
        is_weight = has_role(undeclared, Role.WEIGHT)
        of_owners = (np.flatnonzero(is_weight & (owner_of == each)) for each in range(len(owners)))
        weights = np.array([row for each in of_owners for row in each[:_READINGS_LOOKED_AT]], int)
        updated = np.flatnonzero(has_role(undeclared, Role.UPDATED_WEIGHT))
        optimizers = conduct.subjects[undeclared["place"][updated]]
        first_updates = undeclared["place"][updated[np.unique(optimizers, return_index=True)[1]]]
        held = updated[np.isin(undeclared["place"][updated], first_updates)]
        form = digest(self._digest, self._names(chosen(undeclared, held), sharded=True))
        return Profile(
            Column(conduct.hyperparameters[conduct.places(Kind.OPTIMIZER_STEP)], form, form),
            dict([*self._of_replicas(), *self._of_groups()]),
            bool(self._names(chosen(undeclared, weights), sharded=False)),
        )

    def _are_compared(self, readings: Rows) -> np.ndarray:
        """A backward's gradients count only in a step that no optimizer ends."""
        updates = readings["place"][has_role(readings, Role.UPDATED_WEIGHT)]
        is_marked = len(self._conduct.places(Kind.STEP_MARK)) > 0
        backwards = self._conduct.places(Kind.BACKWARD)
        last = backwards if is_marked else backwards[backwards > updates.max(initial=-1)]
        is_final = has_role(readings, Role.GRADIENT) & np.isin(readings["place"], last)
        found: np.ndarray = has_role(readings, *_OF_PARAMETERS) | is_final
        return found

    def _names(self, readings: Rows, *, sharded: bool) -> list[str]:
        spans = zip(readings["first"].tolist(), readings["count"].tolist(), strict=True)
        tables, file = self._task.tables, self._conduct.file
        rows = {
            each
            for at, n in spans
            for each in tables.rows("tensors", at, at + n)[["name", "layout"]].tolist()
        }
        return sorted(file.text(n) for n, at in rows if ("whole_shape" in file.text(at)) == sharded)

    def _of_replicas(self) -> Iterator[tuple[ReplicaGroup, Column]]:
        owner_of, owners = self._columns.numbered(self._parameters["owner"])
        holders_of, holders = self._columns.numbered(self._parameters["replicas"])
        pairs = owner_of * len(holders) + holders_of
        for pair in np.unique(pairs).tolist():
            owner, ranks = owners[pair // len(holders)], _ranks_in(holders[pair % len(holders)])
            model, readings = self._rank.shared_name(owner), chosen(self._parameters, pairs == pair)
            inferred = [each for each in self._task.inferred if each.model == model]
            for replicas in [ReplicaGroup(model, ranks)] if ranks else inferred:
                yield replicas, self._replica_column(replicas, owner, readings, pair)

    def _replica_column(
        self, replicas: ReplicaGroup, owner: str, readings: Rows, slot: int
    ) -> Column:
        updates = readings["place"][has_role(readings, Role.UPDATED_WEIGHT)]
        values, buffers = readings["rollup"], self._buffer_values(owner)
        coarse = len(buffers) + (len(values) if replicas.inferred else 0)
        if (names := replicas.inferred) and self._task.in_detail:
            values = np.zeros(len(values), np.uint64)
            for reading, name, hashes in self._columns.tensors(readings):
                factors = self._columns.mapped(name, lambda n: digest(n) | 1 if n in names else 0)
                np.add.at(values, reading, hashes * factors)
        values = np.concatenate([self._conduct.hyperparameters[updates], values, buffers])
        ticks = [set(replicas.ranks).issubset(members) for members in self._members]
        layout = digest(self._digest, slot, sorted(names or ()), ticks, len(values))
        form = digest(layout, readings["count"])
        return Column(values, layout, form, 0 if self._task.in_detail else coarse)

    def _buffer_values(self, owner: str) -> np.ndarray:
        own = running_statistics(self._rank, owner)
        is_owners = self._columns.is_one_of(self._buffers["owner"], [owner])
        readings = chosen(self._buffers, is_owners)
        if len(own) >= readings["count"].max(initial=0):
            return np.empty(0, np.uint64)
        if not self._task.in_detail:
            return readings["rollup"]
        found = self._columns.tensors(readings)
        return np.concatenate([h[~self._columns.is_one_of(names, own)] for _, names, h in found])

    def _of_groups(self) -> Iterator[tuple[ProcessGroupKey, Column]]:
        conduct = self._conduct
        places, (group_of, labels) = conduct.places(Kind.COLLECTIVE), conduct.groups
        operations = conduct.calls["subject"][places]
        received = chosen(self._readings, has_role(self._readings, Role.RECEIVED))
        values, counts = (np.zeros(len(conduct.seqs), np.uint64) for _ in range(2))
        values[received["place"]], counts[received["place"]] = received["rollup"], received["count"]
        each_its_own = places[~self._columns.is_one_of(operations, SAME_RESULT_FOR_ALL)]
        values[each_its_own] = counts[each_its_own] = 0
        is_collective = ~self._columns.is_one_of(operations, POINT_TO_POINT)
        for number, (label, members) in enumerate(zip(labels, self._members, strict=True)):
            if len(own := places[is_collective & (group_of == number)]):
                layout = digest(conduct.subjects[own])
                form = digest(layout, self._digest, number, counts[own])
                yield ProcessGroupKey(label, members), Column(values[own], layout, form)
