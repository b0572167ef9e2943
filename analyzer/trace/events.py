"""Joins a file's records into events: each call with its outcome, its callees and its tensors."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, Literal, TypeGuard, TypeVar, overload

from ranktrace._tracer.format import event_details as types
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import (
    Location,
    Reading,
    RecordedTensor,
    TensorKey,
    TraceFile,
)
from ranktrace._tracer.format.vocabulary import Details, Kind, Outcome, Phase, Role

# The types of the details and the outcome of a kind that is asked for.
KindDetails = TypeVar("KindDetails")
KindOutcome = TypeVar("KindOutcome")

_SEQ = attrgetter("seq")
READ_ON_ENTRY = frozenset(
    {
        Role.RNG_BEFORE,
        Role.WEIGHT,
        Role.BUFFER,
        Role.INPUT,
        Role.SAMPLE,
        Role.INNER_INPUT,
        Role.LOSS,
        Role.CARRIED_GRADIENT,
        Role.SENT,
    }
)


def _no_outcome() -> Any:
    return {}


@dataclass(eq=False, slots=True)
class Event(Generic[Details, Outcome]):
    """A call, or something instantaneous.

    An event that was looked up by its kind has that kind's typed `details` and `outcome`, from
    tracer/format/event_details.py. Those of a bare `Event` are not checked.
    """

    seq: int
    kind: str
    subject: str
    details: Details
    stack: tuple[Location, ...]  # the user's frames, innermost first
    thread: int
    start_ns: int
    is_instant: bool
    parent: "Event | None" = field(repr=False)
    link: "Event | None" = field(default=None, repr=False)  # such as what a wait is for
    end_seq: int | None = None  # None while the call has not returned
    end_ns: int | None = None
    outcome: Outcome = field(default_factory=_no_outcome)
    children: list["Event"] = field(default_factory=list, repr=False)
    readings: list[Reading] = field(default_factory=list, repr=False)
    step: int = 0
    predicted_step: int = 0  # as the recorder predicted it; files of tensors are named by this

    @property
    def succeeded(self: "Event") -> bool:
        return self.end_seq is not None and "raised" not in self.outcome

    @property
    def last_seq(self) -> int:
        return self.seq if self.end_seq is None else self.end_seq

    @property
    def seconds(self) -> float | None:
        return None if self.end_ns is None else (self.end_ns - self.start_ns) / 1e9

    @property
    def name(self: "Event") -> str:
        """`forward Autoencoder.encoder`, `all_reduce`."""
        if self.kind in (Kind.COLLECTIVE, Kind.OP):
            return self.subject
        if self.kind == Kind.FORWARD:
            path = (
                [self.subject, self.details["module"]] if self.subject else [self.details["class"]]
            )
            return f"forward {'.'.join(filter(None, path))}"
        return f"{self.kind} {self.subject}".strip()

    def spans(self, other: "Event") -> bool:
        """Whether `other` began while this was open, be it a callee or not."""
        return self.seq < other.seq and (self.end_seq is None or other.seq < self.end_seq)

    def ancestors(self) -> Iterator["Event"]:
        event = self.parent
        while event is not None:
            yield event
            event = event.parent

    @overload
    def inside(
        self, kind: Kind[KindDetails, KindOutcome], /
    ) -> "Event[KindDetails, KindOutcome] | None": ...

    @overload
    def inside(self, kind: Kind, other: Kind, /, *more: Kind) -> "Event | None": ...

    def inside(self, /, *kinds: Kind) -> "Event | None":
        """The outermost enclosing call of one of these kinds."""
        found, event = None, self.parent
        while event is not None:
            found, event = event if event.kind in kinds else found, event.parent
        return found

    def descendants(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> Iterator["Event[KindDetails, KindOutcome]"]:
        for child in self.children:
            if child.kind == kind:
                yield child
            if child.children:
                yield from child.descendants(kind)

    def readings_of(self, role: str, owner: str | None = None) -> list[Reading]:
        return [r for r in self.readings if r.role == role and owner in (None, r.owner)]

    def tensors(self, role: str, owner: str | None = None) -> dict[TensorKey, RecordedTensor]:
        """By owner and name."""
        return {
            (reading.owner, name): tensor
            for reading in self.readings_of(role, owner)
            for name, tensor in reading.tensors().items()
        }

    def column(self, role: str, field: str) -> dict[TensorKey, Any]:
        """One field of the fingerprints, such as `hash` or `norm`, by owner and name."""
        values: dict[TensorKey, Any] = {}
        for reading in self.readings_of(role):
            values |= reading.column(field)
        return values

    def digests(self, role: str) -> list[Digest]:
        """For what is asked in every step: unlike tensors and columns, they stay in memory."""
        return [reading.digest for reading in self.readings if reading.role == role]

    def hashes(self, role: str) -> dict[TensorKey, int]:
        """The column `hash`, from the digests."""
        return hashes_of(self.digests(role))

    def nonzero(self, role: str) -> frozenset[TensorKey]:
        """The tensors that have a finite element other than zero."""
        return keys_of(self.digests(role), "nonzero")

    def nonfinite(self, role: str) -> list[TensorKey]:
        broken = keys_of(self.digests(role), "nonfinite")
        return [key for key in self.hashes(role) if key in broken] if broken else []

    def rollups(self, role: str) -> tuple[int, ...]:
        """Equal for equal tensors, also where their detail was dropped."""
        return tuple([reading.rollup for reading in self.readings if reading.role == role])

    def value(self, role: str) -> float | None:
        """Of the first tensor, if that is one number."""
        for reading in self.readings:
            if reading.role == role and reading.digest.marks:
                return reading.value
        return None

    def position(self, role: str) -> int:
        """The sequence number at which the tensors of a role were read."""
        return self.seq if role in READ_ON_ENTRY else self.last_seq


# For annotations. Any other kind is written out, as `Event[SeedDetails, CallOutcome]`.
LoaderPassEvent = Event[types.LoaderPassDetails, types.CallOutcome]
BatchEvent = Event[types.NoDetails, types.BatchOutcome]
ModelEvent = Event[types.ModelDetails, types.CallOutcome]
ForwardEvent = Event[types.ForwardDetails, types.ForwardOutcome]
BackwardEvent = Event[types.BackwardDetails, types.BackwardOutcome]
ClipEvent = Event[types.ClipDetails, types.CallOutcome]
OptimizerEvent = Event[types.OptimizerDetails, types.CallOutcome]
OptimizerStepEvent = Event[types.OptimizerStepDetails, types.OptimizerStepOutcome]
SchedulerStepEvent = Event[types.SchedulerStepDetails, types.SchedulerStepOutcome]
CollectiveEvent = Event[types.CollectiveDetails, types.CollectiveOutcome]
DdpWrapEvent = Event[types.DdpWrapDetails, types.CallOutcome]
DdpForwardEvent = Event[types.DdpForwardDetails, types.CallOutcome]
LoadStateEvent = Event[types.LoadStateDetails, types.CallOutcome]
CheckpointFileEvent = Event[types.CheckpointFileDetails, types.CallOutcome]
ExceptionEvent = Event[types.MessageDetails, types.CallOutcome]
ExitEvent = Event[types.ExitDetails, types.CallOutcome]
GapEvent = Event[types.GapDetails, types.CallOutcome]


def is_kind(
    event: Event, kind: Kind[KindDetails, KindOutcome]
) -> TypeGuard[Event[KindDetails, KindOutcome]]:
    """Return `event.kind == kind`, in a way that tells mypy the type of the event's details."""
    return event.kind == kind


def between(
    events: Sequence[Event[KindDetails, KindOutcome]], after: float = -1, before: float = math.inf
) -> Sequence[Event[KindDetails, KindOutcome]]:
    """Of events in order, those that begin between two sequence numbers."""
    start = bisect_right(events, after, key=_SEQ)
    return events[start : bisect_left(events, before, key=_SEQ)]


def hashes_of(digests: Iterable[Digest]) -> dict[TensorKey, int]:
    hashes: dict[TensorKey, int] = {}
    for digest in digests:
        hashes.update(zip(digest.contents.keys, digest.hashes.tolist(), strict=True))
    return hashes


def keys_of(
    digests: Iterable[Digest], which: Literal["keys", "nonzero", "nonfinite"]
) -> frozenset[TensorKey]:
    """Of a tensor that was read twice, the later reading counts."""
    keys: frozenset[TensorKey] = frozenset()
    for digest in digests:
        keys = (keys - digest.keys) | getattr(digest, which) if keys else getattr(digest, which)
    return keys


def load_events(
    file: TraceFile, rows: range | None = None, readings: range | None = None
) -> list[Event]:
    """In the order in which they began. The ranges are of rows, and default to all."""
    events: dict[int, Event] = {}
    ending, instant, progress = int(Phase.END), int(Phase.INSTANT), str(Kind.PROGRESS)
    for record in file.records(rows):
        seq, time_ns, step, thread, phase, kind, parent, link, subject, details, stack = record
        if phase == ending:
            if call := events.get(link):
                call.end_seq, call.end_ns, call.outcome = seq, time_ns, details
            continue
        if kind == progress:  # its place among the calls depends on timing: see queues.py
            continue
        caller = events.get(parent)
        event = Event(seq, kind, subject, details, stack, thread, time_ns, phase == instant, caller)
        event.link, event.predicted_step = events.get(link), step
        if event.is_instant:
            event.end_seq, event.end_ns = seq, time_ns
        if caller:
            caller.children.append(event)
        events[seq] = event
    for reading in file.readings(readings):
        if owner := events.get(reading.event):
            reading.event = owner.seq  # one object for both
            # A later reading replaces an earlier one, as when a closure makes the gradients.
            for earlier in owner.readings:
                if earlier.role == reading.role and earlier.slot == reading.slot:
                    owner.readings.remove(earlier)
                    break
            owner.readings.append(reading)
    return list(events.values())


def names_of(keys: Iterable[TensorKey]) -> list[str]:
    return list(dict.fromkeys(name for _, name in keys))
