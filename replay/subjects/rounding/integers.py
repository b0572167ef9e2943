"""Finds casts to an integer dtype that drop what the program goes on to use.

Most casts are meant: they make an index, or follow a `round`, or a scaling to many levels. One is
taken for an accident if it loses much of a value that is afterwards used as a number again.
"""

from collections.abc import Callable

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, reads_in
from ranktrace._replay.subjects.rounding.loss import InformationLoss

# Truncation loses this share of the spread where a value takes about eight levels.
_MIN_LOST_SHARE = 0.25
# A scaled value is being put into bins on purpose, unless nearly all of it falls into one.
_NEARLY_ALL = 0.9
_MIN_ELEMENTS = 4

_CASTS = {"_to_copy": "self", "copy": "src"}  # with the argument that is cast
_SCALINGS = ("mul", "div", "add", "sub", "clamp", "log", "log2", "log10")
_FILL_ARGUMENTS = ("fill_value", "value")
_MOVES = ("_to_copy", "copy", "clone", "cat", "stack", "index", "index_select", "gather", "where")
_INDEX_ARGUMENTS = ("index", "indices", "target", "targets", "offsets", "mask", "condition")


class IntegerCasts:
    """Is shown, in their order, the ops that depend on no weight, and those that read them."""

    def __init__(self, tensor_of: Callable[[Read], torch.Tensor]) -> None:
        self.losses: list[InformationLoss] = []
        self._tensor_of = tensor_of
        self._truncated: dict[Value, InformationLoss] = {}

    def note_use(self, op: TapeOp) -> None:
        """Report a truncated value that an op turns into floats, and follow one that it moves."""
        if not self._truncated:
            return
        numbers = [each for name, each in op.arguments.items() if name not in _INDEX_ARGUMENTS]
        for read in reads_in(numbers):
            loss = self._truncated.get(read.value)
            if loss is None:
                continue
            if any(result.dtype.is_floating_point for result in op.results):
                self.losses.append(loss._replace(shows_at=op))
            elif op.name in _MOVES:
                self._truncated.update(dict.fromkeys(op.results, loss))

    def note_cast(self, op: TapeOp) -> None:
        """Measure what an op loses, if it writes other numbers into an integer tensor."""
        output = op.outputs[0] if op.outputs else None
        if output is None or output.value.stored is None or not _is_integer(output.value.dtype):
            return
        source = op.arguments.get(_CASTS.get(op.name, ""))
        if not isinstance(source, Read) or source.is_complex:
            if measured := _dropped_fraction(op):
                self._truncated[output.value] = InformationLoss(measured, output.value.dtype, op)
            return
        result = output.contents()
        values = self._tensor_of(source).to(result.device).expand_as(result)
        if values.is_floating_point():
            if measured := _truncation(values, result, source.value.producer):
                self._truncated[output.value] = InformationLoss(measured, result.dtype, op)
        elif result.itemsize < values.itemsize and (wrapped := int((values != result).sum())):
            measured = f"{wrapped} of {result.numel()} integers are out of range and wrap around"
            self.losses.append(InformationLoss(measured, result.dtype, op))


def _dropped_fraction(op: TapeOp) -> str:
    for name in _FILL_ARGUMENTS:
        number = op.arguments.get(name)
        if isinstance(number, float) and abs(number % 1) > 0:
            return f"the value {number:g} becomes {int(number)}"
    return ""


def _truncation(values: torch.Tensor, result: torch.Tensor, producer: TapeOp | None) -> str:
    if values.numel() < _MIN_ELEMENTS:
        return ""
    values = values.double()
    lost, spread = (values - result).square().mean().sqrt(), values.std()
    if not lost > _MIN_LOST_SHARE * spread or not spread > 0:
        return ""
    levels, counts = result.unique(return_counts=True)
    if producer and producer.name in _SCALINGS:
        is_offset = producer.name == "add"  # as in `(p + rand).long()`, which draws a mask
        if is_offset or counts.max() < _NEARLY_ALL * result.numel():
            return ""
    return (
        f"{len(values.unique())} distinct values from {float(values.min()):.3g} to "
        f"{float(values.max()):.3g} fall on {len(levels)}, and are then used as numbers again"
    )


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype is not torch.bool
