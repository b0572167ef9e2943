"""The point at which a run first makes something else of the same values than its good run.

`first_divergence.py` finds it, and each `-changed` rule reports the stages that concern it.
"""

from dataclasses import dataclass
from enum import StrEnum

from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.trace.events import Event


class DivergenceStage(StrEnum):
    """What differs, although all before it was the same. The values are the words of messages."""

    SAMPLES = "position in the data"
    INPUT = "input"  # although it was made of the same samples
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
    RANDOM = "state of the random number generator"
    SETTINGS = "learning rate or other hyperparameter"
    GIVEN = "given"  # the runs were given other data or weights, or differ by rounding


# These end the comparison, but are no faults by themselves.
HARMLESS_STAGES = (DivergenceStage.RANDOM, DivergenceStage.SETTINGS, DivergenceStage.GIVEN)


@dataclass(frozen=True, kw_only=True)
class BaselineDivergence(Divergence):
    """A divergence from a good run, with the stage of the training step at which it arose.

    Its `tensors` may be of several models, so each has its model's name and a space in front.
    """

    stage: DivergenceStage
    load: Event | None = None  # a load of state earlier in that step, which may explain it

    @property
    def tensor_names(self) -> list[str]:
        """The names of the tensors that differ, without their model's, the furthest apart first."""
        if not self.tensors:
            return []
        return [name.partition(" ")[2] for name in self.tensors.furthest_first]
