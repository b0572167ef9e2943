"""Chooses the ranks that a diff within one run must read, and answers for those that it does not.

`sample_ranks` has workers profile every rank. The `RankSample` that it returns is what the diff
compares, and it can put a question to the unread ranks when the diff assigns blame.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.diff.sampling.partial_ranks import partial_rank
from ranktrace._analyzer.diff.sampling.partial_runs import partial_run, with_stand_ins
from ranktrace._analyzer.diff.sampling.profiles import ProfileTask, profile_rank
from ranktrace._analyzer.diff.sampling.rank_tasks import (
    COST_WITH_EVENTS,
    map_ranks,
    seconds_to_index,
)
from ranktrace._analyzer.diff.sampling.selection import UnitSelection
from ranktrace._analyzer.diff.sampling.undeclared_replicas import (
    UndeclaredReplicas,
    find_undeclared_replicas,
)
from ranktrace._analyzer.distributed.replicas.inference import ReplicaGroup, inferred_replicas
from ranktrace._analyzer.trace.cache import set_cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

Answer = TypeVar("Answer")

_MIN_RANKS_TO_SAMPLE = 3  # two ranks are always read
_COST_IN_DETAIL = 5  # about how many times as long a profile takes if it reads all fingerprints


class UnreadRank(NamedTuple):
    """Describes a rank that was not read by naming ranks that were."""

    like: int  # this rank made the same calls
    same: int | None  # this rank also had the same values, in all that the two should share


class _CallContext(NamedTuple):
    """A call and the steps around it, as places in a `CallTable`, which ranks have in common."""

    start: int  # where the step before begins
    call: int
    stop: int  # where the step after ends


class _RankQuestion(NamedTuple):
    """A worker's task: to find a call in one rank, and ask a question about it."""

    number: int
    tables: Tables
    context: _CallContext


@dataclass
class RankSample:
    """The ranks of a run that a diff reads. With only the first two fields, that is all of them."""

    whole: Run  # all ranks, with stand-ins for the unread ones
    read: Run
    # For how many units each one counts. Of those that agree and are alike, only one is read.
    times: Mapping[Hashable, int] = field(default_factory=dict)
    _profiles: "_ProfiledRun | None" = None

    def unread_peers(self, divergence: Divergence) -> dict[int, UnreadRank]:
        """Return the ranks that should agree at a divergence too, and were not read."""
        if self._profiles is None:
            return {}
        peers = divergence.peers or {}
        unit = self._profiles.units.get(divergence.unit)
        like = unit.same_behaviour if unit else self._profiles.same_behaviour()
        unread = {}
        for number, representative in like.items():
            if representative not in peers or number in self.read.ranks:
                continue
            same = unit.same_values[number] if unit else None
            unread[number] = UnreadRank(representative, same if same in peers else None)
        return unread

    def ask(
        self, question: Callable[[Rank, Event], Answer], calls: Mapping[int, tuple[int, Event]]
    ) -> dict[int, Answer]:
        """Have workers ask unread ranks a question about one call each.

        For each such rank, `calls` has a read rank that behaved like it, and that rank's call.
        """
        if self._profiles is None or not calls:
            return {}
        read_calls = dict(calls.values())
        contexts = {n: _context_of(self.read.ranks[n], call) for n, call in read_calls.items()}
        tasks = []
        for number, (representative, _) in calls.items():
            tables = self._profiles.run.ranks[number].file.tables
            tasks.append(_RankQuestion(number, tables, contexts[representative]))
        answers = map_ranks(
            self._profiles.executor,
            partial(_ask_on_worker, question),
            tasks,
            label="hearing all ranks",
            seconds=COST_WITH_EVENTS * seconds_to_index(task.tables for task in tasks),
        )
        return {number: answer for answer, number in zip(answers, calls, strict=True)}


def sample_ranks(run: Run, executor: Executor | None, named: Iterable[int] = ()) -> RankSample:
    """Choose the ranks to read, which include the `named` ones. Without an executor it is all."""
    if executor is None or len(run.ranks) < _MIN_RANKS_TO_SAMPLE:
        return RankSample(run, run)
    profiles = _ProfiledRun(run, executor)
    times = _unit_counts(profiles.units)

    selections = []
    for unit, selection in profiles.units.items():
        if times[unit] and len(selection.same_behaviour) > 1:
            selections.append(selection)
    selections += profiles.behaviours.values()
    needed = set(named)
    if profiles.undeclared:
        needed |= profiles.undeclared.near_replicas
    for selection in selections:
        needed |= selection.needed
    for selection in selections:
        needed.update(selection.second_ranks(needed))

    read = partial_run(run, needed)
    # Inferred from the read ranks alone, the groups would be too small.
    set_cached(inferred_replicas, read, profiles.undeclared.groups if profiles.undeclared else {})
    whole = with_stand_ins(run, read, profiles.same_behaviour())
    return RankSample(whole, read, {} if named else times, profiles)


def _unit_counts(units: Mapping[Hashable, UnitSelection]) -> dict[Hashable, int]:
    """Let the first unit of each shape whose ranks all agree count for all such units."""
    counts = dict.fromkeys(units, 0)
    first_of_shape: dict[Hashable, Hashable] = {}
    for unit, selection in units.items():
        counted_as = (
            first_of_shape.setdefault(selection.shape, unit) if selection.all_agree else unit
        )
        counts[counted_as] += 1
    return counts


class _ProfiledRun:
    """The selections that result from profiling every rank of a run.

    Profiling begins in the cheapest way. It starts over with inferred replicas if a rank has
    undeclared weights, and with all fingerprints if roll-up hashes turn out to be too coarse.
    """

    def __init__(self, run: Run, executor: Executor) -> None:
        self.run = run
        self.executor = executor
        self.undeclared: UndeclaredReplicas | None = None
        self.units: dict[Hashable, UnitSelection] = {}
        self.behaviours: dict[int, UnitSelection] = {}  # of the ranks that behaved alike
        in_detail = False
        while not self._try_to_profile(in_detail):
            if any(selection.is_too_coarse for selection in self.units.values()):
                in_detail = True
            else:
                self.undeclared = find_undeclared_replicas(run, executor)

    def same_behaviour(self) -> dict[int, int]:
        """Return, for each rank, the lowest rank that behaved like it."""
        lowest: dict[int, int] = {}
        for selection in self.behaviours.values():
            lowest |= selection.same_behaviour
        return lowest

    def _try_to_profile(self, in_detail: bool) -> bool:
        """Return False as soon as a rank shows that it takes a more expensive way."""
        self.units = defaultdict(UnitSelection)
        self.behaviours = defaultdict(UnitSelection)
        tasks = self._tasks(in_detail)
        seconds = seconds_to_index(task.tables for task in tasks)
        if in_detail:
            seconds *= _COST_IN_DETAIL
        results = map_ranks(
            self.executor, profile_rank, tasks, label="reading ranks", seconds=seconds
        )
        with closing(results):
            for profile, task in zip(results, tasks, strict=True):
                if profile.has_undeclared_weights and self.undeclared is None:
                    return False
                hyperparameters = profile.hyperparameters
                self.behaviours[hyperparameters.behaviour].add(task.number, hyperparameters)
                for unit, values in profile.units.items():
                    selection = self.units[unit]
                    selection.add(task.number, values)
                    if selection.is_too_coarse:
                        return False
                    if len(selection.same_behaviour) == len(unit.ranks):
                        selection.forget_hashes()
        return True

    def _tasks(self, in_detail: bool) -> list[ProfileTask]:
        inferred: dict[int, list[ReplicaGroup]] = defaultdict(list)
        if self.undeclared:
            for groups in self.undeclared.groups.values():
                for group in groups:
                    for number in group.ranks:
                        inferred[number].append(group)
        ranks = self.run.ranks.items()
        return [ProfileTask(n, rank.file.tables, inferred[n], in_detail) for n, rank in ranks]


def _context_of(rank: Rank, call: Event) -> _CallContext:
    index = index_of(rank)
    starts = [0, *index.steps["stop"].tolist()]  # of each step, and then the end of the file
    start = starts[max(call.step - 1, 0)]
    stop = starts[min(call.step + 2, len(starts) - 1)]
    return _CallContext(*index.calls.seqs.searchsorted([start, call.seq, stop]).tolist())


def _ask_on_worker(question: Callable[[Rank, Event], Answer], task: _RankQuestion) -> Answer:
    calls = index_of(Rank(task.number, TraceFile(task.tables))).calls
    seqs = calls.seqs.tolist()
    start, place, stop = task.context
    # The stretch includes the events between the table's calls, at both of its ends.
    first_row = seqs[start - 1] + 1 if start > 0 else 0
    stop_row = seqs[stop] if stop < len(seqs) else task.tables.length("events")
    rank = partial_rank(task.number, calls, range(first_row, stop_row))
    events = {event.seq: event for event in rank.events}
    return question(rank, events[seqs[place]])
