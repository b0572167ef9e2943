"""Carries a float64 shadow of every value through a tape, and finds where accuracy is lost.

Running each op alone in float64 would miss a cancellation, which is exact: it only lays bare the
rounding of earlier ops. So an op is judged by how much it enlarges the error of its inputs.
"""

import functools
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from ranktrace._replay.capsule.allowed_ops import OVERWRITING, SHAPE_ONLY, family
from ranktrace._replay.capsule.arguments import converted, decode, returned_tensors
from ranktrace._replay.capsule.index import DTYPES, Index, Op, Output
from ranktrace._replay.capsule.result import Call, Precision
from ranktrace._replay.capsule.run.devices import dropped_out, widened, without_half_to_float
from ranktrace._replay.capsule.run.memory import Memory, overwrite
from ranktrace._replay.capsule.run.precision_ranking import Jump, Operand, Ranking
from ranktrace._replay.capsule.run.rounding_error import Error, measure

_NARROW = tuple(getattr(torch, name) for name in DTYPES if "float" in name and name != "float64")
_WIDE = {name: torch.float64 for name in DTYPES if "float" in name} | {
    "complex64": torch.complex128,
    "complex128": torch.complex128,
}
# Loss scaling must decide as it did, and eigenvectors come with any sign.
_KEPT = ("aten._amp_", "aten._linalg_eigh", "aten.linalg_eig", "aten._linalg_svd")
_SHORTENED = 2.0**-8  # of a float32 product whose factors may be cut to TensorFloat-32 or bfloat16


class Shadowing(NamedTuple):
    inputs: dict[int, Operand]  # by view
    returned: list[torch.Tensor | None]


class Shadow:
    """Integers, masks and random draws keep their real values, so both take the same path."""

    def __init__(self, index: Index, memory: Memory) -> None:
        self._index, self._memory = index, memory
        self._wide: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)  # by storage and dtype
        self._errors: dict[int, dict[int, Error]] = defaultdict(dict)  # by storage and view
        self._hidden: dict[int, Jump | None] = {}  # by storage
        self._ranking = Ranking()
        self._shadowed = 0
        self._unshadowed: Counter[str] = Counter()
        self._results: dict[str, list[Error]] = defaultdict(list)

    def before(self, op: Op, operator: Any) -> Shadowing | None:
        """Run it in float64. None if it keeps its real results."""
        is_kept = op.generator or op.raised or op.name.startswith(_KEPT)
        if is_kept or not any(self._is_float(output.view) for output in op.outputs):
            return None
        inputs = {
            view: Operand(self._error(view), self._hidden.get(self._index.views[view].storage))
            for view in self._float_inputs(op)
        }
        written = {output.view for output in op.outputs}

        @functools.cache
        def tensor_of(view: int) -> torch.Tensor:
            if self._is_float(view):
                return self._tensor(view)
            return (
                self._memory.tensor(view).clone() if view in written else self._memory.tensor(view)
            )

        arguments = decode([op.args, list(op.kwargs.values())], tensor_of, self._memory.place, 4)
        widen = functools.partial(widened, narrow=_NARROW, wide=torch.float64)
        args, values = converted(arguments, widen)
        kwargs = {k: v for k, v in zip(op.kwargs, values, strict=True) if k != "pin_memory"}
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            result = operator(*without_half_to_float(op, args), **kwargs)
        except Exception:
            self._unshadowed[op.name] += 1
            return None
        finally:
            torch.set_default_dtype(default)
        self._shadowed += 1
        return Shadowing(inputs, returned_tensors(result))

    def after(self, op: Op, call: Call, shadowing: Shadowing | None, *, is_short: bool) -> None:
        """The real results have been stored."""
        for output in op.outputs:
            if shadowing and self._follow(output, shadowing.returned):
                self._judge(op, call, output, shadowing.inputs, is_short)
            else:
                self.reset(output.view)
        if op.name == "aten.native_dropout.default" and op.generator:
            values, mask = (output.view for output in op.outputs)
            source, real_mask = self._tensor(next(op.arguments())), self._memory.tensor(mask)
            overwrite(self._tensor(values), dropped_out(source, op.args[1], real_mask))

    def reset(self, view: int) -> None:
        """Its real values are taken to be right."""
        storage, dtype, *_ = self._index.views[view]
        self._note_write(view)
        if dtype in self._wide[storage]:
            overwrite(self._tensor(view), self._memory.tensor(view))

    def mark(self, role: str, view: int) -> None:
        if self._is_float(view):
            self._results[role].append(self._error(view))

    def release(self, storage: int) -> None:
        for table in (self._wide, self._errors, self._hidden):
            table.pop(storage, None)

    def summary(self) -> Precision:
        errors = {
            role: math.hypot(*(each.difference for each in group)) / norm
            for role, group in self._results.items()
            if (norm := math.hypot(*(each.norm for each in group)))
        }
        return Precision(self._ranking.lines(), self._shadowed, dict(self._unshadowed), errors)

    def _follow(self, output: Output, returned: list[torch.Tensor | None]) -> bool:
        """Whether the shadow now holds this output's float64 result."""
        if not self._is_float(output.view):
            return False
        shadow, real = self._tensor(output.view), self._memory.tensor(output.view)
        wide = shadow if output.position is None else dict(enumerate(returned)).get(output.position)
        if wide is None or not wide.shape == shadow.shape == real.shape:
            return False
        if not (real.sum() + wide.sum().to(real.device)).isfinite():
            # An overflow is a fault of its own, and a mask's -inf is none.
            wide = wide.to(real.device)
            wide = torch.where(real.isfinite() & wide.isfinite(), wide, real.to(wide.dtype))
        if wide is not shadow:
            overwrite(shadow, wide)
        self._note_write(output.view)
        return True

    def _judge(
        self, op: Op, call: Call, output: Output, inputs: dict[int, Operand], is_short: bool
    ) -> None:
        # The gradient of a bias is a sum that often is zero but for rounding, as before BatchNorm.
        kind = family(op.name)
        is_bias = kind == "sum" or (kind, output.position) == ("convolution_backward", 2)
        if output.fingerprint is None or (call.site.node and is_bias):
            return
        storage, dtype, *_ = self._index.views[output.view]
        dtypes = {dtype, *(self._index.views[view].dtype for view in inputs)}
        roundings = [torch.finfo(getattr(torch, each)).eps / 2 for each in dtypes]
        self._hidden[storage] = self._ranking.judge(
            call,
            dtype,
            max(_SHORTENED * is_short, *roundings),
            list(inputs.values()),
            self._error(output.view),
        )

    def _float_inputs(self, op: Op) -> set[int]:
        views = list(op.arguments())
        written = {output.view for output in op.outputs}
        if family(op.name) in SHAPE_ONLY:
            views = []
        elif family(op.name) in OVERWRITING:
            views = [view for view in views if view not in written]
        return set(filter(self._is_float, views))

    def _is_float(self, view: int) -> bool:
        return self._index.views[view].dtype in _WIDE

    def _tensor(self, view: int) -> torch.Tensor:
        storage, dtype, offset, shape, strides = self._index.views[view]
        if dtype not in (copies := self._wide[storage]):
            copies[dtype] = self._memory.whole(storage, dtype).to(_WIDE[dtype], copy=True)
        return copies[dtype].as_strided(shape, strides, offset // DTYPES[dtype])

    def _error(self, view: int) -> Error:
        if view not in (known := self._errors[self._index.views[view].storage]):
            known[view] = measure(self._memory.tensor(view), self._tensor(view))
        return known[view]

    def _note_write(self, view: int) -> None:
        storage, dtype, *_ = self._index.views[view]
        self._wide[storage] = {k: v for k, v in self._wide[storage].items() if k == dtype}
        self._errors.pop(storage, None)
        self._hidden.pop(storage, None)
