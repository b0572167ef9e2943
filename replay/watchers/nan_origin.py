"""Follows NaN and Inf from op to op, so that one which matters can be traced to its origin.

Each storage that holds a non-finite value is tagged with the op that the value came from, and an
op passes the tag on from its inputs to its outputs. An infinity that the program wrote as a
constant is an attention mask or the like, and is blamed only if it gets through. Where a mask turns
into NaN, the op that turned it is blamed.

Native code, such as a Triton kernel, writes without any op. It shows as a NaN or Inf in memory that
had none earlier in the step. `begin_native` and `end_native` tell which call that was.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ranktrace._replay.watchers import new_memory
from ranktrace._replay.watchers.non_finite import (
    NonFinite,
    WorstValue,
    blame,
    likeliest_origin,
    severity_of,
)
from ranktrace._replay.watchers.observe import dense_tensors, input_stats, observe_op, tensor_stats
from ranktrace._replay.watchers.records import NanOrigin, NanSource, ObservedOp, TensorStats
from ranktrace._tracer.runtime.levels.op_calls import COLLECTIVE_NAMESPACES, OpCall, computes_values
from ranktrace._tracer.torch_private.tensors import (
    operators_unobserved,
    pin_storage_key,
    storage_key,
)

# An in-place op destroys its input, so that is measured before every such op, in case it turns out
# to be the fault. Above this many elements, that would be too slow.
_MAX_ELEMENTS_TO_MEASURE = 1 << 22


class _StorageTag(NamedTuple):
    origin: NanOrigin
    pin: Any  # keeps the storage's key from being used again, and tells when it is freed
    # Only for memory that no op has written yet:
    dtype: torch.dtype | None = None  # as which it was allocated
    possible_input: NanOrigin | None = None  # of a NaN or Inf that existed at that time


class _NativeCall(NamedTuple):
    """A running call that may compute outside the dispatcher."""

    place: ObservedOp
    arguments: list[torch.Tensor]
    bad_inputs: dict[int, NonFinite]  # by position among the arguments
    garbage: dict[int, int]  # how many marked elements each uninitialised argument had


class NanOriginWatcher:
    """An `OpWatcher` that can say, of any tensor, where its NaN or Inf came from.

    With `fills_new_memory`, any read of uninitialised memory gives NaN, not only an unlucky one.
    """

    def __init__(self, *, fills_new_memory: bool = False) -> None:
        self._fills_new_memory = fills_new_memory
        self._tags: dict[int, _StorageTag] = {}  # by storage key
        self._finite: dict[int, object] = {}  # the pins of storages that an op has left finite
        self._padded: dict[int, object] = {}  # and of those in which NaN and Inf mean nothing
        self._spoilt: list[_StorageTag] = []  # the tags of what is worse than a mask, in order
        self._latest_origin: NanOrigin | None = None  # of those, even if its tensor is freed
        self._native_calls: dict[int, list[_NativeCall]] = defaultdict(list)  # by thread
        self._op_count = 0
        # Of the op that is running:
        self._bad_inputs: list[NonFinite] = []
        self._overwritten_input: list[TensorStats] = []

    def origin_of(self, tensors: Iterable[torch.Tensor]) -> NanOrigin | None:
        """Return the origin of the NaN or Inf in these tensors, or None if they are finite."""
        with operators_unobserved():
            bad = self._non_finite(dense_tensors(list(tensors)), ObservedOp(number=self._op_count))
        if not bad:
            return None
        return likeliest_origin(list(bad.values())) or NanOrigin(how=NanSource.UNSEEN)

    def before(self, call: OpCall) -> None:
        self._op_count += 1
        if not computes_values(call.func):
            return
        updated = call.updated()
        with operators_unobserved():
            inputs = dense_tensors([call.arguments(written=False), updated])
            reader = observe_op(call, self._op_count)
            self._bad_inputs = list(self._non_finite(inputs, reader).values())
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
                self._tag_new_memory(call, outputs)

    @property
    def native_place(self) -> ObservedOp | None:
        """The place of the innermost native call that is running on this thread."""
        calls = self._native_calls[threading.get_ident()]
        return calls[-1].place if calls else None

    def begin_native(self, place: ObservedOp, arguments: Any) -> None:
        """Note a call that may write outside the dispatcher, such as a kernel's launch."""
        tensors = dense_tensors(arguments)
        place = replace(place, number=self._op_count)
        with operators_unobserved():
            bad_inputs = self._non_finite(tensors, place)
            garbage = {}
            for position, each in bad_inputs.items():
                if each.origin and each.origin.how == NanSource.UNINITIALISED:
                    garbage[position] = new_memory.count_garbage(tensors[position])
        call = _NativeCall(place, tensors, bad_inputs, garbage)
        self._native_calls[threading.get_ident()].append(call)

    def end_native(self, result: Any) -> None:
        """Trace what the innermost such call has left in its results and its arguments."""
        calls = self._native_calls[threading.get_ident()]
        call = calls[-1]
        bad_before = {storage_key(call.arguments[position]) for position in call.bad_inputs}
        try:
            tensors = dense_tensors([result, call.arguments])
            for tensor in tensors:
                if storage_key(tensor) not in bad_before:
                    self._finite[storage_key(tensor)] = pin_storage_key(tensor)
            with operators_unobserved():
                self._non_finite(tensors, call.place)
        finally:
            calls.pop()

    def abandon_native(self) -> None:
        """Forget the innermost such call, which has raised."""
        self._native_calls[threading.get_ident()].pop()

    def _tag_collective(self, call: OpCall, tensors: list[torch.Tensor]) -> None:
        """Tag the tensors without looking at them, since a collective's results arrive later."""
        origin = likeliest_origin(self._bad_inputs)
        if origin is None or origin.how == NanSource.UNINITIALISED:
            origin = self._new_origin(call, NanSource.RECEIVED)
        for tensor in tensors:
            self._tags[storage_key(tensor)] = _StorageTag(origin, pin_storage_key(tensor))

    def _tag_new_memory(self, call: OpCall, tensors: list[torch.Tensor]) -> None:
        origin = self._new_origin(call, NanSource.UNINITIALISED)
        for tensor in tensors:
            if self._fills_new_memory or severity_of(tensor) != WorstValue.FINITE:
                new_memory.mark_garbage(tensor, everywhere=self._fills_new_memory)
            pin = pin_storage_key(tensor)
            tag = _StorageTag(origin, pin, tensor.dtype, self._latest_live_origin())
            self._tags[storage_key(tensor)] = tag

    def _tag_outputs(self, call: OpCall, outputs: list[torch.Tensor]) -> None:
        if outputs and _is_fused_attention(call) and severity_of(outputs[0]) == WorstValue.FINITE:
            for tensor in outputs[1:]:
                self._padded[storage_key(tensor)] = pin_storage_key(tensor)
            outputs = outputs[:1]
        origin = None
        for tensor in outputs:
            severity = severity_of(tensor)
            if severity != WorstValue.FINITE:
                origin = origin or self._origin_of_output(call, tensor, severity)
                self._tag(tensor, origin, severity)
            elif tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes():
                self._tags.pop(storage_key(tensor), None)  # the whole storage is finite again
                self._finite[storage_key(tensor)] = pin_storage_key(tensor)

    def _origin_of_output(
        self, call: OpCall, output: torch.Tensor, severity: WorstValue
    ) -> NanOrigin:
        """Return the origin that the output inherits from an input, or else this op."""
        inherited = likeliest_origin(self._bad_inputs) or self._pending_collective(call, output)
        how = blame(self._bad_inputs, inherited, severity)
        if isinstance(how, NanOrigin):
            return how
        if not self._bad_inputs and severity != WorstValue.NAN and _has_infinite_argument(call):
            how = NanSource.CONSTANT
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

    def _tag(self, tensor: torch.Tensor, origin: NanOrigin, severity: WorstValue) -> None:
        tag = self._tags[storage_key(tensor)] = _StorageTag(origin, pin_storage_key(tensor))
        if severity > WorstValue.MASK and origin.how != NanSource.CONSTANT:
            self._spoilt.append(tag)
            self._latest_origin = origin

    def _latest_live_origin(self) -> NanOrigin | None:
        while self._spoilt and self._spoilt[-1].pin.expired():
            self._spoilt.pop()
        return self._spoilt[-1].origin if self._spoilt else None

    def _non_finite(self, tensors: list[torch.Tensor], reader: ObservedOp) -> dict[int, NonFinite]:
        """Return those that hold NaN or Inf, by position. `reader` is about to use them."""
        found = {}
        for position, tensor in enumerate(tensors):
            severity = severity_of(tensor)
            if severity == WorstValue.FINITE or storage_key(tensor) in self._padded:
                continue
            if self._was_written_natively(tensor):
                self._tag(tensor, self._native_origin(tensor, severity, reader), severity)
            tag = self._tags.get(storage_key(tensor))
            found[position] = NonFinite(severity, tag.origin if tag else None)
        return found

    def _was_written_natively(self, non_finite: torch.Tensor) -> bool:
        tag = self._tags.get(storage_key(non_finite))
        if tag is None:
            return storage_key(non_finite) in self._finite
        if tag.dtype is None:
            return False
        if tag.dtype == non_finite.dtype and new_memory.can_be_marked(tag.dtype):
            return not new_memory.is_only_garbage(non_finite)
        return self.native_place is not None  # there is no mark to go by

    def _native_origin(
        self, output: torch.Tensor, severity: WorstValue, reader: ObservedOp
    ) -> NanOrigin:
        """Blame the running native call, or else the line that allocated or reads the memory."""
        calls = self._native_calls[threading.get_ident()]
        if calls:
            return self._origin_in_call(calls[-1], output, severity)
        # The code's inputs are not known, so any NaN that it may have read is the likelier origin.
        tag = self._tags.get(storage_key(output))
        if earlier := (tag.possible_input if tag else self._latest_live_origin()):
            return earlier
        origin = tag.origin if tag else NanOrigin(**vars(reader), how=NanSource.NATIVE)
        return replace(origin, op="", how=NanSource.NATIVE, output=tensor_stats(output))

    def _origin_in_call(
        self, call: _NativeCall, output: torch.Tensor, severity: WorstValue
    ) -> NanOrigin:
        bad_inputs = []
        inputs = []
        for position, tensor in enumerate(call.arguments):
            garbage = call.garbage.get(position)
            if garbage is not None and new_memory.count_garbage(tensor) != garbage:
                continue  # an output
            if position in call.bad_inputs:
                bad_inputs.append(call.bad_inputs[position])
            if storage_key(tensor) != storage_key(output):
                inputs.append(tensor)
        # The call's own ops may have made a NaN, and handed it to the kernel.
        inherited = likeliest_origin(bad_inputs)
        latest = self._latest_origin
        if latest and not bad_inputs and latest.order > call.place.order:
            inherited = latest
        how = blame(bad_inputs, inherited, severity)
        if isinstance(how, NanOrigin):
            return how
        place = replace(call.place, inputs=input_stats(inputs), output=tensor_stats(output))
        return NanOrigin(**vars(place), how=NanSource.NATIVE if how == NanSource.COMPUTED else how)


def _is_fused_attention(call: OpCall) -> bool:
    """Whether it is a forward op whose log-sum-exp has +inf for padding and for masked rows."""
    name = str(call.func)
    return name.startswith("aten._scaled_dot_product") and "backward" not in name


def _has_infinite_argument(call: OpCall) -> bool:
    arguments = (*call.args, *call.kwargs.values())
    return any(isinstance(value, float) and math.isinf(value) for value in arguments)
