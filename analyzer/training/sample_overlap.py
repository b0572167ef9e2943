"""Measures how many of an evaluation's samples were trained on, and how many could be by chance.

Nothing here holds an event, so that the trained samples of several ranks can be put together.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.training.sample_uses import SamplesEvent
from ranktrace._tracer.format.sample_statistics import LABEL_BITS, OverallStatistics
from ranktrace._tracer.format.vocabulary import Role

# Real datasets have about 1% of duplicates.
_MIN_LEAKED_SHARE = 0.04
_MIN_LEAKED_SAMPLES = 4
_MIN_LEAKED_DISCRETE_SAMPLES = 8
_MIN_TIMES_CHANCE = 4
# With more repeats than this within one evaluation, there are only few possible samples.
_MIN_DISTINCT_SHARE = 0.5
# Measurements with this many different values do not recur by chance, unless most samples recur.
_MIN_DISTINCT_VALUES = 0.25
_MIN_UNIQUE_SAMPLES = 0.3
_REPEATS_IN_A_NEW_EPOCH = 1 / 3  # of a batch; with two ranks, half is expected
# One stored sequence may give a training and a validation sample, with different targets.
_MIN_SHARE_WITH_SAME_LABELS = 0.8
_MAX_DEVIATIONS = 4  # of a count from what is expected


class ReadSamples(NamedTuple):
    """The hashes of the samples of one batch or forward pass."""

    step: int
    hashes: np.ndarray


def read_samples(events: Sequence[SamplesEvent]) -> list[ReadSamples]:
    """Return the hashes of those events whose detail has not been dropped."""
    found = []
    for event in events:
        for digest in event.digests(Role.SAMPLE_HASH):
            if digest.tensor_count:
                found.append(ReadSamples(event.step, np.array(digest.hashes, np.uint64)))
    return found


def all_hashes(reads: Sequence[ReadSamples]) -> np.ndarray:
    """Return the hashes of some reads as one array."""
    return np.concatenate([np.zeros(0, np.uint64), *(read.hashes for read in reads)])


def are_measurements(events: Sequence[SamplesEvent]) -> bool:
    """Return whether samples consist of many different values, unlike tokens or categories."""
    for event in events[:1]:
        overall = event.tensors(Role.SAMPLE_STATISTICS).get(("", "overall"))
        if overall and overall.values is not None:
            statistics = OverallStatistics(*overall.values.tolist())
            return statistics.distinct >= _MIN_DISTINCT_VALUES * statistics.examined
    return False


class Overlap(NamedTuple):
    """What is known about one evaluation's distinct samples."""

    examined: int
    trained: int  # at any time
    trained_by_this_rank: int
    trained_before: int  # this evaluation
    leaked: int  # trained on before any evaluation saw them, unlike a pool for pseudo-labels
    is_significant: bool


class TrainedSamples:
    """The samples of one training, by one kind of hash."""

    def __init__(
        self,
        own: Sequence[ReadSamples],
        of_peers: Sequence[ReadSamples],
        evaluated: Sequence[ReadSamples],
        *,
        has_labels: bool,
        are_measurements: bool,
    ) -> None:
        """`has_labels` says that the low bits of each hash are those of the sample's labels."""
        self._shift = np.uint64(LABEL_BITS if has_labels else 0)
        self._are_measurements = are_measurements
        self._own = [ReadSamples(step, hashes >> self._shift) for step, hashes in own]
        self._own_samples = set(all_hashes(self._own).tolist())
        self._with_labels = set(all_hashes([*own, *of_peers]).tolist())
        self._first_trained = self._first_steps([*own, *of_peers])
        self._sorted_first_steps = sorted(self._first_trained.values())
        self._first_evaluated = self._first_steps(evaluated)

    @property
    def count(self) -> int:
        """How many distinct samples are known, on all ranks."""
        return len(self._first_trained)

    @property
    def own_count(self) -> int:
        """How many distinct samples are known on this rank."""
        return len(self._own_samples)

    def count_before(self, step: int) -> int:
        """Return how many distinct samples are known to have been trained on before a step."""
        return bisect_left(self._sorted_first_steps, step)

    def overlap(self, hashes: np.ndarray, step: int, coverage: float) -> Overlap:
        """Compare the samples of an evaluation. `coverage` is the known share of the training's."""
        distinct = np.unique(hashes >> self._shift).tolist()
        trained = 0
        before = 0
        leaked = 0
        for sample in distinct:
            first = self._first_trained.get(sample)
            if first is not None:
                trained += 1
                before += first < step
                leaked += first < self._first_evaluated.get(sample, step)

        with_same_labels = len(self._with_labels.intersection(hashes.tolist()))
        is_significant = (
            len(distinct) >= _MIN_DISTINCT_SHARE * len(hashes)
            and with_same_labels >= _MIN_SHARE_WITH_SAME_LABELS * trained
            and leaked >= max(_MIN_LEAKED_SAMPLES, _MIN_LEAKED_SHARE * coverage * len(distinct))
            and self._exceeds_chance(trained, len(distinct))
        )
        own = len(self._own_samples.intersection(distinct))
        return Overlap(len(distinct), trained, own, before, leaked, bool(is_significant))

    def share_of_repeats(self, step: int) -> float:
        """Estimate the chance that a training sample at this step is one of the known ones.

        That is Good and Turing's estimate, unless the latest read shows that the data has changed.
        """
        _, counts = np.unique(all_hashes(self._own), return_counts=True)
        earlier = [read for read in self._own if read.step < step]
        if not earlier:
            return 0.0
        others = all_hashes([read for read in self._own if read is not earlier[-1]])
        latest = np.isin(earlier[-1].hashes, others).mean()
        return float(min(1 - (counts == 1).sum() / counts.sum(), latest))

    def _exceeds_chance(self, trained: int, examined: int) -> bool:
        """Return whether more samples match than the repeats within one epoch make likely."""
        epoch = self._first_epoch
        _, counts = np.unique(epoch, return_counts=True)
        if self._are_measurements and (counts == 1).sum() >= _MIN_UNIQUE_SAMPLES * len(epoch):
            return True
        equal_pairs = float((counts * (counts - 1) // 2).sum())
        chance_of_a_pair = 2 * (equal_pairs + 1) / len(epoch) ** 2
        expected = examined * chance_of_a_pair * self.count
        return trained >= max(_MIN_LEAKED_DISCRETE_SAMPLES, _MIN_TIMES_CHANCE * expected)

    @cached_property
    def _first_epoch(self) -> np.ndarray:
        seen = set(self._own[0].hashes.tolist())
        for index, read in enumerate(self._own[1:], 1):
            hashes = read.hashes.tolist()
            if sum(each in seen for each in hashes) >= _REPEATS_IN_A_NEW_EPOCH * len(hashes):
                return all_hashes(self._own[:index])
            seen.update(hashes)
        return all_hashes(self._own)

    def _first_steps(self, reads: Sequence[ReadSamples]) -> dict[int, int]:
        first: dict[int, int] = {}
        for step, hashes in sorted(reads, key=lambda read: read.step, reverse=True):
            first.update(dict.fromkeys((hashes >> self._shift).tolist(), step))
        return first


def is_surely_partial(overlap: Overlap, coverage: float) -> bool:
    """Return whether too few samples match for all of them to be training samples."""
    expected = overlap.examined * coverage
    margin = _MAX_DEVIATIONS * math.sqrt(expected * (1 - coverage))
    return expected - overlap.trained >= margin + max(
        _MIN_LEAKED_SAMPLES, _MIN_LEAKED_SHARE * expected
    )
