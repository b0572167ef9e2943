"""`InformationLoss`, and the path of rounded values that leads to one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import TapeOp
from ranktrace._tracer.runtime.process.stacks import Stack

# From this relative error on, a value is wrong. Ordinary rounding gives a tenth of it at most.
WRONG = 0.1


@dataclass(eq=False)
class RoundedValue:
    """How far one value on the tape is from its wider copy."""

    op: TapeOp
    dtype: torch.dtype
    error: float  # the norm of the difference, over that of the wider copy, and at most 1
    error_of_spread: float  # the same over the copy's distance from its mean
    sources: list["RoundedValue"]  # the op's inputs that were not exact

    def path(self) -> list["RoundedValue"]:
        """Return the values that lead here from an exact one, along the least accurate inputs."""
        path = [self]
        while path[-1].sources:
            path.append(max(path[-1].sources, key=lambda source: source.error_of_spread))
        return path[::-1]


def measure_rounding(
    op: TapeOp, real: torch.Tensor, wide: torch.Tensor, sources: list[RoundedValue]
) -> RoundedValue | None:
    """Compare the finite elements of a flat tensor and its copy. Return None if they are equal."""
    error = torch.linalg.vector_norm(wide - real)
    has_overflowed = False
    if not error.isfinite():
        # That is harmless in a mask. Where it is not, a later value shows it, such as 1 / inf.
        has_overflowed = bool((real.isinf() & wide.isfinite()).any())
        is_finite = real.isfinite() & wide.isfinite()
        wide = wide.where(is_finite, 0)
        error = torch.linalg.vector_norm(wide - real.where(is_finite, 0))
    if error == 0 and not has_overflowed:
        return None
    of_norm = _ratio(error, torch.linalg.vector_norm(wide))
    of_spread = _ratio(error, wide.std(correction=0) * len(wide) ** 0.5)
    return RoundedValue(op, real.dtype, of_norm, 1.0 if has_overflowed else of_spread, sources)


def _ratio(error: torch.Tensor, size: torch.Tensor) -> float:
    return float((error / size).nan_to_num(0).clamp(max=1))


class InformationLoss(NamedTuple):
    """Information that an input or an activation had, and that a dtype could not hold."""

    measured: str  # a clause, such as "the positions 0 to 1023 fall on 512 values"
    dtype: torch.dtype
    lost_at: TapeOp
    shows_at: TapeOp | None = None
    first_rounded_at: TapeOp | None = None
    is_earlier: bool = False  # it was lost before the step, and `lost_at` only reads the result


def loss_along(value: RoundedValue, measured: str, reader: TapeOp | None = None) -> InformationLoss:
    """Blame the line that lost most, among those before the first value that is wrong.

    The op at which an error shows, such as a subtraction or a sine, is seldom at fault itself.
    """
    path = value.path()
    wrong = [position for position, each in enumerate(path) if each.error >= WRONG]
    shows_at = path[wrong[0]].op if wrong else reader
    if wrong:
        path = path[: max(wrong[0], 1)]
    # By line, since a sum that stalls loses a little in each round of its loop.
    line_growth: dict[Stack, float] = defaultdict(float)
    growth = {}
    before = 0.0
    for each in path:
        growth[each] = each.error_of_spread - before
        line_growth[each.op.stack[:1]] += growth[each]
        before = each.error_of_spread
    line = max(line_growth, key=line_growth.__getitem__)
    on_line = [each for each in path if each.op.stack[:1] == line]
    worst = min(on_line, key=lambda each: (each.dtype.itemsize, -growth[each]))
    return InformationLoss(measured, worst.dtype, worst.op, shows_at, path[0].op)


def ops_behind(values: Iterable[RoundedValue]) -> set[TapeOp]:
    """Return all ops whose rounding has a part in the errors of these values."""
    seen = set(values)
    pending = list(seen)
    while pending:
        for source in pending.pop().sources:
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return {value.op for value in seen}
