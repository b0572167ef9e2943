"""Holds what a tape's run computes against the fingerprints that were taped."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from ranktrace._replay.capsule.arguments import unexpanded
from ranktrace._replay.capsule.index import Mark
from ranktrace._replay.capsule.result import Call, Difference, Results
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.fingerprint import FINGERPRINT, distance

ROLES = ("loss", "gradient", "weight")

_TOLERANCE, _TOLERANCE_OF_HALVES = 1e-3, 5e-2
_HUGE = 1e4  # as in an attention mask, which would drown all that it is taken together with
_TINY = 1e-30  # below this, a sketch has no digits


class Comparison:
    """Tensors are judged in groups. Alone, one that is all rounding noise would never be close."""

    def __init__(self, taped: np.ndarray) -> None:
        self.compared = self.differing = 0
        self.first: Difference | None = None
        self.tolerance = _TOLERANCE
        self._taped = taped
        self._groups: dict[str, list[tuple[np.void, np.void]]] = defaultdict(list)
        self._alone = 0.0  # the largest distance of those that fit no group
        self._results = {role: Results(role, 0, 0, []) for role in ROLES}

    def add_output(self, call: Call, phase: str, row: int, tensor: torch.Tensor) -> None:
        self.compared += 1
        if (apart := self._add(phase, row, tensor)) is not None:
            self.differing += 1
            self.first = self.first or Difference(call, apart)

    def add_mark(self, mark: Mark, tensor: torch.Tensor | None) -> None:
        if (results := self._results.get(mark.role)) is None:
            return
        results.total += 1
        if tensor is not None and mark.fingerprint is not None:
            results.recomputed += 1
            if self._add(mark.role, mark.fingerprint, tensor) is not None:
                results.differing.append(mark.name)

    def add_departure(self, call: Call) -> None:
        """It raised and should not have, or the reverse, or it returned another shape."""
        self._alone = math.inf
        self.first = self.first or Difference(call, math.inf)

    def allow_for_halves(self) -> None:
        self.tolerance = _TOLERANCE_OF_HALVES

    def results(self) -> list[Results]:
        return [results for results in self._results.values() if results.total]

    def verdict(self) -> tuple[str, float]:
        """The match, and the largest distance of any group."""
        if self.first is None and not any(results.differing for results in self.results()):
            return "exact", 0.0
        groups = (zip(*pairs, strict=True) for pairs in self._groups.values())
        worst = max([self._alone, *(_distance(*group) for group in groups)])
        return "close" if worst <= self.tolerance else "different", worst

    def _add(self, group: str, row: int, tensor: torch.Tensor) -> float | None:
        """Its distance, or None if it has the same bits."""
        taped, actual = self._taped[row], fingerprint([unexpanded(tensor).cpu()]).result()[0]
        apart = None if taped["hash"] == actual["hash"] else _distance([taped], [actual])
        if tensor.is_floating_point() or tensor.is_complex():  # an index may well flip
            if tensor.itemsize <= 2:
                self.allow_for_halves()
            if max(taped["max_abs"], actual["max_abs"]) < _HUGE and apart != math.inf:
                self._groups[group].append((taped, actual))
            else:
                self._alone = max(self._alone, apart or 0)
        return apart


def _distance(taped: Sequence[np.void], actual: Sequence[np.void]) -> float:
    """Of the finite elements, if equally many are not."""
    pair = np.stack([np.array(list(rows), FINGERPRINT) for rows in (taped, actual)])
    if (pair["nonfinite"][0] != pair["nonfinite"][1]).any():
        return math.inf
    pair["nonfinite"] = 0
    pair = pair[:, ~(pair["norm"].max(axis=0) < _TINY)]
    if not np.isfinite(pair["sketch"]).all():  # it overflowed, which leaves the norms
        norms = np.hypot.reduce(pair["norm"], axis=1)
        apart = float(abs(norms[0] - norms[1]) / norms.max())
    else:
        apart = distance(pair[0], pair[1])
    return math.inf if math.isnan(apart) else apart
