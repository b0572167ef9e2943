"""`--precision`: carries a float64 copy of every value through a tape, to find lost accuracy.

Running each op alone in float64 would miss a cancellation, which is exact: it only lays bare the
rounding of earlier ops. So the copy, called the shadow, is computed from the start of the step, and
an op is judged by how much it enlarges the error of its inputs.
"""

import functools
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.arguments import decode_arguments, map_arguments, returned_tensors
from ranktrace._replay.capsule.index import DTYPES, CapsuleIndex, OpEntry, OpOutput, TapeView
from ranktrace._replay.capsule.run.details import PrecisionReport
from ranktrace._replay.capsule.run.devices import apply_dropout_mask, widened, without_half_to_float
from ranktrace._replay.capsule.run.memory import TapeMemory, overwrite, view_into
from ranktrace._replay.capsule.run.precision_ranking import (
    ErrorGrowth,
    InputError,
    PrecisionRanking,
)
from ranktrace._replay.capsule.run.rounding_error import RoundingError, measure_rounding_error
from ranktrace._replay.watchers.records import ObservedOp

_FLOAT_NAMES = [name for name in DTYPES if "float" in name]
_NARROW_FLOATS = tuple(getattr(torch, name) for name in _FLOAT_NAMES if name != "float64")
# The dtypes that have a shadow, each with the shadow's dtype.
_SHADOW_DTYPES = {
    **dict.fromkeys(_FLOAT_NAMES, torch.float64),
    **dict.fromkeys(["complex64", "complex128"], torch.complex128),
}
# These keep their real results. Loss scaling must decide as it did, and eigenvectors have any sign.
_UNSHADOWED_PREFIXES = ("aten._amp_", "aten._linalg_eigh", "aten.linalg_eig", "aten._linalg_svd")
# The rounding of a float32 product whose factors may be cut to TensorFloat-32 or bfloat16.
_SHORTENED_ROUNDING = 2.0**-8
_BIAS_POSITION = 2  # among the results of convolution_backward


class ShadowRun(NamedTuple):
    """An op that has run in float64, and is about to run for real."""

    inputs: dict[int, InputError]  # by view
    returned: dict[int, torch.Tensor]  # by position


class Float64Shadow:
    """The float64 copies of a tape's storages.

    Integers, masks and random draws keep their real values, so that both runs take the same path.
    """

    def __init__(self, index: CapsuleIndex, memory: TapeMemory) -> None:
        self._index = index
        self._memory = memory
        # By storage, and then by dtype or by view:
        self._copies: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        self._errors: dict[int, dict[int, RoundingError]] = defaultdict(dict)
        self._latent_growth: dict[int, ErrorGrowth | None] = {}
        self._ranking = PrecisionRanking()
        self._shadowed_ops = 0
        self._unshadowed_ops: Counter[str] = Counter()
        self._result_errors: dict[str, list[RoundingError]] = defaultdict(list)  # by role

    def before_op(self, op: OpEntry, operator: Any) -> ShadowRun | None:
        """Run an op in float64. Return None if its shadows are to take its real results instead."""
        if op.generator or op.raised or op.name.startswith(_UNSHADOWED_PREFIXES):
            return None
        if not any(self._is_float(output.view) for output in op.outputs):
            return None
        inputs = {}
        for view in self._float_inputs(op):
            latent = self._latent_growth.get(self._index.views[view].storage)
            inputs[view] = InputError(self._error_of(view), latent)
        args, kwargs = self._float64_arguments(op)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            result = operator(*args, **kwargs)
        except Exception:
            self._unshadowed_ops[op.name] += 1
            return None
        finally:
            torch.set_default_dtype(default_dtype)
        self._shadowed_ops += 1
        return ShadowRun(inputs, returned_tensors(result))

    def after_op(
        self, op: OpEntry, observed: ObservedOp, run: ShadowRun | None, *, is_shortened: bool
    ) -> None:
        """Store the float64 results and judge the real ones, which are in memory by now."""
        for output in op.outputs:
            if run and self._store(output, run.returned):
                self._judge(observed, output, run.inputs, is_shortened)
            else:
                self.reset(output.view)
        if op.name == "aten.native_dropout.default" and op.generator:
            # The mask is a random draw, but the values that pass it keep their error.
            values, mask = op.outputs
            source = self._shadow_of(op.argument_views()[0])
            dropped = apply_dropout_mask(source, op.args[1], self._memory.tensor(mask.view))
            overwrite(self._shadow_of(values.view), dropped)

    def reset(self, view_number: int) -> None:
        """Take a view's real values to be right."""
        view = self._index.views[view_number]
        self._forget_stale(view)
        if view.dtype in self._copies[view.storage]:
            overwrite(self._shadow_of(view_number), self._memory.tensor(view_number))

    def note_result(self, role: str, view: int) -> None:
        """Count a loss, a gradient or a weight towards the total error of its role."""
        if self._is_float(view):
            self._result_errors[role].append(self._error_of(view))

    def free(self, storage: int) -> None:
        """Drop the shadow of a storage that the tape has finished with."""
        for table in (self._copies, self._errors, self._latent_growth):
            table.pop(storage, None)

    def report(self) -> PrecisionReport:
        """Return the ranked lines, and the total errors of the step's results."""
        total_errors = {}
        for role, errors in self._result_errors.items():
            if norm := math.hypot(*(each.shadow_norm for each in errors)):
                total_errors[role] = math.hypot(*(each.difference_norm for each in errors)) / norm
        lines = self._ranking.worst_lines()
        return PrecisionReport(lines, self._shadowed_ops, dict(self._unshadowed_ops), total_errors)

    def _float64_arguments(self, op: OpEntry) -> tuple[list[Any], dict[str, Any]]:
        written = {output.view for output in op.outputs}

        @functools.cache
        def tensor_of(view: int) -> torch.Tensor:
            if self._is_float(view):
                return self._shadow_of(view)
            real = self._memory.tensor(view)
            return real.clone() if view in written else real  # the real op has yet to write it

        args, kwargs = decode_arguments(op, tensor_of, self._memory.device_of)
        kwargs.pop("pin_memory", None)
        widen = functools.partial(widened, narrow=_NARROW_FLOATS, wide=torch.float64)
        return without_half_to_float(op, map_arguments(args, widen)), map_arguments(kwargs, widen)

    def _store(self, output: OpOutput, returned: dict[int, torch.Tensor]) -> bool:
        """Put an output's float64 result into its shadow, and return whether there was one."""
        if not self._is_float(output.view):
            return False
        shadow = self._shadow_of(output.view)
        real = self._memory.tensor(output.view)
        wide = shadow if output.position is None else returned.get(output.position)
        if wide is None or wide.shape != shadow.shape or shadow.shape != real.shape:
            return False
        if not (real.sum() + wide.sum().to(real.device)).isfinite():
            # An overflow is a fault of its own, and a mask's -inf is none. Neither counts here.
            wide = wide.to(real.device)
            wide = torch.where(real.isfinite() & wide.isfinite(), wide, real.to(wide.dtype))
        if wide is not shadow:
            overwrite(shadow, wide)
        self._forget_stale(self._index.views[output.view])
        return True

    def _judge(
        self, op: ObservedOp, output: OpOutput, inputs: dict[int, InputError], is_shortened: bool
    ) -> None:
        if output.fingerprint is None or _is_bias_gradient(op, output):
            return
        view = self._index.views[output.view]
        dtypes = {view.dtype, *(self._index.views[each].dtype for each in inputs)}
        rounding = max(torch.finfo(getattr(torch, dtype)).eps / 2 for dtype in dtypes)
        if is_shortened:
            rounding = max(rounding, _SHORTENED_ROUNDING)
        self._latent_growth[view.storage] = self._ranking.judge(
            op, view.dtype, rounding, list(inputs.values()), self._error_of(output.view)
        )

    def _float_inputs(self, op: OpEntry) -> set[int]:
        """Return the floating-point views whose values go into an op's results."""
        family = allowed_ops.family(op.name)
        if family in allowed_ops.SHAPE_ONLY:
            return set()
        views = op.argument_views()
        if family in allowed_ops.OVERWRITING:
            written = {output.view for output in op.outputs}
            views = [view for view in views if view not in written]
        return set(filter(self._is_float, views))

    def _is_float(self, view: int) -> bool:
        return self._index.views[view].dtype in _SHADOW_DTYPES

    def _shadow_of(self, view_number: int) -> torch.Tensor:
        """Return a view's float64 tensor. A shadow begins as a copy of the real values."""
        view = self._index.views[view_number]
        copies = self._copies[view.storage]
        if view.dtype not in copies:
            real = self._memory.whole_storage(view.storage, view.dtype)
            copies[view.dtype] = real.to(_SHADOW_DTYPES[view.dtype], copy=True)
        return view_into(copies[view.dtype], view)

    def _error_of(self, view: int) -> RoundingError:
        known = self._errors[self._index.views[view].storage]
        if view not in known:
            known[view] = measure_rounding_error(self._memory.tensor(view), self._shadow_of(view))
        return known[view]

    def _forget_stale(self, written: TapeView) -> None:
        """After a write, drop the storage's measured errors and its shadows under other dtypes."""
        storage = written.storage
        copies = self._copies[storage]
        self._copies[storage] = {d: copy for d, copy in copies.items() if d == written.dtype}
        self._errors.pop(storage, None)
        self._latent_growth.pop(storage, None)


def _is_bias_gradient(op: ObservedOp, output: OpOutput) -> bool:
    """A bias's gradient is a sum that is often zero but for rounding, as before BatchNorm."""
    if not op.node:
        return False
    family = allowed_ops.family(op.op)
    return family == "sum" or (
        family == "convolution_backward" and output.position == _BIAS_POSITION
    )
