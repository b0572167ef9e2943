"""The result of a diff."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tracer.format.vocabulary import Kind, Role

from ..differences import Difference
from ..events import Event
from ..hyperparameters import Groups, changes
from ..run import Run

# What a diff calls the tensors of each role; the others go by the role's name.
_KINDS = {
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


@dataclass(frozen=True)
class Divergence:
    """One place at which the two sides differ."""

    rank: int  # of the first side
    event: Event
    role: str  # empty where a call is missing or ends differently
    name: str
    distance: float  # of the named value; NaN if unknown
    tensors: Difference | None = None  # all that were read with it
    values: tuple[str, str] | None = None  # where they are not tensors

    @property
    def step(self) -> int:
        return self.event.step

    @property
    def kind(self) -> str:
        return kind_of(self.role)

    @property
    def order(self) -> tuple[int, int, int]:
        early = not self.role or self.role == Role.HYPERPARAMETER
        position = self.event.seq if early else self.event.position(self.role)
        return self.step, position, _ORDER.get(self.role, -1)


class Growth(NamedTuple):
    step: int
    gradients: float | None  # None where they are equal or were not compared
    weights: float | None


@dataclass
class Comparison:
    sides: tuple[str, str]
    divergences: list[Divergence] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)  # values, by kind
    notes: list[str] = field(default_factory=list)
    runs: tuple[Run, ...] = ()  # of the sides; the first is that of the divergences' events

    @property
    def equal(self) -> bool:
        return not self.divergences

    @property
    def first(self) -> Divergence | None:
        """Within a step, each rank's own work comes before what it hears from the others."""
        earliest: dict[int, Divergence] = {}
        for divergence in sorted(self.divergences, key=lambda each: each.order):
            earliest.setdefault(divergence.rank, divergence)
        return min(earliest.values(), key=lambda e: (e.step, _ORDER.get(e.role, -1)), default=None)

    @property
    def growth(self) -> list[Growth]:
        """The last distance that each step shows; over several ranks, the largest."""
        last: dict[tuple[int, str, int], Difference] = {}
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
        return [Growth(s, d.get("gradient"), d.get("weight")) for s, d in sorted(by_step.items())]

    def add_tensors(self, rank: int, event: Event, role: str, tensors: Difference) -> None:
        self.compared[kind_of(role)] += tensors.compared
        if tensors:
            name, distance = next(iter(tensors.tensors.items()))
            name = event.subject if kind_of(role) == "collective" else name
            self.divergences.append(Divergence(rank, event, role, name, distance, tensors))

    def add_hyperparameters(self, rank: int, event: Event, ours: Groups, theirs: Groups) -> None:
        role = Role.HYPERPARAMETER
        self.compared[role] += sum(map(len, ours))
        for name, old, new, distance in changes(ours, theirs)[:1]:
            self.divergences.append(Divergence(rank, event, role, name, distance, None, (old, new)))

    def add_calls(self, rank: int, event: Event, ours: str, theirs: str) -> None:
        """The sides did different things at this event."""
        name, values = f"{event.kind} {event.subject}".strip(), (ours, theirs)
        self.divergences.append(Divergence(rank, event, "", name, float("nan"), None, values))


def kind_of(role: str) -> str:
    return next((kind for each, kind in _KINDS.items() if each == role), str(role) or "call")
