"""Infers the replicas that no framework declares, for a diff that does not read all ranks.

The inference needs the first steps of every rank, so workers load just those.
"""

from typing import NamedTuple

from ranktrace._analyzer.diff.ranks.near_replicas import (
    FirstStepTensors,
    first_step_tensors,
    single_element_changes,
)
from ranktrace._analyzer.diff.sampling.partial_ranks import partial_rank
from ranktrace._analyzer.diff.sampling.rank_tasks import (
    COST_WITH_EVENTS,
    map_ranks,
    seconds_to_index,
)
from ranktrace._analyzer.distributed.replicas.inference import (
    STEPS_TO_INFER_FROM,
    JoinedPart,
    ReplicaEvidence,
    ReplicaGroup,
    inferred_replicas,
    joined_part,
    replica_evidence,
)
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

# How many rows the first steps take is not known, so ever longer stretches are tried.
_FIRST_ROWS_TRIED = 256
_GROWTH_FACTOR = 4
_STEPS_TO_LOOK_AHEAD = 2  # where a step ends depends on the calls that follow it


class UndeclaredReplicas(NamedTuple):
    """What the first steps of all ranks show."""

    groups: dict[str, list[ReplicaGroup]]  # as `inferred_replicas` gives them
    near_replicas: set[int]  # the ranks between which `compare_near_replicas` finds something


class _FirstSteps(NamedTuple):
    """What a worker reports of one rank."""

    evidence: dict[int, list[ReplicaEvidence]]
    joined_part: JoinedPart | None
    tensors: FirstStepTensors


def find_undeclared_replicas(run: Run, executor: Executor) -> UndeclaredReplicas:
    """Infer a run's replicas, without loading any of its ranks in this process."""
    items = [(rank.number, rank.file.tables) for rank in run.ranks.values()]
    seconds = COST_WITH_EVENTS * seconds_to_index(tables for _, tables in items)
    results = map_ranks(executor, _first_steps, items, label="finding replicas", seconds=seconds)

    interned: dict[ReplicaEvidence, ReplicaEvidence] = {}  # replicas share one copy in memory
    lowest: tuple[int, FirstStepTensors] | None = None
    first_pair_by_role: dict[str, tuple[int, int]] = {}
    for found, number in zip(results, run.ranks, strict=True):
        evidence = {}
        for step, records in found.evidence.items():
            evidence[step] = [interned.setdefault(record, record) for record in records]
        # `inferred_replicas` would load the whole rank for any summary that is not stored.
        replica_evidence.store(run.ranks[number], evidence)
        joined_part.store(run.ranks[number], found.joined_part)
        if not found.tensors:
            continue
        lowest = lowest or (number, found.tensors)
        lowest_number, lowest_tensors = lowest
        for change in single_element_changes(lowest_tensors, found.tensors):
            first_pair_by_role.setdefault(change.role, (lowest_number, number))
    near_replicas = set[int]().union(*first_pair_by_role.values())
    return UndeclaredReplicas(inferred_replicas(run), near_replicas)


def _first_steps(item: tuple[int, Tables]) -> _FirstSteps:
    number, tables = item
    calls = index_of(Rank(number, TraceFile(tables))).calls
    all_rows = tables.length("events")
    rows = _FIRST_ROWS_TRIED
    while True:
        rank = partial_rank(number, calls, range(min(rows, all_rows)))
        if rows >= all_rows or rank.step_count >= STEPS_TO_INFER_FROM + _STEPS_TO_LOOK_AHEAD:
            return _FirstSteps(replica_evidence(rank), joined_part(rank), first_step_tensors(rank))
        rows *= _GROWTH_FACTOR
