"""What running a capsule shows, besides what every `ReplayResult` has. It does not import torch."""

from dataclasses import dataclass, field

from ranktrace._replay.capsule.index import DataCause
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.format.locations import Location


@dataclass
class FirstDifference:
    """The first op whose result does not have the taped bits."""

    op: ObservedOp
    distance: float  # relative; infinite where it cannot be measured


@dataclass
class SkippedOps:
    """The calls of one op that were not run, and whose results are data."""

    op: str
    cause: DataCause
    count: int


@dataclass
class StepResults:
    """How the step's losses, its gradients or its updated weights came out."""

    role: str
    total: int = 0
    recomputed: int = 0  # the others are data
    differing: list[str] = field(default_factory=list)  # their names


@dataclass
class StepException:
    """The exception that ended the recorded step."""

    type: str
    message: str
    op: ObservedOp  # with only a stack, if no op raised it
    raised_again: str | None = None  # the message, if that op was run and raised now too


@dataclass
class PrecisionLoss:
    """The op on one of the user's lines that enlarged the relative error most."""

    op: ObservedOp
    dtype: str
    error_before: float
    error_after: float
    digits: float
    flagged: bool  # the loss is large enough to matter


@dataclass
class PrecisionReport:
    """What `--precision` has found."""

    lines: list[PrecisionLoss]  # the worst first
    shadowed: int  # the number of ops that ran in float64 too
    unshadowed: dict[str, int]  # the calls of each op that has no float64 kernel
    errors: dict[str, float]  # of the losses, the gradients and the weights, each taken together


@dataclass
class CapsuleDetails:
    """The part of a `ReplayResult` that only a capsule has."""

    run: str
    tolerance: float
    device: str
    taped_on: dict[str, str]
    run_on: dict[str, str]
    ops: int  # that were run
    compared: int  # tensors
    differing: int
    results: list[StepResults]
    skipped: list[SkippedOps]
    stand_ins: dict[str, int]  # the calls of each op that this device cannot run
    data: dict[str, int]  # the bytes that were loaded, by cause
    compiled_calls: int
    sources: dict[str, dict[str, str]]  # by file and line
    first: FirstDifference | None
    stopped: str  # why the tape was not run to its end; empty if it was
    exception: StepException | None
    precision: PrecisionReport | None

    def source_line(self, location: Location) -> str:
        """Return the text of a line, or nothing if the capsule does not hold it."""
        return self.sources.get(location.file, {}).get(str(location.line), "")
