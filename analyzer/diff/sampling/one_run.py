"""The ranks that a diff within one run must read, and what the others would add."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from ranktrace._analyzer.diff.result import Divergence
from ranktrace._analyzer.diff.sampling.partial_ranks import passage
from ranktrace._analyzer.diff.sampling.partial_runs import (
    partial_run,
    seconds_for_columns,
    tidily,
    with_stand_ins,
)
from ranktrace._analyzer.diff.sampling.profiles import Task, profile
from ranktrace._analyzer.diff.sampling.selection import Tally
from ranktrace._analyzer.diff.sampling.undeclared_replicas import Undeclared, undeclared
from ranktrace._analyzer.distributed.replicas.sync_points import inferred_replicas
from ranktrace._analyzer.trace.cache import set_cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.calls import Conduct
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

Answer = TypeVar("Answer")

FEWEST_RANKS = 3  # two are always read


class Unread(NamedTuple):
    """A rank that should agree at a divergence, by the ranks that were read."""

    like: int  # it made the same calls
    same: int | None  # it had the same values too, in all that this unit should share


@dataclass
class RankSample:
    whole: Run  # with stand-ins
    read: Run
    times: Mapping[Hashable, int] = field(default_factory=dict)  # for how many a unit counts
    _units: Mapping[Hashable, Tally] = field(default_factory=dict)
    _conducts: Mapping[int, Tally] = field(default_factory=dict)
    _tables: Mapping[int, Tables] = field(default_factory=dict)
    _executor: Executor = field(default_factory=Executor)

    def unread_peers(self, divergence: Divergence) -> dict[int, Unread]:
        unit, peers = self._units.get(divergence.unit), divergence.peers or {}
        return {
            number: Unread(like, same if unit and (same := unit.same[number]) in peers else None)
            for tally in ([unit] if unit else self._conducts.values())
            for number, like in tally.like.items()
            if like in peers and number not in self.read.ranks
        }

    def ask(
        self, question: Callable[[Rank, Event], Answer], calls: Mapping[int, tuple[int, Event]]
    ) -> dict[int, Answer]:
        """Ask unread ranks about their counterparts to the calls of ranks that were read."""
        places = {like: self._places(like, call) for like, call in dict(calls.values()).items()}
        items = [(n, self._tables[n], places[like]) for n, (like, _) in calls.items()]
        seconds = 3 * seconds_for_columns(tables for _, tables, _ in items)
        work = tidily(partial(_ask, question))
        answers = self._executor.map(work, items, label="hearing all ranks", seconds=seconds)
        return {number: answer for answer, number in zip(answers, calls, strict=True)}

    def _places(self, number: int, call: Event) -> list[int]:
        """In its conduct: where the step before begins, the call, and where the next step ends."""
        rank = self.read.ranks[number]
        ends = {
            step.number: step.last for step in rank.steps[max(call.step - 2, 0) : call.step + 2]
        }
        before, after = ends.get(call.step - 2), ends.get(call.step + 1)
        start = before.last_seq + 1 if before else 0
        stop = after.last_seq + 1 if after else rank.file.tables.length("events")
        places: list[int] = Conduct(rank.file).seqs.searchsorted([start, call.seq, stop]).tolist()
        return places


def _ask(question: Callable[[Rank, Event], Answer], item: tuple[int, Tables, list[int]]) -> Answer:
    number, tables, (start, call, stop) = item
    conduct = Conduct(TraceFile(tables))
    seqs = [-1, *conduct.seqs.tolist(), tables.length("events")]
    rank = passage(number, conduct, range(seqs[start] + 1, seqs[stop + 1]))
    return question(rank, next(event for event in rank.events if event.seq == seqs[call + 1]))


def sample_ranks(run: Run, executor: Executor | None, named: Iterable[int] = ()) -> RankSample:
    """Without an executor, all are read. The `named` ones always are."""
    if executor is None or len(run.ranks) < FEWEST_RANKS:
        return RankSample(run, run)
    census = _Census(run, executor)
    while not census.try_to_finish():
        pass
    times = _times(census.units)
    counted = (tally for unit, tally in census.units.items() if times[unit] and len(tally.like) > 1)
    tallies, conducts = [*counted, *census.conducts.values()], census.conducts
    needed = {*named, *(census.undeclared.near if census.undeclared else ())}
    needed.update(*(tally.needed for tally in tallies))
    for tally in tallies:
        needed.update(tally.partners(needed))
    read = partial_run(run, needed)
    set_cached(inferred_replicas, read, census.undeclared.replicas if census.undeclared else {})
    like = {number: each for tally in conducts.values() for number, each in tally.like.items()}
    tables = {number: rank.file.tables for number, rank in run.ranks.items()}
    whole = with_stand_ins(run, read, like)
    return RankSample(whole, read, {} if named else times, census.units, conducts, tables, executor)


def _times(units: Mapping[Hashable, Tally]) -> dict[Hashable, int]:
    """The first quiet unit of each shape counts for all that are like it."""
    times = dict.fromkeys(units, 0)
    first: dict[Hashable, Hashable] = {}
    for unit, tally in units.items():
        times[first.setdefault(tally.shape, unit) if tally.is_quiet else unit] += 1
    return times


class _Census:
    """It begins in the cheapest way, and again as soon as a rank shows that this will not do."""

    def __init__(self, run: Run, executor: Executor) -> None:
        self._run, self._executor, self._in_detail = run, executor, False
        self.undeclared: Undeclared | None = None
        self.units: dict[Hashable, Tally] = {}
        self.conducts: dict[int, Tally] = {}

    def try_to_finish(self) -> bool:
        self.units, self.conducts = defaultdict(Tally), defaultdict(Tally)
        if self._add_ranks():
            return True
        if any(tally.is_too_coarse for tally in self.units.values()):
            self._in_detail = True
        else:
            self.undeclared = undeclared(self._run, self._executor)
        return False

    def _add_ranks(self) -> bool:
        inferred = defaultdict(list)
        for of_a_model in self.undeclared.replicas.values() if self.undeclared else ():
            for replicas in of_a_model:
                for number in replicas.ranks:
                    inferred[number].append(replicas)
        tasks = [
            Task(number, rank.file.tables, inferred[number], self._in_detail)
            for number, rank in self._run.ranks.items()
        ]
        seconds = seconds_for_columns(task.tables for task in tasks) * (1 + 4 * self._in_detail)
        results = self._executor.map(tidily(profile), tasks, label="reading ranks", seconds=seconds)
        with closing(results):
            for found, task in zip(results, tasks, strict=True):
                if found.has_undeclared and self.undeclared is None:
                    return False
                self.conducts[found.hyperparameters.form].add(task.number, found.hyperparameters)
                for unit, column in found.units.items():
                    (tally := self.units[unit]).add(task.number, column)
                    if tally.is_too_coarse:
                        return False
                    if len(tally.like) == len(unit.ranks):
                        tally.forget_values()
        return True
