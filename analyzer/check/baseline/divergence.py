"""Where two runs that were given the same first make something else of it."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from ranktrace._analyzer.trace.events import Event


class DivergenceStage(StrEnum):
    """What differs, although all before it was the same."""

    SAMPLES = "position in the data"
    INPUT = "input"  # made of the same samples
    OUTPUT = "output"
    TARGET = "target"  # the loss, and the part of the batch that the model was not given
    LOSS = "loss"
    GRADIENT = "gradient"
    CARRIED = "gradient left from earlier"
    REDUCED = "reduced gradient"
    COMBINED = "gradient that is reduced by hand"
    APPLIED = "applied gradient"
    UPDATE = "result of the update"
    BUFFER = "buffer"
    WEIGHT = "weight"  # between two steps
    CALLS = "number of micro-batches"
    LOSS_SCALE = "loss scale"
    # These are no faults by themselves.
    RANDOM = "state of the random number generator"
    SETTINGS = "learning rate or other hyperparameter"
    GIVEN = "given"  # other data or weights, or mere rounding


HARMLESS_STAGES = (DivergenceStage.RANDOM, DivergenceStage.SETTINGS, DivergenceStage.GIVEN)


@dataclass(frozen=True)
class BaselineDivergence:
    stage: DivergenceStage
    event: Event
    tensors: list[str] = field(default_factory=list)  # the furthest apart first
    distance: float = math.nan
    index: int = 0  # within its step
    load: Event | None = None  # of a resume in that step

    @property
    def tensor_names(self) -> list[str]:
        return self.tensors

    @property
    def joint_distance(self) -> float:
        return self.distance
