"""What the run of a capsule shows."""

from dataclasses import dataclass, field
from typing import Any

from ranktrace._replay.capsule.index import Cause, Site


@dataclass
class Call:
    op: str
    site: Site


@dataclass
class Difference:
    call: Call
    distance: float  # relative; infinite where there is no measure


@dataclass
class Skipped:
    """Calls of one op whose results are data."""

    op: str
    cause: Cause
    count: int


@dataclass
class Results:
    """The step's losses, gradients or updated weights."""

    role: str
    total: int
    recomputed: int  # the others are data
    differing: list[str]


@dataclass
class Ending:
    """The exception that ended the recorded step."""

    type: str
    message: str
    site: Site
    op: str = ""  # empty if no op raised it
    raised_again: str | None = None  # the message, if that op was run and did


@dataclass
class Loss:
    """The op on one of the user's lines that enlarged the relative error most."""

    call: Call
    dtype: str
    error_before: float
    error_after: float
    digits: float
    flagged: bool


@dataclass
class Precision:
    lines: list[Loss]  # the worst first
    shadowed: int  # ops
    unshadowed: dict[str, int]  # those that have no float64 kernel
    errors: dict[str, float]  # of the losses, the gradients and the weights, each taken together


@dataclass
class CapsuleResult:
    step: int
    rank: int
    run: str
    command: str
    match: str  # exact, close or different
    distance: float
    tolerance: float
    device: str
    seconds: float
    taped_on: dict[str, str]
    run_on: dict[str, str]
    ops: int  # that were run
    compared: int  # tensors
    differing: int
    results: list[Results]
    skipped: list[Skipped]
    data: dict[str, int]  # bytes, by cause
    compiled_calls: int
    sources: dict[str, dict[str, str]]
    stand_ins: dict[str, int] = field(default_factory=dict)  # ops that this device cannot run
    first: Difference | None = None
    stopped: str = ""  # why the tape was not run to its end
    ending: Ending | None = None
    fault: dict[str, Any] | None = None  # the fields of a `Fault`
    precision: Precision | None = None

    @property
    def exact(self) -> bool:
        return self.match == "exact"
