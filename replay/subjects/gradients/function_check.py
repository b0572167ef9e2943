"""Judges the backward of each custom Function alone.

What it returned in the step is held against the derivative of its taped forward, given the same
incoming gradients. Finite differences must confirm a difference, since a forward that bisects or
iterates has another derivative than its ops. They alone judge a forward that the tape cannot see.
"""

from collections import Counter
from dataclasses import dataclass, field

import torch

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.tape import Read, Value, Weight, reads_in
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.gradients import deliberate
from ranktrace._replay.subjects.gradients.causes import changed_recomputation
from ranktrace._replay.subjects.gradients.finite_differences import (
    custom_op_of,
    elements_in,
    sizes_of,
    widest_repetition,
)
from ranktrace._replay.subjects.gradients.opaque import NotJudged, measured_error
from ranktrace._replay.subjects.gradients.weight_errors import (
    folded_gradients,
    relative_errors,
    tolerances_for,
    versions_of,
    weights_behind,
)

# Finite differences confirm the tape if they are this much nearer to it than the backward is.
_CONFIRMING_SHARE = 0.25
# A forward that repeats a line this often may be a solver. Its backward is then exact only at
# convergence, and is allowed to be this far off.
_SOLVER_ITERATIONS = 8
_SOLVER_ERROR = 0.25


@dataclass
class WrongGradient:
    """A gradient that a backward has returned for one argument, and that is not the derivative."""

    position: int
    error: float  # relative
    is_missing: bool  # it is None or zero
    weights: list[Weight]  # whose gradients it changes, the worst first if that is known
    weight_error: float | None = None  # of the worst one's gradient through this call
    may_be_approximate: bool = False


@dataclass
class FunctionCheck:
    """What came of judging one call."""

    call: FunctionCall
    wrong: list[WrongGradient] = field(default_factory=list)
    excuse: str = ""  # why an argument's gradient was not judged, as a phrase after the name
    agreeing: set[int] = field(default_factory=set)  # the arguments that got the derivative


def is_checkpoint(call: FunctionCall) -> bool:
    """Return whether a Function gets its gradients by running given code again under autograd."""
    return call.runs_given_code and call.nests_backward


def is_torchs(call: FunctionCall) -> bool:
    """Return whether a Function is one of torch's own, such as FSDP's or DTensor's."""
    return call.function.__module__.startswith("torch.") and custom_op_of(call) is None


def check_functions(backward: TapedBackward) -> list[FunctionCheck]:
    """Judge each call of the program's Functions that has kept its gradients."""
    calls = []
    for call in backward.function_calls:
        if call.received and call.returned is not None and not is_torchs(call):
            calls.append(call)
    calls = [call for call in calls if not is_checkpoint(call)]
    if not calls:
        return []
    run = backward.run([read for call in calls for read in _all_reads(call)])
    checks = []
    for call in calls:
        flats = {read.value: run[read.value] for read in reads_in(call.arguments)}
        outputs = {at: run[read] for at, read in enumerate(call.outputs) if read}
        checks.append(_CallJudge(backward, call, flats, outputs).judge())
    return checks


def _all_reads(call: FunctionCall) -> list[Read]:
    return [*reads_in(call.arguments), *reads_in(call.outputs)]


class _CallJudge:
    def __init__(
        self,
        backward: TapedBackward,
        call: FunctionCall,
        flats: dict[Value, torch.Tensor],
        outputs: dict[int, torch.Tensor],
    ) -> None:
        assert call.received is not None
        assert call.returned is not None
        self._backward = backward
        self._call = call
        self._received, self._returned = call.received, call.returned
        self._flats = flats
        self._outputs = {at: output for at, output in outputs.items() if at in call.received}
        self._tolerances = tolerances_for(backward)
        self._flowing: dict[int, Read] = {}
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, Read) and argument.flows:
                self._flowing[position] = argument

    def judge(self) -> FunctionCheck:
        call = self._call
        check = FunctionCheck(call, excuse=self._obstacle())
        if check.excuse:
            return check
        is_taped = not call.is_opaque and custom_op_of(call) is None
        try:
            derivatives = self._derivatives() if is_taped else None
        except RuntimeError:  # one of its ops has no derivative
            derivatives = None
        for position, read in self._flowing.items():
            try:
                if derivatives is None:
                    wrong = self._judge_by_differences(position, read)
                else:
                    wrong = self._judge_by_tape(position, read, derivatives[read.value])
            except NotJudged as excuse:
                check.excuse = str(excuse)
                continue
            if wrong is None:
                check.agreeing.add(position)
            else:
                check.wrong.append(wrong)
        return check

    def _obstacle(self) -> str:
        if self._call.is_in_checkpoint and self._backward.shared(changed_recomputation):
            return "is in a checkpoint whose second run differs from its first"
        if self._call.has_wrappers or self._outputs.keys() != self._received.keys():
            return "works on tensors that are not plain and dense"
        if any(self._received[at].shape != output.shape for at, output in self._outputs.items()):
            return "works on tensors that are not plain and dense"
        if not all(gradient.isfinite().all() for gradient in self._received.values()):
            return "was given a gradient that is not finite"
        return ""

    def _derivatives(self) -> dict[Value, torch.Tensor]:
        seeds: dict[Read, torch.Tensor] = {}
        for position, gradient in self._received.items():
            output = self._call.outputs[position]
            assert output is not None
            seeds[output] = gradient + seeds.get(output, 0)
        values = list(dict.fromkeys(read.value for read in self._flowing.values()))
        run = self._backward.run(seeds, track=values, replace=self._flats)
        return dict(zip(values, run.gradients(seeds, values), strict=True))

    def _claimed(self, value: Value) -> torch.Tensor:
        """Return what the backward has sent to a value, through all arguments that view it."""
        flat = torch.zeros_like(self._flats[value], dtype=torch.float64, requires_grad=True)
        for position, read in self._flowing.items():
            if read.value is value and position in self._returned:
                view = read.of(flat)
                view.backward(self._returned[position].to(view.dtype))
        return torch.zeros_like(flat) if flat.grad is None else flat.grad

    def _raise_if_deliberate(self, position: int, read: Read) -> None:
        argument = read.of(self._flats[read.value])
        sign = deliberate.sign_in_call(self._call, position)
        sign = sign or deliberate.sign_in_tensors(self._call, position, argument, self._outputs)
        if sign:
            raise NotJudged(sign)

    def _judge_by_tape(self, position: int, read: Read, true: torch.Tensor) -> WrongGradient | None:
        value = read.value
        claimed, true = self._claimed(value), true.double()
        # A backward is often written by hand because autograd gives NaN for some elements.
        is_compared = elements_in(read) & true.isfinite() & claimed.isfinite()
        claimed, true = claimed.where(is_compared, 0.0), true.where(is_compared, 0.0)
        error = float((claimed - true).norm() / max(claimed.norm(), true.norm()))
        if not error > self._tolerances.rounding:
            return None
        self._raise_if_deliberate(position, read)
        if sign := deliberate.sign_in_derivative(self._call, claimed, true):
            raise NotJudged(sign)
        self._confirm(value, claimed, true)
        errors = self._errors_at_weights(value, claimed, true)
        weights = [weight for weight, each in errors.items() if each > self._tolerances.rounding]
        if not weights:  # it is off only where the argument cannot move, as across a symmetry
            return None
        worst = errors[weights[0]]
        lines = Counter((op.name, op.stack) for op in self._call.ops if op.flows)
        may_be_solver = max(lines.values(), default=0) >= _SOLVER_ITERATIONS
        limit = _SOLVER_ERROR if may_be_solver else self._tolerances.alarm
        return WrongGradient(position, error, not claimed.any(), weights, worst, worst < limit)

    def _confirm(self, value: Value, claimed: torch.Tensor, true: torch.Tensor) -> None:
        repeated = widest_repetition(self._call, self._flats, self._outputs)
        if repeated is None:
            if any("generator" in op.arguments for op in self._call.ops):
                return  # it draws from a seed of its own, and only the tape has those numbers
            raise NotJudged("gives other results when it is called again")
        direction = (claimed - true).sign()
        if not (direction * sizes_of(self._flats[value])).any():
            raise NotJudged("differs from autograd only where its argument is zero")
        for step in repeated.steps_for(value):
            slope = repeated.slope(value, direction, step)
            if slope is not None:
                by_tape, by_backward = float(true @ slope.moved), float(claimed @ slope.moved)
                if abs(slope.change - by_tape) < _CONFIRMING_SHARE * abs(by_backward - by_tape):
                    return
        raise NotJudged("has another slope than the ops of its forward, as a solver has")

    def _errors_at_weights(
        self, value: Value, claimed: torch.Tensor, true: torch.Tensor
    ) -> dict[Weight, float]:
        weights = weights_behind([value])
        run = self._backward.run([value], track=versions_of(weights), cut_stopped=True)
        actual = folded_gradients(run, {value.whole: claimed}, weights)
        expected = folded_gradients(run, {value.whole: true}, weights)
        return relative_errors(actual, expected, self._tolerances.floor)

    def _judge_by_differences(self, position: int, read: Read) -> WrongGradient | None:
        if self._call.communicates:  # it must not be called again
            raise NotJudged(deliberate.sign_in_call(self._call, position))
        claimed = self._claimed(read.value).nan_to_num(0.0, 0.0, 0.0)
        limits = self._tolerances
        error = measured_error(self._call, self._flats, self._outputs, read, claimed, limits)
        if error <= limits.rounding:
            return None
        self._raise_if_deliberate(position, read)
        weights = weights_behind([read.value])
        if not weights:
            return None
        return WrongGradient(
            position, error, not claimed.any(), weights, None, error < limits.alarm
        )
