"""Compares what a tape's run computes with the fingerprints that were taped."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from ranktrace._analyzer.compare.distance import fingerprint_distance, unknown_as_largest
from ranktrace._analyzer.compare.tolerance import CAPSULE_CLOSE, CAPSULE_CLOSE_IN_HALF_PRECISION
from ranktrace._replay.capsule.arguments import unexpanded
from ranktrace._replay.capsule.index import MarkEntry
from ranktrace._replay.capsule.run.details import FirstDifference, StepResults
from ranktrace._replay.result import ReplayMatch
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.fingerprint import FINGERPRINT

_RESULT_ROLES = ("loss", "gradient", "weight")
# A tensor with an element this large, as in an attention mask, would drown the rest of its group.
_HUGE = 1e4


class _FingerprintPair(NamedTuple):
    taped: np.void
    actual: np.void


class TapeVerifier:
    """Gathers the differences of a tape's run.

    For the distance, tensors are taken together in groups: the results of the forward ops, of the
    backward ops and of the update, and the losses, the gradients and the weights. Alone, a tensor
    that is all rounding noise would never be close.
    """

    def __init__(self, taped: np.ndarray) -> None:
        self.compared = 0  # ops' outputs
        self.differing = 0
        self.first: FirstDifference | None = None
        self.tolerance = CAPSULE_CLOSE
        self._taped = taped
        self._groups: dict[str, list[_FingerprintPair]] = defaultdict(list)
        self._largest_ungrouped_distance = 0.0
        self._results = {role: StepResults(role) for role in _RESULT_ROLES}

    def add_output(self, op: ObservedOp, phase: str, row: int, tensor: torch.Tensor) -> None:
        """Compare an op's output with a row of the taped fingerprints."""
        self.compared += 1
        distance = self._compare(phase, row, tensor)
        if distance is not None:
            self.differing += 1
            self.first = self.first or FirstDifference(op, distance)

    def add_mark(self, mark: MarkEntry, tensor: torch.Tensor | None) -> None:
        """Count a result of the step, and compare it if the tape has computed it."""
        results = self._results.get(mark.role)
        if results is None:
            return
        results.total += 1
        if tensor is not None and mark.fingerprint is not None:
            results.recomputed += 1
            if self._compare(mark.role, mark.fingerprint, tensor) is not None:
                results.differing.append(mark.name)

    def add_deviation(self, op: ObservedOp) -> None:
        """Note that an op raised and should not have, or the reverse, or gave another shape."""
        self._largest_ungrouped_distance = math.inf
        self.first = self.first or FirstDifference(op, math.inf)

    def allow_for_16_bits(self) -> None:
        """Widen the tolerance, since some of the step is computed with 16-bit precision."""
        self.tolerance = CAPSULE_CLOSE_IN_HALF_PRECISION

    def step_results(self) -> list[StepResults]:
        """Return the counts of losses, gradients and weights, for those that the step has."""
        return [results for results in self._results.values() if results.total]

    def verdict(self) -> tuple[ReplayMatch, float]:
        """Return the match, and the largest distance of any group."""
        if self.first is None and not any(results.differing for results in self.step_results()):
            return ReplayMatch.EXACT, 0.0
        distance = max([self._largest_ungrouped_distance, *map(_distance, self._groups.values())])
        return ReplayMatch.CLOSE if distance <= self.tolerance else ReplayMatch.DIFFERENT, distance

    def _compare(self, group: str, row: int, tensor: torch.Tensor) -> float | None:
        """Return a tensor's own distance, or None if it has the taped bits."""
        taped = self._taped[row]
        actual = fingerprint([unexpanded(tensor).cpu()]).result()[0]
        pair = _FingerprintPair(taped, actual)
        distance = None if taped["hash"] == actual["hash"] else _distance([pair])
        if not tensor.is_floating_point() and not tensor.is_complex():
            return distance  # an index may well flip in a close run, so it counts for no group
        if tensor.itemsize <= 2:
            self.allow_for_16_bits()
        if max(taped["max_abs"], actual["max_abs"]) < _HUGE and distance != math.inf:
            self._groups[group].append(pair)
        else:
            self._largest_ungrouped_distance = max(self._largest_ungrouped_distance, distance or 0)
        return distance


def _distance(pairs: list[_FingerprintPair]) -> float:
    """Return the relative distance of some tensors as one vector; infinite if it is unknown."""
    taped = np.array([pair.taped for pair in pairs], FINGERPRINT)
    actual = np.array([pair.actual for pair in pairs], FINGERPRINT)
    return unknown_as_largest(fingerprint_distance(taped, actual, best_effort=True))
