"""Measures the slope of a custom Function by calling it again on slightly changed arguments.

Each element moves in proportion to its own size. So none changes its sign, which keeps it away from
the kink of a ReLU and inside the domain of a logarithm.
"""

from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.rerun import run_tape
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, map_reads

# Relative steps. Small ones suit float64, and large ones a kernel that computes in fewer bits.
STEPS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_SMALLEST_STEP_IN_EPSILONS = 4  # a smaller step hardly survives rounding
# Called again, perhaps in a wider dtype, a Function must give its outputs within this distance.
_SAME_OUTPUT = 0.05


class Slope(NamedTuple):
    """What a central difference has measured."""

    change: float  # of the outputs, weighted by the gradients that the backward received
    moved: torch.Tensor  # the change of the flat argument, as it was after rounding
    changed: dict[int, torch.Tensor]  # by output: which elements have changed at all


class RepeatedFunction:
    """One call of a Function, which can be made again with one flowing value moved."""

    def __init__(
        self, call: FunctionCall, flats: dict[Value, torch.Tensor], dtype: torch.dtype | None
    ) -> None:
        """`flats` has the value of each argument. Narrower floats are widened to `dtype`."""
        assert call.received is not None
        self._call = call
        self._received = call.received
        self._flats = {value: _widened(flat, dtype) for value, flat in flats.items()}

    def gives(self, expected: dict[int, torch.Tensor]) -> bool:
        """Return whether it gives the step's outputs again. A kernel may lack this dtype."""
        outputs = self._outputs({})
        if outputs is None:
            return False
        for position, output in outputs.items():
            wanted = _as_real(expected[position])
            if output.shape != wanted.shape:
                return False
            if not (output - wanted).norm() <= _SAME_OUTPUT * wanted.norm():
                return False
        return True

    def steps_for(self, value: Value) -> list[float]:
        """Return the steps that a value's dtype can take."""
        smallest = _SMALLEST_STEP_IN_EPSILONS * torch.finfo(self._flats[value].dtype).eps
        return [step for step in STEPS if step >= smallest]

    def slope(self, value: Value, direction: torch.Tensor, step: float) -> Slope | None:
        """Move a value both ways. Return None if the Function refuses that."""
        flat = self._flats[value]
        move = step * direction * sizes_of(flat)
        above, below = (flat + move).to(flat.dtype), (flat - move).to(flat.dtype)
        upper, lower = self._outputs({value: above}), self._outputs({value: below})
        if upper is None or lower is None:
            return None
        change = 0.0
        for position, gradient in self._received.items():
            change += float(((upper[position] - lower[position]) * _as_real(gradient)).sum())
        changed = {position: upper[position] != lower[position] for position in upper}
        return Slope(change, (above.double() - below.double()).nan_to_num(0.0), changed)

    def _outputs(self, moved: dict[Value, torch.Tensor]) -> dict[int, torch.Tensor] | None:
        def tensor_of(read: Read) -> torch.Tensor:
            is_moved = read.flows and read.value in moved
            return read.of(moved[read.value] if is_moved else self._flats[read.value])

        call = self._call
        try:
            if custom_op_of(call) is None:
                with torch.no_grad():
                    outputs = call.call_again(map_reads(call.arguments, tensor_of))
            else:  # torch's Function around it can be called only by the dispatcher
                run = run_tape(filter(None, call.outputs), replace=self._flats | moved)
                outputs = [output and run[output] for output in call.outputs]
        except Exception:  # the program's own code, on arguments that it was not written for
            return None
        return {position: _as_real(outputs[position]) for position in self._received}


def widest_repetition(
    call: FunctionCall, flats: dict[Value, torch.Tensor], outputs: dict[int, torch.Tensor]
) -> RepeatedFunction | None:
    """Return the call in the widest dtype in which it gives its outputs again."""
    for dtype in (torch.float64, torch.float32, None):
        repeated = RepeatedFunction(call, flats, dtype)
        if repeated.gives(outputs):
            return repeated
    return None


def custom_op_of(call: FunctionCall) -> TapeOp | None:
    """Return the custom op whose registered backward a Function of torch's own calls."""
    if not call.function.__name__.startswith("GeneratedBackwardFor"):
        return None
    return next((op for op in call.ops if op.namespace != "aten"), None)


def elements_in(read: Read) -> torch.Tensor:
    """Return a flat mask of those elements of a value that a read has."""
    flat = torch.zeros(read.value.length, device=read.value.device, requires_grad=True)
    view = read.of(flat)
    if view.is_complex():
        view = torch.view_as_real(view.resolve_conj())
    (reached,) = torch.autograd.grad(view.sum(), flat)
    return reached != 0


def sizes_of(flat: torch.Tensor) -> torch.Tensor:
    """Return how far each element moves for a step of 1. A mask's huge elements stay."""
    sizes = flat.double().abs()
    sizes = sizes.where(sizes < torch.finfo(torch.float16).max, 0.0)
    return sizes if sizes.any() else torch.ones_like(sizes)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.detach().double().nan_to_num(0.0, 0.0, 0.0)


def _widened(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, dtype)) if tensor.itemsize > 1 else tensor
