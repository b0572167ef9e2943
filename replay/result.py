"""The result of a replay, whether it ran a recorded command, an edited script or a capsule.

The agent and the process that runs a capsule import this file, so it must stay light.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

from ranktrace._replay.fault import ReplayFault


class ReplayMatch(StrEnum):
    """How well the replayed step agrees with the recorded one."""

    EXACT = "exact"  # bit for bit
    CLOSE = "close"  # the same calls, with tensors within a tolerance
    DIFFERENT = "different"


class ReplayMethod(StrEnum):
    """How a replay got to its step. docs/replay.md compares the first three."""

    DRY_STEPS = "dry-steps"  # the loop runs up to a snapshot, with the computation left out
    SPLICE = "splice"  # each DataLoader is fast-forwarded to its position at a snapshot
    RERUN = "rerun"  # everything runs from the start
    CAPSULE = "capsule"


Details = TypeVar("Details")


@dataclass
class ReplayResult(Generic[Details]):
    """What every replay reports.

    `details` holds what only one kind of replay has: `RunDetails`, `EditDetails` or
    `CapsuleDetails`.
    """

    step: int
    ranks: list[int]  # that were verified
    match: ReplayMatch
    method: ReplayMethod
    distance: float  # relative, from the recording; not finite where it cannot be measured
    seconds: float
    fault: ReplayFault | None
    details: Details

    @property
    def is_exact(self) -> bool:
        return self.match == ReplayMatch.EXACT
