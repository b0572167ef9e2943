"""Follows NaN and Inf from op to op, so that one which matters can be traced to its origin.

Each storage that holds a non-finite value is tagged with the op that the value came from, and an
op passes the tag on from its inputs to its outputs. An infinity that the program wrote as a
constant is an attention mask or the like, and is blamed only if it gets through. Where a mask turns
into NaN, the op that turned it is blamed.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ranktrace._replay.watchers.observe import dense_tensors, input_stats, observe_op, tensor_stats
from ranktrace._replay.watchers.records import NanOrigin, NanSource, TensorStats
from ranktrace._tracer.runtime.levels.op_calls import COLLECTIVE_NAMESPACES, OpCall, computes_values
from ranktrace._tracer.torch_private.tensors import (
    operators_unobserved,
    pin_storage_key,
    storage_key,
)

# An in-place op destroys its input, so that is measured before every such op, in case it turns out
# to be the fault. Above this many elements, that would be too slow.
_MAX_ELEMENTS_TO_MEASURE = 1 << 22


class _WorstValue(IntEnum):
    """The worst kind of value in a tensor, in order of severity."""

    FINITE = 0
    MASK = 1  # -inf, and no +inf or NaN
    INFINITE = 2
    NAN = 3


class _StorageTag(NamedTuple):
    origin: NanOrigin
    pin: object  # keeps the storage's key from being used again


class _NonFinite(NamedTuple):
    """A tensor that holds NaN or Inf."""

    severity: _WorstValue
    origin: NanOrigin | None  # None if the value was there before any watched op


class NanOriginWatcher:
    """An `OpWatcher` that can say, of any tensor, where its NaN or Inf came from."""

    def __init__(self) -> None:
        self._tags: dict[int, _StorageTag] = {}  # by storage key
        self._op_count = 0
        # Of the op that is running:
        self._bad_inputs: list[_NonFinite] = []
        self._overwritten_input: list[TensorStats] = []

    def origin_of(self, tensors: Iterable[torch.Tensor]) -> NanOrigin | None:
        """Return the origin of the NaN or Inf in these tensors, or None if they are finite."""
        with operators_unobserved():
            bad = self._non_finite(dense_tensors(list(tensors)))
        if not bad:
            return None
        return _likeliest_origin(bad) or NanOrigin(how=NanSource.UNSEEN)

    def before(self, call: OpCall) -> None:
        self._op_count += 1
        if not computes_values(call.func):
            return
        updated = call.updated()
        with operators_unobserved():
            inputs = dense_tensors([call.arguments(written=False), updated])
            self._bad_inputs = self._non_finite(inputs)
            self._overwritten_input = []
            in_place = dense_tensors(updated)
            if in_place and in_place[0].numel() <= _MAX_ELEMENTS_TO_MEASURE:
                self._overwritten_input = [tensor_stats(in_place[0])]

    def after(self, call: OpCall, result: Any) -> None:
        outputs = dense_tensors([result, call.arguments(written=True)])
        with operators_unobserved():
            if getattr(call.func, "namespace", "") in COLLECTIVE_NAMESPACES:
                self._tag_collective(call, dense_tensors([result, call.args]))
            elif computes_values(call.func):
                self._tag_outputs(call, outputs)
            elif "empty" in call.func.__name__:
                self._tag(outputs, self._new_origin(call, NanSource.UNINITIALISED))

    def _tag_collective(self, call: OpCall, tensors: list[torch.Tensor]) -> None:
        """Tag the tensors without looking at them, since a collective's results arrive later."""
        origin = _likeliest_origin(self._bad_inputs)
        if origin is None or origin.how == NanSource.UNINITIALISED:
            origin = self._new_origin(call, NanSource.RECEIVED)
        self._tag(tensors, origin)

    def _tag_outputs(self, call: OpCall, outputs: list[torch.Tensor]) -> None:
        origin = None
        for tensor in outputs:
            severity = _severity(tensor)
            if severity != _WorstValue.FINITE:
                origin = origin or self._origin_of_output(call, tensor, severity)
                self._tag([tensor], origin)
            elif tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes():
                self._tags.pop(storage_key(tensor), None)  # the whole storage is finite again

    def _origin_of_output(
        self, call: OpCall, output: torch.Tensor, severity: _WorstValue
    ) -> NanOrigin:
        """Return the origin that the output inherits from an input, or else this op."""
        inherited = _likeliest_origin(self._bad_inputs) or self._pending_collective(call, output)
        worst_input = max((each.severity for each in self._bad_inputs), default=_WorstValue.FINITE)
        if inherited:
            reads_mask = inherited.how == NanSource.CONSTANT
            makes_first_nan = severity == _WorstValue.NAN and worst_input != _WorstValue.NAN
            if not (reads_mask and makes_first_nan):
                return inherited
        else:
            reads_mask = worst_input == _WorstValue.MASK

        if reads_mask:
            how = NanSource.COMPUTED if severity == _WorstValue.NAN else NanSource.CONSTANT
        elif self._bad_inputs:
            how = NanSource.EARLIER
        elif severity != _WorstValue.NAN and _has_infinite_argument(call):
            how = NanSource.CONSTANT
        else:
            how = NanSource.COMPUTED
        read = dense_tensors(call.arguments(written=False))
        inputs = self._overwritten_input + input_stats(read)
        return replace(self._new_origin(call, how), inputs=inputs, output=tensor_stats(output))

    def _pending_collective(self, call: OpCall, output: torch.Tensor) -> NanOrigin | None:
        """Return the tag that a copy's target has already.

        gloo delivers some results by a copy from a buffer of its own, which has no tag.
        """
        if not call.func.__name__.startswith("copy_") or not self._bad_inputs:
            return None
        tag = self._tags.get(storage_key(output))
        if tag is None or tag.origin.how == NanSource.UNINITIALISED:
            return None
        return tag.origin

    def _new_origin(self, call: OpCall, how: NanSource) -> NanOrigin:
        return NanOrigin(**vars(observe_op(call, self._op_count)), how=how)

    def _tag(self, tensors: list[torch.Tensor], origin: NanOrigin) -> None:
        for tensor in tensors:
            self._tags[storage_key(tensor)] = _StorageTag(origin, pin_storage_key(tensor))

    def _non_finite(self, tensors: list[torch.Tensor]) -> list[_NonFinite]:
        found = []
        for tensor in tensors:
            severity = _severity(tensor)
            if severity != _WorstValue.FINITE:
                tag = self._tags.get(storage_key(tensor))
                found.append(_NonFinite(severity, tag.origin if tag else None))
        return found


def _likeliest_origin(tensors: list[_NonFinite]) -> NanOrigin | None:
    """Return the origin of the most suspect tensor: not a mask, and spoilt the earliest."""

    def suspicion(tensor: _NonFinite) -> tuple[bool, bool, int]:
        is_worse_than_mask = tensor.severity > _WorstValue.MASK
        if tensor.origin is None:
            return is_worse_than_mask, is_worse_than_mask, 0
        return tensor.origin.how != NanSource.CONSTANT, is_worse_than_mask, -tensor.origin.order

    return max(tensors, key=suspicion).origin if tensors else None


def _severity(tensor: torch.Tensor) -> _WorstValue:
    if not tensor.is_floating_point() and not tensor.is_complex():
        return _WorstValue.FINITE
    values = tensor.abs() if tensor.is_complex() else tensor
    if values.itemsize < 2:
        values = values.float()
    lowest, highest = torch.stack(torch.aminmax(values)).tolist()
    if math.isnan(lowest):
        return _WorstValue.NAN
    if highest == math.inf:
        return _WorstValue.INFINITE
    return _WorstValue.MASK if lowest == -math.inf else _WorstValue.FINITE


def _has_infinite_argument(call: OpCall) -> bool:
    arguments = (*call.args, *call.kwargs.values())
    return any(isinstance(value, float) and math.isinf(value) for value in arguments)
