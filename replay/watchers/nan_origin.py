"""Follows NaN and Inf from op to op, so that one which matters can be traced to its birth.

An infinity that the program wrote as a constant is a mask, and a birth only if it gets through.
Where a mask turns into NaN, the op that turned it is the birth.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from ranktrace._replay.mailbox import Sighting
from ranktrace._replay.watchers.observe import describe, plain_tensors, sighting
from ranktrace._tracer.runtime.levels.op_calls import COLLECTIVE_NAMESPACES, OpCall, computes_values
from ranktrace._tracer.torch_private.tensors import (
    operators_unobserved,
    pin_storage_key,
    storage_key,
)

_LARGEST_DESCRIBED = 1 << 22  # elements of a tensor that an op is about to overwrite


class _Kind(IntEnum):
    FINITE = 0
    MASK = 1  # nothing but -inf
    INFINITE = 2
    NAN = 3


@dataclass(frozen=True)
class _Origin:
    sighting: Sighting
    how: str  # "computed", "constant", "received", "uninitialised" or "earlier"
    order: int


class Births:
    """An `OpWatcher`."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[object, _Origin]] = {}  # by storage key, each with its pin
        self._count = 0
        self._inputs: list[tuple[_Kind, _Origin | None]] = []
        self._before: list[dict[str, Any]] = []

    def origin_of(self, tensors: Iterable[torch.Tensor]) -> Sighting | None:
        """Of the NaN or Inf in these tensors. `how` is "unseen" if no watched op had a part."""
        with operators_unobserved():
            bad = self._bad(plain_tensors(list(tensors)))
        if not bad:
            return None
        origin = _likeliest(bad)
        return origin.sighting | {"how": origin.how} if origin else {"how": "unseen"}

    def before(self, call: OpCall) -> None:
        self._count += 1
        if computes_values(call.func):
            kept = call.updated()
            with operators_unobserved():
                self._inputs = self._bad(plain_tensors([call.arguments(written=False), kept]))
                small = [t for t in plain_tensors(kept)[:1] if t.numel() <= _LARGEST_DESCRIBED]
                self._before = [describe(tensor) for tensor in small]

    def after(self, call: OpCall, result: Any) -> None:
        outputs = plain_tensors([result, call.arguments(written=True)])
        with operators_unobserved():
            if getattr(call.func, "namespace", "") in COLLECTIVE_NAMESPACES:
                self._mark_later(call, plain_tensors([result, call.args]), "received")
            elif computes_values(call.func):
                self._follow(call, outputs)
            elif "empty" in call.func.__name__:
                self._mark_later(call, outputs, "uninitialised")

    def _follow(self, call: OpCall, outputs: list[torch.Tensor]) -> None:
        origin = None
        for tensor in outputs:
            if kind := _kind(tensor):
                origin = origin or self._origin_at(call, tensor, kind)
                self._mark(tensor, origin)
            elif tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes():
                self._origins.pop(storage_key(tensor), None)

    def _origin_at(self, call: OpCall, output: torch.Tensor, kind: _Kind) -> _Origin:
        inherited = _likeliest(self._inputs) or self._awaited(call, output)
        worst = max((each for each, _ in self._inputs), default=_Kind.FINITE)
        is_mask = inherited.how == "constant" if inherited else worst is _Kind.MASK
        if inherited and not (is_mask and kind is _Kind.NAN and worst is not _Kind.NAN):
            return inherited
        if is_mask:
            how = "computed" if kind is _Kind.NAN else "constant"
        elif self._inputs:
            how = "earlier"
        else:
            how = "constant" if _has_infinite_constant(call, kind) else "computed"
        read = plain_tensors(call.arguments(written=False))
        inputs = self._before + [describe(tensor) for tensor in read[:4]]
        seen = sighting(call, self._count) | {"inputs": inputs, "output": describe(output)}
        return _Origin(seen, how, self._count)

    def _awaited(self, call: OpCall, output: torch.Tensor) -> _Origin | None:
        """gloo delivers some results by a copy from a buffer of its own."""
        known = self._origins.get(storage_key(output))
        is_delivery = call.func.__name__.startswith("copy_") and self._inputs
        return known[1] if is_delivery and known and known[1].how != "uninitialised" else None

    def _mark_later(self, call: OpCall, tensors: list[torch.Tensor], how: str) -> None:
        origin = _Origin(sighting(call, self._count), how, self._count)
        earlier = _likeliest(self._inputs) if how == "received" else None
        is_real = earlier is not None and earlier.how != "uninitialised"
        for tensor in tensors:
            self._mark(tensor, earlier if earlier and is_real else origin)

    def _mark(self, tensor: torch.Tensor, origin: _Origin) -> None:
        self._origins[storage_key(tensor)] = pin_storage_key(tensor), origin

    def _bad(self, tensors: list[torch.Tensor]) -> list[tuple[_Kind, _Origin | None]]:
        kinds = ((_kind(tensor), self._origins.get(storage_key(tensor))) for tensor in tensors)
        return [(kind, known and known[1]) for kind, known in kinds if kind]


def _likeliest(bad: list[tuple[_Kind, _Origin | None]]) -> _Origin | None:
    """None if the worst of them was there before any watched op."""

    def suspicion(pair: tuple[_Kind, _Origin | None]) -> tuple[bool, bool, int]:
        kind, origin = pair
        is_constant = origin.how == "constant" if origin else kind is _Kind.MASK
        return not is_constant, kind > _Kind.MASK, -origin.order if origin else 0

    return max(bad, key=suspicion)[1] if bad else None


def _kind(tensor: torch.Tensor) -> _Kind:
    if not tensor.is_floating_point() and not tensor.is_complex():
        return _Kind.FINITE
    values = tensor.abs() if tensor.is_complex() else tensor
    low, high = torch.stack(
        torch.aminmax(values.float() if values.itemsize < 2 else values)
    ).tolist()
    if low != low:
        return _Kind.NAN
    if high == torch.inf:
        return _Kind.INFINITE
    return _Kind.MASK if low == -torch.inf else _Kind.FINITE


def _has_infinite_constant(call: OpCall, kind: _Kind) -> bool:
    numbers = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, float)]
    return kind is not _Kind.NAN and any(abs(number) == torch.inf for number in numbers)
