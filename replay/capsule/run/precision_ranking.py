"""For `--precision`: judges each op by how many times it enlarges the error of its inputs.

Each source line is then ranked by its worst op. docs/capsule.md gives these thresholds to users.
"""

import math
from typing import NamedTuple

from ranktrace._replay.capsule.run.details import PrecisionLoss
from ranktrace._replay.capsule.run.rounding_error import RoundingError
from ranktrace._replay.watchers.records import ObservedOp

_MAX_LINES = 10
# A line is listed if it enlarges the error by this factor.
_LISTED_FACTOR = 10
# A line is flagged if a large factor leaves a noticeable error, or a moderate one a ruinous error.
# The second is for 16-bit floats, which do not have three digits to lose.
_LARGE_FACTOR = 1000
_NOTICEABLE_ERROR = 1e-3
_MODERATE_FACTOR = 30
_RUINOUS_ERROR = 0.25


class ErrorGrowth(NamedTuple):
    """The relative error before and after one op."""

    op: ObservedOp
    dtype: str
    before: float
    after: float


class InputError(NamedTuple):
    """The error that an op's input comes with."""

    error: RoundingError
    latent: ErrorGrowth | None = None  # where its small elements were spoilt, which its norm hides


class PrecisionRanking:
    """Keeps the worst loss of accuracy on each source line."""

    def __init__(self) -> None:
        self._worst: dict[tuple[str, int], PrecisionLoss] = {}  # by file and line

    def judge(
        self,
        op: ObservedOp,
        dtype: str,
        rounding: float,
        inputs: list[InputError],
        error: RoundingError,
    ) -> ErrorGrowth | None:
        """Rank one output of an op, and return the latent growth that this output carries.

        `rounding` is the error that the op's dtypes cause by themselves.

        `1 - sigmoid(x)` spoils only its small elements, as a saturated GELU does without harm. So
        such growth stays latent, and is blamed once a later op such as `log` makes them count.
        """
        if error.is_noise:
            return None
        before = max([rounding, *(each.error.at_most for each in inputs)])
        self._add(ErrorGrowth(op, dtype, before, error.at_least))

        latent = None
        if carriers := [each for each in inputs if each.latent]:
            carried_error, latent = max(carriers, key=lambda each: each.error.by_element)
            visible_before = max([rounding, *(each.error.at_least for each in inputs)])
            has_jumped = visible_before < error.at_least / _MODERATE_FACTOR
            is_explained_by_input = carried_error.by_element > error.at_least / _MODERATE_FACTOR
            if latent and has_jumped and is_explained_by_input:
                self._add(latent._replace(after=min(latent.after, error.at_least)))

        if error.widespread >= _MODERATE_FACTOR * before:
            return ErrorGrowth(op, dtype, before, error.widespread)
        if latent and error.by_element * _MODERATE_FACTOR >= latent.after:
            return latent  # the output still carries it
        return None

    def worst_lines(self) -> list[PrecisionLoss]:
        """Return the lines that lose the most accuracy, the flagged ones first."""
        return sorted(self._worst.values(), key=_seriousness, reverse=True)[:_MAX_LINES]

    def _add(self, growth: ErrorGrowth) -> None:
        op, dtype, before, after = growth
        factor = after / before
        if factor < _LISTED_FACTOR or not op.stack:
            return
        is_harmed = factor >= _LARGE_FACTOR and after >= _NOTICEABLE_ERROR
        is_ruined = factor >= _MODERATE_FACTOR and after >= _RUINOUS_ERROR
        loss = PrecisionLoss(op, dtype, before, after, math.log10(factor), is_harmed or is_ruined)
        location = op.locations[0]
        line = (location.file, location.line)
        self._worst[line] = max(self._worst.get(line, loss), loss, key=_seriousness)


def _seriousness(loss: PrecisionLoss) -> tuple[bool, float]:
    return loss.flagged, loss.digits
