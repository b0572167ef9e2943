"""The result of a diff, which the text, JSON and HTML renderers read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.divergence import (
    Divergence,
    first_divergence,
    in_execution_order,
)
from ranktrace._analyzer.diff.sections import (
    AbnormalEnd,
    CallHunk,
    DivergenceOrigin,
    ElementwiseDiff,
    ExpectedDifference,
    LearningRatePair,
    ResumeSummary,
    SetupDifference,
)
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind

# The kinds of value that decide how a training goes on.
_DECISIVE_KINDS = ("call", "input", "hyperparameter", "gradient", "weight")


class StepDistances(NamedTuple):
    """How far apart the sides are in one step. None where they are equal or were not compared."""

    step: int
    gradients: float | None
    weights: float | None


@dataclass(frozen=True)
class DivergenceExplanation:
    """What is known about the first divergence, beyond where it is."""

    divergence: Divergence | None = None  # the first, named after the tensor that explains it best
    elements: ElementwiseDiff | None = None
    remarks: list[str] = field(default_factory=list)
    # Between two runs:
    origin: DivergenceOrigin | None = None
    module: str | None = None  # empty if it arose outside all submodules
    # Within one run:
    groups: list[list[int]] = field(default_factory=list)  # of ranks that agree, largest first
    blame: list[int] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)  # the user's tensors in a collective's payload


@dataclass(frozen=True)
class DiffResult:
    """All that a diff says. A replay's verification fills in only the first three fields."""

    sides: tuple[str, str]  # their names, for display
    divergences: Sequence[Divergence] = ()
    compared: Counter[str] = field(default_factory=Counter)  # how many values, by kind
    notes: list[str] = field(default_factory=list)
    runs: tuple[Run, ...] = ()  # of the sides; the first is that of the divergences' events
    explanation: DivergenceExplanation = field(default_factory=DivergenceExplanation)
    order: Sequence[CallHunk] = ()  # where the sides make different calls
    stops: Sequence[AbnormalEnd] = ()  # of the sides that hung or died
    # Within one run:
    ranks: Sequence[int] = ()  # those that were compared
    expected: Sequence[ExpectedDifference] = ()  # only with `--all`
    # Between two runs:
    setup: list[SetupDifference] = field(default_factory=list)
    tolerance: DiffTolerance = field(default_factory=DiffTolerance)
    measured: Sequence[StepDistances] = ()  # if compared by name; also within the tolerance
    rates: Mapping[int, LearningRatePair] = field(default_factory=dict)  # by step, if any differ
    resume: ResumeSummary | None = None

    @property
    def equal(self) -> bool:
        """Whether nothing differs, and neither side hung or died."""
        return not self.divergences and self.stop is None

    @property
    def stop(self) -> AbnormalEnd | None:
        """The earliest abnormal end that counts. A run that is resumed may have been killed."""
        stops = [stop for stop in self.stops if not self.resume or stop.run is self.runs[1]]
        return min(stops, key=lambda stop: stop.step, default=None)

    @cached_property
    def first(self) -> Divergence | None:
        """The earliest divergence."""
        return self.explanation.divergence or first_divergence(self.divergences)

    @property
    def later(self) -> list[Divergence]:
        """The earliest divergence of each decisive kind, other than the kind of the first."""
        if self.first is None:
            return []
        earliest: dict[str, Divergence] = {}
        for divergence in sorted(self.divergences, key=lambda each: each.order, reverse=True):
            is_data = divergence.kind in ("batch", "sample")
            earliest["input" if is_data else divergence.kind] = divergence
        decisive = [earliest[kind] for kind in _DECISIVE_KINDS if kind in earliest]
        return in_execution_order(each for each in decisive if each.kind != self.first.kind)

    @property
    def growth(self) -> list[StepDistances]:
        """The distances of the steps in which gradients or weights differ."""
        if self.measured:
            return [row for row in self.measured if (row.gradients, row.weights) != (None, None)]
        return _growth_of(self.divergences)

    def run_of(self, divergence: Divergence) -> Run | None:
        """Return the run that holds the source line of a divergence."""
        if not self.runs:
            return None
        return self.runs[-1] if divergence.side else self.runs[0]


def _growth_of(divergences: Sequence[Divergence]) -> list[StepDistances]:
    """Take the last distance that each rank shows in a step, and of the ranks the largest."""
    last: dict[tuple[int, str, int], TensorDifferences] = {}
    for each in in_execution_order(divergences):
        if each.tensors and each.kind in ("gradient", "weight") and each.event.kind != Kind.EXIT:
            last[each.step, each.kind, each.rank] = each.tensors
    largest: dict[int, dict[str, float]] = {}
    for (step, kind, _), tensors in sorted(last.items(), key=lambda item: item[1].size):
        largest.setdefault(step, {})[kind] = tensors.distance
    rows = []
    for step, by_kind in sorted(largest.items()):
        rows.append(StepDistances(step, by_kind.get("gradient"), by_kind.get("weight")))
    return rows
