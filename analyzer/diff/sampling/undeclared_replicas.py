"""The replicas that nothing declares, which the first steps of all ranks must show."""

from typing import NamedTuple

from ranktrace._analyzer.diff.ranks.near_replicas import (
    FirstStepTensors,
    first_step_tensors,
    single_element_changes,
)
from ranktrace._analyzer.diff.sampling.partial_ranks import passage
from ranktrace._analyzer.diff.sampling.partial_runs import seconds_for_columns, tidily
from ranktrace._analyzer.distributed.replicas.inference import Likeness
from ranktrace._analyzer.distributed.replicas.sync_points import (
    STEPS_TO_INFER_FROM,
    ReplicaGroup,
    first_likenesses,
    inferred_replicas,
)
from ranktrace._analyzer.trace.index.calls import Conduct
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

_FIRST_ROWS = 256
_STEPS_TO_LOOK_AHEAD = 2  # for where a step ends


class Undeclared(NamedTuple):
    replicas: dict[str, list[ReplicaGroup]]
    near: set[int]  # the ranks in which `compare_near_replicas` would find something


def undeclared(run: Run, executor: Executor) -> Undeclared:
    items = [(rank.number, rank.file.tables) for rank in run.ranks.values()]
    seconds = 3 * seconds_for_columns(tables for _, tables in items)
    results = executor.map(tidily(_read), items, label="finding replicas", seconds=seconds)
    distinct: dict[Likeness, Likeness] = {}
    lowest: tuple[int, FirstStepTensors] | None = None
    near: dict[int, tuple[int, int]] = {}  # by role
    for (steps, beginning), number in zip(results, run.ranks, strict=True):
        shared = {}
        for step, likenesses in steps.items():
            shared[step] = [distinct.setdefault(each, each) for each in likenesses]
        first_likenesses.learn(run.ranks[number], shared)
        if beginning:
            lowest = lowest or (number, beginning)
            for _, role in single_element_changes(lowest[1], beginning):
                near.setdefault(role, (lowest[0], number))
    return Undeclared(inferred_replicas(run), {number for pair in near.values() for number in pair})


def _read(item: tuple[int, Tables]) -> tuple[dict[int, list[Likeness]], FirstStepTensors]:
    number, tables = item
    conduct, rows, length = Conduct(TraceFile(tables)), _FIRST_ROWS, tables.length("events")
    while True:
        rank = passage(number, conduct, range(min(rows, length)))
        if rows >= length or rank.step_count >= STEPS_TO_INFER_FROM + _STEPS_TO_LOOK_AHEAD:
            return first_likenesses(rank), first_step_tensors(rank)
        rows *= 4
