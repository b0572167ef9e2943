"""The ranks that a diff of two alike runs must read. The others part in the same ways, or not."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.calls import COMPARED_KINDS
from ranktrace._analyzer.diff.sampling.partial_runs import (
    partial_run,
    seconds_for_columns,
    tidily,
    with_stand_ins,
)
from ranktrace._analyzer.diff.sampling.selection import MAX_MEASURED_RANKS
from ranktrace._analyzer.trace.index.calls import DECISIVE, Conduct, has_role
from ranktrace._analyzer.trace.index.columns import Rows, digest
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, Kind, Role

_KINDS = DECISIVE | COMPARED_KINDS | DEEP_KINDS | {Kind.LOAD_FILE, Kind.TAKE_STATE, Kind.SAVE_FILE}
_MEASURED = (Role.WEIGHT, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)
# These may differ to no effect, so a later difference can be the first that counts.
_MAYBE_IDLE = (Role.RNG_BEFORE, Role.RNG_AFTER, Role.SENT, Role.RECEIVED)


class Pairs(NamedTuple):
    wholes: tuple[Run, Run]  # with stand-ins
    read: tuple[Run, Run]
    times: Counter[int]  # for how many ranks each one that is read counts
    begin_alike: bool  # with the same weights
    is_measured: bool  # no unread rank's weights or gradients are apart in a way of their own


class _Profile(NamedTuple):
    form: int  # both ranks' conduct, and where they differ
    values: int  # of the weights and gradients that differ
    begin_alike: bool


def sample_pairs(ours: Run, theirs: Run, executor: Executor) -> Pairs:
    numbers = [number for number in ours.ranks if number in theirs.ranks]
    items = [(ours.ranks[n].file.tables, theirs.ranks[n].file.tables) for n in numbers]
    seconds = seconds_for_columns(tables for item in items for tables in item)
    profiles = executor.map(tidily(_profile), items, label="reading ranks", seconds=seconds)
    holders: dict[int, dict[int, int]] = defaultdict(dict)  # the lowest, by form and values
    like, begin_alike, is_measured = {}, True, True
    for found, number in zip(profiles, numbers, strict=True):
        known = holders[found.form]
        if len(known) < MAX_MEASURED_RANKS:
            known.setdefault(found.values, number)
        like[number] = known.get(found.values, next(iter(known.values())))
        is_measured &= found.values in known
        begin_alike &= found.begin_alike
    a, b = (partial_run(run, {like.get(n, n) for n in run.ranks}) for run in (ours, theirs))
    wholes = with_stand_ins(ours, a, like), with_stand_ins(theirs, b, like)
    return Pairs(wholes, (a, b), Counter(like.values()), begin_alike, is_measured)


class _Side:
    def __init__(self, tables: Tables) -> None:
        self.conduct = conduct = Conduct(TraceFile(tables), _KINDS)
        self.readings = conduct.readings(frozenset(Role))
        self.slots = np.column_stack([conduct.slots(self.readings), self.readings["count"]])
        self.digest = digest(conduct.digest(self.readings), self.slots)

    @property
    def first_weights(self) -> list[int]:
        weights = has_role(self.readings, Role.WEIGHT)
        places = self.readings["place"][weights]
        return list(self.readings["rollup"][weights][places == places[:1].sum()])


def _profile(item: tuple[Tables, Tables]) -> _Profile:
    a, b = map(_Side, item)
    calls = _common_length(a.conduct.rows, b.conduct.rows)
    paired = min(_common_length(a.slots, b.slots), int(a.readings["place"].searchsorted(calls)))
    form, values = [a.digest, b.digest, calls], []
    for ours, theirs in ((a, b), (b, a)):
        differs = _differing(ours.readings["rollup"], theirs.readings["rollup"], paired)
        form.append(digest(*_where(ours.readings, differs)))
        values.append(ours.readings["rollup"][differs & has_role(ours.readings, *_MEASURED)])
        rates = _differing(ours.conduct.hyperparameters, theirs.conduct.hyperparameters, calls)
        form.append(digest(np.flatnonzero(rates)[:1]))
    return _Profile(digest(form), digest(*values), a.first_weights == b.first_weights)


def _common_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    length = min(len(ours), len(theirs))
    return int(np.flatnonzero((ours[:length] != theirs[:length]).any(axis=1)).min(initial=length))


def _differing(ours: np.ndarray, theirs: np.ndarray, paired: int) -> np.ndarray:
    """Where the calls no longer correspond, a value differs if the other side never has it."""
    rest = ~np.isin(ours[paired:], theirs[paired:])
    return np.concatenate([ours[:paired] != theirs[:paired], rest])


def _where(readings: Rows, differs: np.ndarray) -> Iterator[np.ndarray]:
    yield np.flatnonzero(differs & has_role(readings, *_MAYBE_IDLE))
    rows = np.flatnonzero(differs)
    yield rows[np.unique(readings["role"][rows], return_index=True)[1]]
