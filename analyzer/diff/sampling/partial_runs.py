"""Some ranks of a run that stand for the others, and what reading the rest costs."""

import copy
import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.reading.tables import Tables

Item = TypeVar("Item")
Result = TypeVar("Result")

FEWEST_EVENTS = 100_000  # a smaller run is read whole in a second or two
_SECONDS_PER_FILE, _SECONDS_PER_EVENT = 5e-3, 6e-7


class Part(Run):
    """The ranks that it leaves out are not missing."""

    def __init__(self, run: Run, ranks: Iterable[Rank]) -> None:
        numbered = {rank.number: rank for rank in ranks}
        super().__init__(
            run.path, numbered, run.attempt, run.attempts, run._unreadable, run._strangers
        )
        self.attempt_context = run.attempt_context
        self._whole = run

    @property
    def missing_ranks(self) -> list[int]:
        return [number for number in super().missing_ranks if number not in self._whole.ranks]


def is_large(run: Run) -> bool:
    return sum(rank.file.tables.length("events") for rank in run.ranks.values()) >= FEWEST_EVENTS


def partial_run(run: Run, numbers: Iterable[int]) -> Run:
    return Part(run, map(run.rank, numbers))


def with_stand_ins(run: Run, read: Run, like: Mapping[int, int]) -> Run:
    """All ranks, of which the unread ones borrow the events of one with their conduct.

    That is right for their steps, their gaps and how they ended, and for no value.
    """

    def stand_in(number: int) -> Rank:
        rank = copy.copy(read.ranks[like[number]])
        rank.number, rank.is_running = number, run.ranks[number].is_running
        return rank

    with gc_paused():
        for rank in read.ranks.values():
            _ = rank.steps  # before it is copied, so that it is read only once
    return Part(run, (read.ranks.get(number) or stand_in(number) for number in run.ranks))


def tidily(work: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """So that it leaves no rows in the caches of the tables that it is given."""
    return partial(_on_a_copy, work)


def _on_a_copy(work: Callable[[Item], Result], item: Item) -> Result:
    with gc_paused():
        return work(pickle.loads(pickle.dumps(item)))


def seconds_for_columns(tables: Iterable[Tables]) -> float:
    return sum(_SECONDS_PER_FILE + _SECONDS_PER_EVENT * each.length("events") for each in tables)
