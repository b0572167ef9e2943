"""What a diff says besides its divergences."""

from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.reading.reader import Location


class DivergenceOrigin(StrEnum):
    """What the first divergence of two runs comes from."""

    MODEL = "model"
    INITIAL_WEIGHTS = "initial weights"
    CHECKPOINT = "checkpoint"
    DATA = "data"
    RNG = "rng"
    HYPERPARAMETERS = "hyperparameters"
    CALLS = "calls"
    COMPUTATION = "computation"  # equal inputs, and another output
    COMMUNICATION = "communication"
    UPDATE = "update"
    OVERWRITTEN = "overwritten"  # weights changed between updates
    DRIFT = "drift"  # no step stands out


class SetupDifference(NamedTuple):
    """Something that two runs set up differently. None is where one does not have it."""

    topic: str
    name: str
    a: str | None
    b: str | None


class ProcessGroupKey(NamedTuple):
    """A process group."""

    label: str
    ranks: tuple[int, ...]


class EditKind(StrEnum):
    SAME = "same"
    MISSING = "missing"  # only the first side makes the call
    INSERTED = "inserted"
    MOVED_FROM = "moved from"  # where the first side makes it
    MOVED_TO = "moved to"


class CallEdit(NamedTuple):
    change: EditKind
    event: Event
    follows_gap: bool  # calls that are alike were left out before it

    @property
    def side(self) -> int:
        return int(self.change in (EditKind.INSERTED, EditKind.MOVED_TO))


class CallHunk(NamedTuple):
    """One way in which the calls of a step differ."""

    ranks: tuple[int, int]
    steps: list[int]  # all that differ in this way; the edits are those of the first
    edits: list[CallEdit]


class ExpectedDifference(NamedTuple):
    """A kind of value that differs, and may."""

    kind: str
    step: int  # the first
    steps: int
    distance: float  # in that step; NaN if unknown
    reason: str


class DifferingElement(NamedTuple):
    place: tuple[int, ...]
    a: float
    b: float


class ElementwiseDiff(NamedTuple):
    """Exact figures, from whole tensors."""

    differing: int
    total: int
    distance: float
    largest: list[DifferingElement]
    flipped_bit: int | None  # from the lowest, if one bit is all that differs
    bit_is_of: str | None  # `sign`, `exponent` or `mantissa`


class RestoredState(NamedTuple):
    name: str
    restored: bool | None  # None if the traces cannot tell
    detail: str


class ResumeSummary(NamedTuple):
    step: int  # of the earlier run, which the resumed run's step 0 stands for
    checkpoint: str | None
    parts: list[RestoredState]


class LearningRatePair(NamedTuple):
    """The learning rates that a step applied."""

    a: float
    b: float


class AbnormalEnd(NamedTuple):
    """Where a side hung or died."""

    run: Run
    side: str
    verb: str  # hung, crashed or was killed
    step: int
    rank: int
    detail: str
    lines: tuple[Location, ...]

    @property
    def summary(self) -> str:
        return f"{self.side} {self.verb} in step {self.step}"
