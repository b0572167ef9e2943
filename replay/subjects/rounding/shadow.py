"""Runs a tape beside a copy of its arithmetic in a wider dtype, and collects what is lost.

Inputs are the values that depend on no weight. Their copies are in float64, and they are judged
where the model reads them. Activations have copies in float32, from one layer to the next, and only
in a step that has 16-bit floats. A value without a copy is taken to be exact.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.backward.record.rerunnable import map_tensors
from ranktrace._replay.subjects.backward.rerun import run_tape
from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, map_reads, ops_leading_to
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.rounding import measures
from ranktrace._replay.subjects.rounding.integers import IntegerCasts
from ranktrace._replay.subjects.rounding.loss import (
    WRONG,
    InformationLoss,
    RoundedValue,
    loss_along,
    measure_rounding,
)
from ranktrace._tracer.runtime.process.stacks import Stack

# Below this, float32 keeps two decimal places, and its rounding is not followed.
_LARGE_IN_FLOAT32 = 2.0**16
# A stored tensor with more elements is a dataset or a replay buffer, of which a step reads little.
_MAX_STORED_ELEMENTS = 1 << 24

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_scaled_mm", "_grouped_mm")
_LAYER_NAMES = ("convolution", "attention", "rnn", "lstm", "gru", "embedding")
_LAYERS_WITH_BIAS = ("addmm", "convolution")
_LARGE_BIAS = 16  # times the spread of the result, which then has half of bfloat16's bits
# These round on purpose, draw or scale the loss, so a wider copy would take another path.
_TAKEN_AS_EXACT = ("round", "floor", "ceil", "trunc", "sign", "sgn", "quant", "dropout", "_amp_")

WrongActivations = list[RoundedValue]  # that one line has computed


class ShadowFindings(NamedTuple):
    """What a run of the tape beside its wider copy has shown."""

    of_inputs: list[InformationLoss]
    of_activations: list[WrongActivations]  # the worst first. They may have no effect.
    failed_ops: set[str]  # the names of ops that have no kernel for the wider dtype


class _Shadow(NamedTuple):
    flat: torch.Tensor
    rounded: RoundedValue


def run_with_shadow(backward: TapedBackward) -> ShadowFindings:
    """Follow the rounding in all that led to a loss, also in its masks and indices."""
    return _ShadowRun(backward).run()


def is_layer(op: TapeOp) -> bool:
    """Whether an op is of those that 16-bit training is meant to run in 16 bits."""
    if op.namespace != "aten" or op.name in _PRODUCTS:
        return True
    return any(part in op.name for part in _LAYER_NAMES)


def call_widened(op: TapeOp, arguments: dict[str, Any], wide: torch.dtype) -> Sequence[Any]:
    """Call an op with all its narrower floats, and any such dtype that it names, made `wide`."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(wide) if _is_narrower(tensor.dtype, wide) else tensor

    changed: dict[str, Any] = {}
    for name, argument in arguments.items():
        if isinstance(argument, torch.dtype) and _is_narrower(argument, wide):
            changed[name] = wide
        else:
            changed[name] = False if name == "half_to_float" else map_tensors(argument, widened)
    assert op.call is not None
    with _default_dtype(wide):
        return op.call(changed)


class _ShadowRun:
    def __init__(self, backward: TapedBackward) -> None:
        self._ops = ops_leading_to([backward.loss.value], through_stored=True)
        values = {read.value for op in self._ops for read in op.reads}
        self._runs_activations = any(_is_16_bit(value.dtype) for value in values)
        if self._runs_activations:
            backward.check_loss()
        self._real: dict[Value, torch.Tensor] = {}  # the computed values that are still needed
        self._shadows: dict[Value, _Shadow] = {}
        self._activations = {value for value in values if value.weight}
        self._weights = set(self._activations)  # with the copies that autocast makes
        self._judged: set[Value] = set()
        self._casts = IntegerCasts(self._real_tensor)
        self._losses: list[InformationLoss] = []
        self._wrong: dict[Stack, WrongActivations] = defaultdict(list)  # by the innermost frame
        self._failed_ops: set[str] = set()

    def run(self) -> ShadowFindings:
        last_reader = {read.value: op for op in self._ops for read in op.reads}
        for op in self._ops:
            self._casts.note_use(op)
            self._judge_stored(op)
            if any(read.value in self._activations for read in op.reads):
                self._run_on_activations(op)
            else:
                self._run_on_inputs(op)
            for value in [*(read.value for read in op.reads), *op.results]:
                if last_reader.get(value, op) is op:
                    self._real.pop(value, None)
                    self._shadows.pop(value, None)
        wrong = sorted(self._wrong.values(), key=lambda line: -max(each.error for each in line))
        return ShadowFindings(self._losses + self._casts.losses, wrong, self._failed_ops)

    # Inputs

    def _run_on_inputs(self, op: TapeOp) -> None:
        self._casts.note_cast(op)
        if not _computes(op):
            self._judge_decisions(op)
            return
        self._run_real(op)
        if self._has_shadowed_read(op) or self._begins_to_round(op):
            self._run_shadow(op, torch.float64)
        for output in op.outputs:
            shadow = self._shadows.get(output.value) if output else None
            if output and shadow and not shadow.rounded.sources:
                real, wide = self._real_tensor(output), output.of(shadow.flat)
                if measured := measures.collapsed_positions(real, wide):
                    self._report(output.value, loss_along(shadow.rounded, measured))

    def _begins_to_round(self, op: TapeOp) -> bool:
        """Whether an op on exact inputs may lose what matters. Few do in a float32 step."""
        for value in op.results:
            if _is_16_bit(value.dtype):
                return True
            if value.dtype is torch.float32 and value in self._real:
                if any(read.value.dtype is torch.float64 for read in op.reads):
                    return True
                if (self._real[value].abs() >= _LARGE_IN_FLOAT32).any():
                    return True
        return False

    def _judge_stored(self, op: TapeOp) -> None:
        for read in op.reads:
            value = read.value
            is_older = (value.is_batch or not value.producer) and value not in self._activations
            if not is_older or not value.dtype.is_floating_point or value in self._judged:
                continue
            self._judged.add(value)
            if read.is_complex or read.numel > _MAX_STORED_ELEMENTS:
                continue
            if measured := measures.rounded_earlier(self._real_tensor(read)):
                self._losses.append(InformationLoss(measured, value.dtype, op, is_earlier=True))

    def _judge_decisions(self, op: TapeOp) -> None:
        rounded = [read for read in op.reads if read.value in self._shadows]
        if not rounded or op.call is None:
            return
        arguments = {name: map_reads(it, self._wide_tensor) for name, it in op.arguments.items()}
        is_whole = all(measures.is_whole(self._wide_tensor(read)) for read in rounded)
        with self._failure_noted(op):
            results = call_widened(op, arguments, torch.float64)
            for output, wide in zip(op.outputs, results, strict=False):
                if output is None or output.value.stored is None:
                    continue
                if measured := measures.changed_decisions(output.contents(), wide, is_whole):
                    value = rounded[0].value
                    self._report(value, loss_along(self._shadows[value].rounded, measured, op))
                    return

    def _judge_input(self, value: Value, reader: TapeOp) -> None:
        shadow = self._shadows[value]
        # As it was made, since a linear layer reads it with its leading axes merged.
        made = next(each for each in shadow.rounded.op.outputs if each and each.value is value)
        real, wide = self._real[value], shadow.flat
        if made.covers_value and not made.is_complex:
            real, wide = made.of(real), made.of(wide)
        is_finite = real.isfinite() & wide.isfinite()
        if measured := measures.wrong_input(real.where(is_finite, 0), wide.where(is_finite, 0)):
            self._report(value, loss_along(shadow.rounded, measured, reader))

    def _report(self, value: Value, loss: InformationLoss) -> None:
        self._losses.append(loss)
        del self._shadows[value]  # so that what follows from it is not reported too

    # Activations

    def _run_on_activations(self, op: TapeOp) -> None:
        for value in dict.fromkeys(read.value for read in op.reads):
            is_input = value not in self._activations
            if is_input and value in self._shadows and value not in self._judged:
                self._judged.add(value)
                self._judge_input(value, op)
        self._activations.update(op.results)
        if not self._runs_activations or not _computes(op):
            return
        self._run_real(op)
        reads_weights = [read.value in self._weights for read in op.reads]
        if op.name == "_to_copy" and all(reads_weights):
            self._weights.update(op.results)
            return
        # A product of two matrices of activations gives distances or similarities, and no layer.
        is_similarity = op.name == "mm" and not any(reads_weights)
        if is_layer(op) and not is_similarity and not self._adds_large_bias(op):
            return
        if self._has_shadowed_read(op) or any(_is_16_bit(each.dtype) for each in op.results):
            self._run_shadow(op, torch.float32)
        for value in op.results:
            if value in self._shadows and self._shadows[value].rounded.error >= WRONG:
                self._wrong[op.stack[:1]].append(self._shadows.pop(value).rounded)

    def _adds_large_bias(self, op: TapeOp) -> bool:
        """Whether a layer's result is mostly one number, as when it predicts in raw units."""
        if op.name not in _LAYERS_WITH_BIAS:
            return False
        spread, mean = torch.std_mean(self._real[op.results[0]], correction=0)
        return bool(mean.abs() > _LARGE_BIAS * spread)

    # Running one op

    def _run_real(self, op: TapeOp) -> None:
        given = {read.value: self._flat(read.value) for read in op.reads}
        run = run_tape(_computed_by(op), replace=given)
        self._real.update({value: run[value] for value in _computed_by(op)})

    def _run_shadow(self, op: TapeOp, wide: torch.dtype) -> None:
        is_quantised = any(value.dtype.itemsize == 1 for value in _computed_by(op))
        if is_quantised or any(part in op.name for part in _TAKEN_AS_EXACT):
            return
        given, sources = {}, []
        for value in dict.fromkeys(read.value for read in op.reads):
            given[value] = self._flat(value)
            if value in self._shadows:
                given[value] = self._shadows[value].flat.to(torch.promote_types(wide, value.dtype))
                sources.append(self._shadows[value].rounded)
        with self._failure_noted(op):
            run = run_tape(
                _computed_by(op), replace=given, call=lambda _, args: call_widened(op, args, wide)
            )
            for value in _computed_by(op):
                real = self._real[value]
                flat = run[value]
                if rounded := measure_rounding(op, real, flat, sources):
                    self._shadows[value] = _Shadow(flat, rounded)

    @contextlib.contextmanager
    def _failure_noted(self, op: TapeOp) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            self._failed_ops.add(op.name)

    def _has_shadowed_read(self, op: TapeOp) -> bool:
        return any(read.value in self._shadows for read in op.reads)

    def _flat(self, value: Value) -> torch.Tensor:
        return self._real[value] if value.is_computed else value.contents()

    def _real_tensor(self, read: Read) -> torch.Tensor:
        return read.of(self._flat(read.value))

    def _wide_tensor(self, read: Read) -> torch.Tensor:
        shadow = self._shadows.get(read.value)
        return read.of(shadow.flat) if shadow else self._real_tensor(read)


def _computed_by(op: TapeOp) -> list[Value]:
    return [value for value in op.results if value.is_computed]


def _computes(op: TapeOp) -> bool:
    return bool(_computed_by(op))


def _is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def _is_narrower(dtype: torch.dtype, wide: torch.dtype) -> bool:
    return dtype.is_floating_point and 1 < dtype.itemsize < wide.itemsize


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """An op on integers, such as a division, gives floats of the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
