"""The replicas that nothing declares, which the first steps of all ranks must show."""

from typing import NamedTuple

from ranktrace._analyzer.diff.near_replicas import Beginning, beginning_of, lone_changes
from ranktrace._analyzer.diff.sampling.conduct import Conduct
from ranktrace._analyzer.diff.sampling.passages import passage
from ranktrace._analyzer.diff.sampling.stand_ins import seconds_for_columns, tidily
from ranktrace._analyzer.executor import Executor
from ranktrace._analyzer.replicas.likeness import Likeness
from ranktrace._analyzer.replicas.moments import (
    STEPS_TO_INFER_FROM,
    Replicas,
    first_likenesses,
    inferred_replicas,
)
from ranktrace._analyzer.run import Run
from ranktrace._tracer.format.reader import TraceFile
from ranktrace._tracer.format.tables import Tables

_FIRST_ROWS = 256
_STEPS_TO_LOOK_AHEAD = 2  # for where a step ends


class Undeclared(NamedTuple):
    replicas: dict[str, list[Replicas]]
    near: set[int]  # the ranks in which `compare_near_replicas` would find something


def undeclared(run: Run, executor: Executor) -> Undeclared:
    items = [(rank.number, rank.file.tables) for rank in run.ranks.values()]
    seconds = 3 * seconds_for_columns(tables for _, tables in items)
    results = executor.map(tidily(_read), items, label="finding replicas", seconds=seconds)
    distinct: dict[Likeness, Likeness] = {}
    lowest: tuple[int, Beginning] | None = None
    near: dict[int, tuple[int, int]] = {}  # by role
    for (steps, beginning), number in zip(results, run.ranks, strict=True):
        shared = {}
        for step, likenesses in steps.items():
            shared[step] = [distinct.setdefault(each, each) for each in likenesses]
        first_likenesses.learn(run.ranks[number], shared)
        if beginning:
            lowest = lowest or (number, beginning)
            for _, role in lone_changes(lowest[1], beginning):
                near.setdefault(role, (lowest[0], number))
    return Undeclared(inferred_replicas(run), {number for pair in near.values() for number in pair})


def _read(item: tuple[int, Tables]) -> tuple[dict[int, list[Likeness]], Beginning]:
    number, tables = item
    conduct, rows, length = Conduct(TraceFile(tables)), _FIRST_ROWS, tables.length("events")
    while True:
        rank = passage(number, conduct, range(min(rows, length)))
        if rows >= length or rank.step_count >= STEPS_TO_INFER_FROM + _STEPS_TO_LOOK_AHEAD:
            return first_likenesses(rank), beginning_of(rank)
        rows *= 4
