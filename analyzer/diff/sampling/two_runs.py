"""Chooses the pairs of ranks that a bit-for-bit diff of two large runs must read.

Each rank is compared with the rank of the same number in the other run. Workers find where each
pair differs, and the diff reads one pair for each way of differing, or a few if the values vary.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.compare.calls import COMPARED_KINDS
from ranktrace._analyzer.compare.hyperparameters import BETWEEN_RUNS
from ranktrace._analyzer.diff.sampling.partial_runs import partial_run, with_stand_ins
from ranktrace._analyzer.diff.sampling.rank_tasks import behaviour_hash, map_ranks, seconds_to_index
from ranktrace._analyzer.diff.sampling.selection import MAX_MEASURED_RANKS
from ranktrace._analyzer.trace.index.calls import has_role
from ranktrace._analyzer.trace.index.columns import stable_hash
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import DEEP_KINDS, Kind, Role

_KINDS = COMPARED_KINDS | DEEP_KINDS | {Kind.LOAD_FILE, Kind.TAKE_STATE, Kind.SAVE_FILE}
# The diff reports how far apart these are.
_MEASURED_ROLES = (Role.WEIGHT, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)
# These may differ without any effect, so a later difference can be the first that counts.
_POSSIBLY_HARMLESS_ROLES = (Role.RNG_BEFORE, Role.RNG_AFTER, Role.SENT, Role.RECEIVED)


class PairSample(NamedTuple):
    """The ranks of two runs that a diff reads."""

    wholes: tuple[Run, Run]  # all ranks, with stand-ins for the unread ones
    read: tuple[Run, Run]
    times: Counter[int]  # for how many ranks each one that is read counts
    begin_alike: bool  # whether every pair starts with the same weights
    is_measured: bool  # whether every unread pair's differing values are those of a read pair


class _PairProfile(NamedTuple):
    """What a worker reports of one pair of ranks."""

    behaviour: int  # a hash of what both ranks did, and of where they differ
    values: int  # a hash of the weights and gradients that differ
    begin_alike: bool


def sample_pairs(ours: Run, theirs: Run, executor: Executor) -> PairSample:
    """Choose the pairs to read. A rank that only one run has is always read."""
    numbers = [number for number in ours.ranks if number in theirs.ranks]
    our_tables = [ours.ranks[number].file.tables for number in numbers]
    their_tables = [theirs.ranks[number].file.tables for number in numbers]
    profiles = map_ranks(
        executor,
        _profile_pair,
        list(zip(our_tables, their_tables, strict=True)),
        label="reading ranks",
        seconds=seconds_to_index(our_tables + their_tables),
    )

    chosen: dict[int, dict[int, int]] = defaultdict(dict)  # ranks, by behaviour and then by values
    representatives: dict[int, int] = {}
    begin_alike = True
    is_measured = True
    for profile, number in zip(profiles, numbers, strict=True):
        by_values = chosen[profile.behaviour]
        if len(by_values) < MAX_MEASURED_RANKS:
            by_values.setdefault(profile.values, number)
        if profile.values in by_values:
            representatives[number] = by_values[profile.values]
        else:
            representatives[number] = min(by_values.values())
            is_measured = False
        begin_alike &= profile.begin_alike

    our_part = partial_run(ours, {representatives.get(n, n) for n in ours.ranks})
    their_part = partial_run(theirs, {representatives.get(n, n) for n in theirs.ranks})
    our_whole = with_stand_ins(ours, our_part, representatives)
    their_whole = with_stand_ins(theirs, their_part, representatives)
    times = Counter(representatives.values())
    return PairSample(
        (our_whole, their_whole), (our_part, their_part), times, begin_alike, is_measured
    )


class _PairedRank:
    """The calls and all readings of one rank of a pair."""

    def __init__(self, tables: Tables) -> None:
        rank = Rank(0, TraceFile(tables))
        self.calls = index_of(rank).calls_with(_KINDS)
        self.readings = self.calls.readings(frozenset(Role))
        pattern = self.calls.reading_pattern(self.readings)
        self.reading_pattern = np.column_stack([pattern, self.readings["count"]])
        behaviour = behaviour_hash(rank, self.calls, self.readings)
        self.behaviour = stable_hash(behaviour, self.reading_pattern)

    def first_weights(self) -> list[int]:
        """Return the roll-ups of the weights that the first call to read any has read."""
        rows = np.flatnonzero(has_role(self.readings, Role.WEIGHT))
        if not len(rows):
            return []
        places = self.readings["place"][rows]
        return list(self.readings["rollup"][rows[places == places[0]]])


def _profile_pair(item: tuple[Tables, Tables]) -> _PairProfile:
    a, b = map(_PairedRank, item)
    paired_calls = _common_prefix_length(a.calls.pattern, b.calls.pattern)
    paired_readings = min(
        _common_prefix_length(a.reading_pattern, b.reading_pattern),
        int(a.readings["place"].searchsorted(paired_calls)),
    )

    behaviour: list[object] = [a.behaviour, b.behaviour, paired_calls]
    values = []
    for ours, theirs in ((a, b), (b, a)):
        readings = ours.readings
        differs = _differing(readings["rollup"], theirs.readings["rollup"], paired_readings)
        values.append(readings["rollup"][differs & has_role(readings, *_MEASURED_ROLES)])

        # What decides the answer is the first difference of each role, and all harmless ones.
        rows = np.flatnonzero(differs)
        _, first_of_each_role = np.unique(readings["role"][rows], return_index=True)
        behaviour.append(rows[first_of_each_role])
        behaviour.append(np.flatnonzero(differs & has_role(readings, *_POSSIBLY_HARMLESS_ROLES)))
        our_groups = ours.calls.hyperparameter_hashes(BETWEEN_RUNS.counts)
        their_groups = theirs.calls.hyperparameter_hashes(BETWEEN_RUNS.counts)
        differing_groups = _differing(our_groups, their_groups, paired_calls)
        behaviour.append(np.flatnonzero(differing_groups)[:1].tolist())
    begin_alike = a.first_weights() == b.first_weights()
    return _PairProfile(stable_hash(*behaviour), stable_hash(*values), begin_alike)


def _common_prefix_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    """Return how many rows two matrices have in common at their start."""
    length = min(len(ours), len(theirs))
    differing_rows = np.flatnonzero((ours[:length] != theirs[:length]).any(axis=1))
    return int(differing_rows.min(initial=length))


def _differing(ours: np.ndarray, theirs: np.ndarray, paired: int) -> np.ndarray:
    """Return a mask of our values that differ. The first `paired` have counterparts.

    After those the calls no longer correspond, and a value differs if the other side never has it.
    """
    unpaired = ~np.isin(ours[paired:], theirs[paired:])
    return np.concatenate([ours[:paired] != theirs[:paired], unpaired])
