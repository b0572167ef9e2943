"""The records that a `DiffResult` holds besides its divergences, one for each part of the output.

Most field names are keys of the JSON output too.
"""

from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.compare.align import EditKind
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
    COMPUTATION = "computation"  # equal inputs gave another output
    COMMUNICATION = "communication"
    UPDATE = "update"
    OVERWRITTEN = "overwritten"  # weights changed between updates
    DRIFT = "drift"  # no step stands out


class SetupDifference(NamedTuple):
    """Something that two runs set up differently. A value is None if that run does not have it."""

    topic: str
    name: str
    a: str | None
    b: str | None


class CallEdit(NamedTuple):
    """One line of a `CallHunk`."""

    change: EditKind
    event: Event
    follows_gap: bool  # calls that are the same on both sides were left out before it

    @property
    def side(self) -> int:
        """The side whose trace holds the event: 0 or 1."""
        return 1 if self.change in (EditKind.INSERTED, EditKind.MOVED_TO) else 0


class CallHunk(NamedTuple):
    """One way in which the calls of a step differ, like a hunk of a text diff."""

    ranks: tuple[int, int]
    steps: list[int]  # all that differ in this way; the edits are those of the first
    edits: list[CallEdit]


class ExpectedDifference(NamedTuple):
    """A kind of value that differs between two ranks, and is allowed to."""

    kind: str
    step: int  # the first in which it differs
    steps: int  # in how many it differs
    distance: float  # in the first; NaN if unknown
    reason: str


class DifferingElement(NamedTuple):
    """One element of a tensor, with its value on each side."""

    place: tuple[int, ...]
    a: float
    b: float


class ElementwiseDiff(NamedTuple):
    """Exact figures for a tensor whose values both sides kept."""

    differing: int
    total: int
    distance: float
    largest: list[DifferingElement]
    flipped_bit: int | None  # counted from the lowest, if one bit is all that differs
    bit_is_of: str | None  # `sign`, `exponent` or `mantissa`


class RestoredState(NamedTuple):
    """Whether a resumed run took over one part of the state, such as the optimizer's."""

    name: str
    restored: bool | None  # None if the traces cannot tell
    detail: str


class ResumeSummary(NamedTuple):
    """How the second run continues the first."""

    step: int  # of the earlier run, which the resumed run's step 0 stands for
    checkpoint: str | None
    parts: list[RestoredState]


class LearningRatePair(NamedTuple):
    """The learning rate that each run applied in one step."""

    a: float
    b: float


class AbnormalEnd(NamedTuple):
    """Where a side hung or died."""

    run: Run
    side: str
    verb: str  # `hung`, `crashed` or `was killed`
    step: int
    rank: int
    detail: str
    lines: tuple[Location, ...]

    @property
    def summary(self) -> str:
        """For example `monday hung in step 3`."""
        return f"{self.side} {self.verb} in step {self.step}"
