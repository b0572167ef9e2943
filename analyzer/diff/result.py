"""The result of a diff."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.hyperparameters import ParamGroups, hyperparameter_changes
from ranktrace._analyzer.compare.unsharded import Whole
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
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role

# In place of a role: a parameter that one side lacks, and state that a resume did not restore.
PARAMETER, CHECKPOINT = "parameter", "checkpoint"

# What a diff calls the tensors of each role; the others go by the role's name.
_KINDS: dict[str, str] = {
    Role.RNG_BEFORE: "rng",
    Role.RNG_AFTER: "rng",
    Role.CARRIED_GRADIENT: "gradient",
    Role.LOCAL_GRADIENT: "gradient",
    Role.APPLIED_GRADIENT: "gradient",
    Role.UPDATED_WEIGHT: "weight",
    Role.UPDATED_BUFFER: "buffer",
    Role.SENT: "collective",
    Role.RECEIVED: "collective",
}
_ORDER = {str(role): index for index, role in enumerate(Role)}


class RankEvent(NamedTuple):
    rank: Rank
    event: Event


@dataclass(frozen=True)
class Divergence:
    """One place at which the two sides differ."""

    rank: int  # of the first side
    event: Event
    role: str  # empty where a call is missing or ends differently
    name: str
    distance: float  # of the named value; NaN if unknown
    tensors: TensorDifferences | None = None  # all that were read with it
    values: tuple[str, str] | None = None  # where they are not tensors
    other: RankEvent | None = None  # on the second side
    side: int = 0  # whose line tells more
    peers: Mapping[int, Event] | None = None  # within a run: of all ranks that should agree
    wholes: tuple[Mapping[str, Whole], Mapping[str, Whole]] | None = None  # if shards were added
    dated: int | None = None  # its step, if that is not the event's
    unit: Hashable = None  # the replicas or the group in which it was found

    @property
    def step(self) -> int:
        return self.event.step if self.dated is None else self.dated

    @property
    def site(self) -> Event:
        """The call to show."""
        return self.other.event if self.other and self.side else self.event

    @property
    def kind(self) -> str:
        return kind_of_role(self.role)

    @property
    def order(self) -> tuple[int, int, int]:
        early = self.role in ("", Role.HYPERPARAMETER, PARAMETER, CHECKPOINT)
        position = self.event.seq if early else self.event.position(self.role)
        return self.step, position, _ORDER.get(self.role, -1)


class StepDistances(NamedTuple):
    step: int
    gradients: float | None  # None where they are equal or were not compared
    weights: float | None


@dataclass
class DiffResult:
    sides: tuple[str, str]
    divergences: list[Divergence] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)  # values, by kind
    notes: list[str] = field(default_factory=list)
    runs: tuple[Run, ...] = ()  # of the sides; the first is that of the divergences' events
    tolerance: DiffTolerance = field(default_factory=DiffTolerance)
    measured: list[StepDistances] = field(default_factory=list)  # also within the tolerance
    rates: dict[int, LearningRatePair] = field(default_factory=dict)  # by step, if they ever differ
    setup: list[SetupDifference] = field(default_factory=list)
    order: list[CallHunk] = field(default_factory=list)
    expected: list[ExpectedDifference] = field(default_factory=list)  # only on request
    resume: ResumeSummary | None = None
    stops: list[AbnormalEnd] = field(default_factory=list)  # of the sides that hung or died
    ranks: list[int] = field(default_factory=list)  # those compared, if they are of one run
    # The rest explains the first divergence.
    origin: DivergenceOrigin | None = None
    module: str | None = None
    groups: list[list[int]] = field(default_factory=list)  # of ranks that agree, largest first
    blame: list[int] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)  # the user's tensors in a collective's payload
    elements: ElementwiseDiff | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def equal(self) -> bool:
        return not self.divergences and self.stop is None

    @property
    def stop(self) -> AbnormalEnd | None:
        """The earliest that counts. A run that another resumes may well have been killed."""
        stops = [each for each in self.stops if not self.resume or each.run is self.runs[1]]
        return min(stops, key=lambda each: each.step, default=None)

    @property
    def first(self) -> Divergence | None:
        """Within a step, each rank's own work comes before what it hears from the others."""
        earliest: dict[int, Divergence] = {}
        for divergence in sorted(self.divergences, key=lambda each: each.order):
            earliest.setdefault(divergence.rank, divergence)
        return min(earliest.values(), key=lambda e: (e.step, _ORDER.get(e.role, -1)), default=None)

    @property
    def growth(self) -> list[StepDistances]:
        """The last distance that each step shows; over several ranks, the largest."""
        if self.measured:
            return [each for each in self.measured if each[1:] != (None, None)]
        last: dict[tuple[int, str, int], TensorDifferences] = {}
        for each in sorted(self.divergences, key=lambda each: each.order):
            if (
                each.tensors
                and each.kind in ("gradient", "weight")
                and each.event.kind != Kind.EXIT
            ):
                last[each.step, each.kind, each.rank] = each.tensors
        by_step: dict[int, dict[str, float]] = {}
        for (step, kind, _), tensors in sorted(last.items(), key=lambda item: item[1].size):
            by_step.setdefault(step, {})[kind] = tensors.distance
        return [
            StepDistances(s, d.get("gradient"), d.get("weight")) for s, d in sorted(by_step.items())
        ]

    @property
    def later(self) -> list[Divergence]:
        """Where each of the things that decide a training first differs, after the first."""
        first, found = self.first, {}
        for each in sorted(self.divergences, key=lambda each: each.order, reverse=True):
            found["input" if each.kind in ("batch", "sample") else each.kind] = each
        kinds = ("call", "input", "hyperparameter", "gradient", "weight")
        chosen = (found[kind] for kind in kinds if kind in found)
        later = (each for each in chosen if first and each.kind != first.kind)
        return sorted(later, key=lambda each: each.order)

    def run_of(self, divergence: Divergence) -> Run | None:
        """That of its site."""
        return self.runs[-divergence.side] if self.runs else None

    @contextmanager
    def against(self, other: RankEvent, peers: Mapping[int, Event] | None = None) -> Iterator[None]:
        """Give the divergences that are added inside their counterpart."""
        count = len(self.divergences)
        yield
        added = self.divergences[count:]
        self.divergences[count:] = [replace(each, other=other, peers=peers) for each in added]

    @contextmanager
    def within(self, unit: Hashable, times: int) -> Iterator[None]:
        """What is compared inside is of one unit, and counts for `times` that are alike."""
        count, before = len(self.divergences), self.compared.copy()
        yield
        for kind, total in self.compared.items():
            self.compared[kind] = before[kind] + times * (total - before[kind])
        if unit is not None:
            added = self.divergences[count:]
            self.divergences[count:] = [replace(each, unit=unit) for each in added]

    def add_tensors(self, rank: int, event: Event, role: str, tensors: TensorDifferences) -> None:
        self.compared[kind_of_role(role)] += tensors.compared
        if tensors:
            name, distance = next(iter(tensors.tensors.items()))
            name = event.subject if kind_of_role(role) == "collective" else name
            self.divergences.append(Divergence(rank, event, role, name, distance, tensors))

    def add_hyperparameters(
        self, rank: int, event: Event, ours: ParamGroups, theirs: ParamGroups
    ) -> None:
        role = Role.HYPERPARAMETER
        self.compared[role] += sum(map(len, ours))
        for name, old, new, distance in hyperparameter_changes(ours, theirs)[:1]:
            self.divergences.append(Divergence(rank, event, role, name, distance, None, (old, new)))

    def add_calls(self, rank: int, event: Event, ours: str, theirs: str) -> None:
        """The sides did different things at this event."""
        name, values = f"{event.kind} {event.subject}".strip(), (ours, theirs)
        self.divergences.append(Divergence(rank, event, "", name, float("nan"), None, values))


def kind_of_role(role: str) -> str:
    return _KINDS.get(role, str(role) or "call")
