"""Joins the rows of a trace into events: each call with its outcome, callees and tensors.

Rules, diffs and reports all work on `Event`. docs/format.md lists the kinds of event, and the roles
in which tensors are read at each.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, Literal, TypeGuard, TypeVar, overload

from ranktrace._tracer.format import event_details as types
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.reading.digests import Digest, TensorKey
from ranktrace._tracer.format.reading.reader import Reading, TraceFile
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Details, Kind, Outcome, Phase, Role

# The types of the details and the outcome of a kind that is asked for.
KindDetails = TypeVar("KindDetails")
KindOutcome = TypeVar("KindOutcome")

# The roles that are read when a call begins. All others are read when it ends.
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


_SEQ = attrgetter("seq")


def _no_outcome() -> Any:
    return {}


@dataclass(eq=False, slots=True)
class Event(Generic[Details, Outcome]):
    """A call, or something instantaneous, on one rank.

    An event that was looked up by its kind has that kind's typed `details` and `outcome`, from
    tracer/format/event_details.py. Those of a bare `Event` are not checked.

    Its tensors are asked for by role. Take the first of these that answers the question, since
    each costs more than the one before:

    1. Are they the same as elsewhere? `rollups`. It reads nothing, and works in every step.
    2. Which of them differ, are zero or are not finite? `hashes`, `nonzero`, `nonfinite` and
       `value`. They use the readings' `digests`, which are read once and stay in memory.
    3. How large are they, or how far apart? `column` and `tensors`. They read fingerprints from
       the file at each call, so keep them for the steps that need a closer look.

    Levels 2 and 3 give nothing for a step whose detail was dropped. `readings_of` gives the
    readings behind all three, for a question about their owners or replicas.
    """

    seq: int  # its place in the order of the rank's events
    kind: str
    subject: str  # such as a model's label; it depends on the kind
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
        """Whether the call has returned without an exception."""
        return self.end_seq is not None and "raised" not in self.outcome

    @property
    def last_seq(self) -> int:
        """The sequence number of its end, or of its beginning if it never ended."""
        return self.seq if self.end_seq is None else self.end_seq

    @property
    def seconds(self) -> float | None:
        return None if self.end_ns is None else (self.end_ns - self.start_ns) / 1e9

    @property
    def name(self) -> str:
        """What to call it in a message, such as `forward Autoencoder.encoder` or `all_reduce`."""
        if self.kind in (Kind.COLLECTIVE, Kind.OP):
            return self.subject
        if is_kind(self, Kind.FORWARD):
            return f"forward {_called_module(self)}"
        return f"{self.kind} {self.subject}".strip()

    # Its place among the other events

    def spans(self, other: "Event") -> bool:
        """Return whether `other` began while this was open, be it a callee or not."""
        return self.seq < other.seq and (self.end_seq is None or other.seq < self.end_seq)

    def ancestors(self) -> Iterator["Event"]:
        """Yield the enclosing calls, innermost first."""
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
        """Return the outermost enclosing call of one of these kinds."""
        outermost = None
        event = self.parent
        while event is not None:
            if event.kind in kinds:
                outermost = event
            event = event.parent
        return outermost

    def descendants(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> Iterator["Event[KindDetails, KindOutcome]"]:
        """Yield the events of a kind inside this call, at any depth, in order."""
        for child in self.children:
            if child.kind == kind:
                yield child
            if child.children:
                yield from child.descendants(kind)

    def position(self, role: str) -> int:
        """Return the sequence number at which the tensors of a role were read."""
        return self.seq if role in READ_ON_ENTRY else self.last_seq

    # Tensors, level 1: the readings

    def was_in_flight(self, role: str) -> bool:
        """Return whether tensors of a role went unread, because another stream was writing them."""
        outcome: Any = self.outcome
        return role in outcome.get("in_flight", ())

    def readings_of(self, role: str, owner: str | None = None) -> list[Reading]:
        """Return the readings of a role, of one owner or of all."""
        return [each for each in self.readings if each.role == role and owner in (None, each.owner)]

    def rollups(self, role: str) -> tuple[int, ...]:
        """Return one hash for each reading of a role. They are equal for equal tensors."""
        return tuple([reading.rollup for reading in self.readings if reading.role == role])

    # Tensors, level 2: their digests

    def digests(self, role: str) -> list[Digest]:
        """Return the digest of each reading of a role."""
        return [reading.digest for reading in self.readings if reading.role == role]

    def hashes(self, role: str) -> dict[TensorKey, int]:
        """Return each tensor's hash, by owner and name."""
        return hashes_of(self.digests(role))

    def nonzero(self, role: str) -> frozenset[TensorKey]:
        """Return the tensors that have a finite element other than zero."""
        return keys_of(self.digests(role), "nonzero")

    def nonfinite(self, role: str) -> list[TensorKey]:
        """Return the tensors that hold a NaN or an infinity, in the order of their readings."""
        nonfinite = keys_of(self.digests(role), "nonfinite")
        if not nonfinite:
            return []
        return [key for key in self.hashes(role) if key in nonfinite]

    def value(self, role: str) -> float | None:
        """Return the value of the role's first tensor, if that is one number, as a loss is."""
        for reading in self.readings:
            if reading.role == role and reading.digest.tensor_count:
                return reading.value
        return None

    # Tensors, level 3: their fingerprints

    def column(self, role: str, field: str) -> dict[TensorKey, Any]:
        """Return one field of each fingerprint, such as `norm`, by owner and name."""
        values: dict[TensorKey, Any] = {}
        for reading in self.readings_of(role):
            values |= reading.column(field)
        return values

    def tensors(self, role: str, owner: str | None = None) -> dict[TensorKey, RecordedTensor]:
        """Return the tensors with their layouts and whole fingerprints, by owner and name."""
        tensors = {}
        for reading in self.readings_of(role, owner):
            for name, tensor in reading.tensors().items():
                tensors[reading.owner, name] = tensor
        return tensors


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
    """Return those of some ordered events that begin strictly between two sequence numbers."""
    start = bisect_right(events, after, key=_SEQ)
    return events[start : bisect_left(events, before, key=_SEQ)]


def hashes_of(digests: Iterable[Digest]) -> dict[TensorKey, int]:
    """Return the hash of each tensor in some digests, by owner and name."""
    hashes: dict[TensorKey, int] = {}
    for digest in digests:
        hashes.update(zip(digest.contents.keys, digest.hashes.tolist(), strict=True))
    return hashes


def keys_of(
    digests: Iterable[Digest], which: Literal["keys", "nonzero", "nonfinite"]
) -> frozenset[TensorKey]:
    """Return all tensors of some digests, or those that are nonzero or not finite.

    Of a tensor that was read twice, the later reading counts.
    """
    keys: frozenset[TensorKey] = frozenset()
    for digest in digests:
        chosen = getattr(digest, which)
        keys = (keys - digest.keys) | chosen if keys else chosen
    return keys


def gradient_role(backward: Event) -> Role:
    """Return the role that best shows the gradients which a backward pass has left.

    If they were still being reduced, there are only those from before the reduction.
    """
    return Role.LOCAL_GRADIENT if backward.was_in_flight(Role.GRADIENT) else Role.GRADIENT


def names_of(keys: Iterable[TensorKey]) -> list[str]:
    """Return the distinct names of some tensors, without their owners."""
    return list(dict.fromkeys(name for _, name in keys))


def load_events(
    file: TraceFile, rows: range | None = None, readings: range | None = None
) -> list[Event]:
    """Read a trace's events in the order in which they began, with their readings.

    The ranges are of rows of the tables `events` and `readings`, and default to all.
    """
    events: dict[int, Event] = {}
    # As plain local values, since this loop runs for every row.
    end_phase, instant_phase, progress = int(Phase.END), int(Phase.INSTANT), str(Kind.PROGRESS)
    for row in file.records(rows):
        seq, time_ns, step, thread, phase, kind, parent, link, subject, details, stack = row
        if phase == end_phase:
            if call := events.get(link):
                call.end_seq = seq
                call.end_ns = time_ns
                call.outcome = details
            continue
        if kind == progress:  # its place among the calls depends on timing
            continue
        caller = events.get(parent)
        is_instant = phase == instant_phase
        event = Event(seq, kind, subject, details, stack, thread, time_ns, is_instant, caller)
        event.link = events.get(link)
        event.predicted_step = step
        if is_instant:
            event.end_seq = seq
            event.end_ns = time_ns
        if caller:
            caller.children.append(event)
        events[seq] = event
    _attach_readings(events, file.readings(readings))
    return list(events.values())


def _attach_readings(events: dict[int, Event], readings: Iterable[Reading]) -> None:
    for reading in readings:
        event = events.get(reading.event)
        if event is None:
            continue
        reading.event = event.seq  # the same number, but one object for both saves memory
        # A later reading replaces an earlier one, as when a closure makes the gradients.
        for earlier in event.readings:
            if earlier.role == reading.role and earlier.slot == reading.slot:
                event.readings.remove(earlier)
                break
        event.readings.append(reading)


def _called_module(forward: ForwardEvent) -> str:
    """Return a module's path from its model's label on, or its class if it is in no model."""
    if not forward.subject:
        return forward.details["class"]
    path = forward.details["module"]
    return f"{forward.subject}.{path}" if path else forward.subject
