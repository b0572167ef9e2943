"""What comparisons produce.

A comparison is a generator of observations: a `Divergence` wherever the two sides differ, a
`ValuesCompared` for what it looked at, and a `ComparisonNote` for what the user should also know.
`collect` gathers them into a `ComparisonOutcome`. None of these changes once it is made.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import TensorDifferences
from ranktrace._analyzer.compare.hyperparameters import (
    KeyScope,
    ParamGroups,
    hyperparameter_changes,
)
from ranktrace._analyzer.compare.unsharded import UnshardedByName
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._tracer.format.vocabulary import Role

# These stand in place of a role, for a divergence that is in no tensor that was read.
CALL = ""  # a call is missing, or ends differently
PARAMETER = "parameter"  # one side lacks a parameter, or has it in another shape
CHECKPOINT = "checkpoint"  # a resume did not restore some state

# The `values` of a divergence in which only one side has applied an update.
UPDATE_VERBS = {StepEnding.UPDATE: "applied", StepEnding.SKIPPED: "skipped"}

_KIND_BY_ROLE: dict[str, str] = {
    CALL: "call",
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
# Roles are declared in the order in which a training step produces their values.
_ROLE_ORDER = {str(role): index for index, role in enumerate(Role)}


def kind_of_role(role: str) -> str:
    """Return what the output calls the values of a role, such as `gradient`."""
    return _KIND_BY_ROLE.get(role, str(role))


class RankEvent(NamedTuple):
    """An event, with the rank whose trace holds it."""

    rank: Rank
    event: Event


class ExecutionOrder(NamedTuple):
    """Sorts the divergences of one rank by when they arose."""

    step: int
    seq: int
    role: int


@dataclass(frozen=True)
class Divergence:
    """One place at which two sides differ. The sides are two ranks, runs or replays."""

    rank: int  # of the first side
    event: Event  # of the first side
    role: str  # a `Role`, or one of CALL, PARAMETER and CHECKPOINT
    name: str  # of the tensor, hyperparameter or call
    distance: float = math.nan  # of the named value; NaN if unknown
    tensors: TensorDifferences | None = None  # all that were read together with the named one
    values: tuple[str, str] | None = None  # of the two sides, where they are not tensors
    other: RankEvent | None = None  # the counterpart on the second side
    side: int = 0  # the side whose source line tells more
    peers: Mapping[int, Event] | None = (
        None  # within a run, the call of each rank that should agree
    )
    unit: Hashable = None  # within a run, the replicas or the process group in which it was found
    unsharded: tuple[UnshardedByName, UnshardedByName] | None = None  # if shards were added up
    step_override: int | None = None  # its step, if that is not the event's

    @property
    def step(self) -> int:
        """The step in which the sides differ."""
        return self.event.step if self.step_override is None else self.step_override

    @property
    def site(self) -> Event:
        """The call whose source line is shown."""
        return self.other.event if self.other and self.side else self.event

    @property
    def kind(self) -> str:
        """What differs, in the output's words: `call`, `gradient`, `weight` and so on."""
        return kind_of_role(self.role)

    @property
    def joint_distance(self) -> float:
        """The distance of all tensors that were read together. NaN if it is not of tensors."""
        return self.tensors.distance if self.tensors else math.nan

    @property
    def order(self) -> ExecutionOrder:
        """When it arose on its rank."""
        if self.role in (CALL, Role.HYPERPARAMETER, PARAMETER, CHECKPOINT):
            seq = self.event.seq
        else:
            seq = self.event.position(self.role)
        return ExecutionOrder(self.step, seq, _ROLE_ORDER.get(self.role, -1))


def in_execution_order(divergences: Iterable[Divergence]) -> list[Divergence]:
    """Sort divergences by when they arose on their ranks."""
    return sorted(divergences, key=lambda divergence: divergence.order)


def first_divergence(divergences: Iterable[Divergence]) -> Divergence | None:
    """Return the earliest divergence.

    Ranks share no clock, so within a step they are ordered by role: a rank's own work comes before
    what it receives from the others.
    """
    earliest_by_rank: dict[int, Divergence] = {}
    for divergence in in_execution_order(divergences):
        earliest_by_rank.setdefault(divergence.rank, divergence)
    earliest = earliest_by_rank.values()
    return min(earliest, key=lambda each: (each.step, each.order.role), default=None)


class ValuesCompared(NamedTuple):
    """Says that some values of one kind were compared, whether or not they differ."""

    kind: str
    number: int


class ComparisonNote(NamedTuple):
    """A sentence for the user, such as on what could not be compared."""

    text: str


Observation = Divergence | ValuesCompared | ComparisonNote


class ComparisonOutcome(NamedTuple):
    """All observations of a comparison, by their type."""

    divergences: list[Divergence]
    compared: Counter[str]  # how many values, by kind
    notes: list[str]


def collect(observations: Iterable[Observation]) -> ComparisonOutcome:
    """Run a comparison to its end."""
    outcome = ComparisonOutcome([], Counter(), [])
    for observation in observations:
        if isinstance(observation, ValuesCompared):
            outcome.compared[observation.kind] += observation.number
        elif isinstance(observation, Divergence):
            outcome.divergences.append(observation)
        else:
            outcome.notes.append(observation.text)
    return outcome


def counted_times(times: int, observations: Iterable[Observation]) -> Iterator[Observation]:
    """Multiply the counts of a comparison that stands for several that are known to be alike."""
    for observation in observations:
        if isinstance(observation, ValuesCompared):
            yield ValuesCompared(observation.kind, times * observation.number)
        else:
            yield observation


class ComparisonSite(NamedTuple):
    """The calls that are being compared. It makes the observations about them.

    The fields are those of `Divergence`.
    """

    rank: int
    event: Event
    other: RankEvent | None = None
    peers: Mapping[int, Event] | None = None
    unit: Hashable = None

    def observe_tensors(self, role: str, differences: TensorDifferences) -> Iterator[Observation]:
        """Yield the count of the compared tensors, and a divergence if any of them differs."""
        kind = kind_of_role(role)
        yield ValuesCompared(kind, differences.compared)
        if differences:
            name, distance = next(iter(differences.tensors.items()))
            if kind == "collective":
                name = self.event.subject
            yield self._divergence(role, name, distance, tensors=differences)

    def observe_hyperparameters(
        self, ours: ParamGroups, theirs: ParamGroups, scope: KeyScope
    ) -> Iterator[Observation]:
        """Yield the count of our hyperparameters, and a divergence for the first that differs."""
        yield ValuesCompared(Role.HYPERPARAMETER, sum(map(len, ours)))
        if changes := hyperparameter_changes(ours, theirs, scope):
            change = changes[0]
            values = (change.old, change.new)
            yield self._divergence(Role.HYPERPARAMETER, change.name, change.distance, values=values)

    def call_divergence(self, ours: str, theirs: str) -> Divergence:
        """Return a divergence in what the sides did, such as "called" and "not called"."""
        return self._divergence(CALL, call_label(self.event), math.nan, values=(ours, theirs))

    def _divergence(
        self,
        role: str,
        name: str,
        distance: float,
        tensors: TensorDifferences | None = None,
        values: tuple[str, str] | None = None,
    ) -> Divergence:
        return Divergence(
            self.rank,
            self.event,
            role,
            name,
            distance,
            tensors,
            values,
            other=self.other,
            peers=self.peers,
            unit=self.unit,
        )


def call_label(call: Event) -> str:
    """Return the name of a divergence in a call, such as `collective all_reduce`."""
    return f"{call.kind} {call.subject}".strip()
