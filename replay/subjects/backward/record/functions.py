"""Tapes the calls of custom autograd Functions.

The ops of a Function's forward go on the tape like any others, so that a run differentiates the
forward itself. If the forward computes outside the dispatcher, as Triton and NumPy do, those ops do
not tell all, and the Function becomes one op that calls it again.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.folding import have_same_bits
from ranktrace._replay.subjects.backward.real_backward import Checkpoint
from ranktrace._replay.subjects.backward.record.backward_watcher import (
    BackwardWatcher,
    checkpoint_among,
)
from ranktrace._replay.subjects.backward.record.rerunnable import (
    GeneratorStates,
    map_tensors,
    tensors_among,
)
from ranktrace._replay.subjects.backward.record.storages import elements_of, extent_of, is_dense
from ranktrace._replay.subjects.backward.record.taper import ALLOCATING_OPS, Taper, takes_only_shape
from ranktrace._replay.subjects.backward.tape import TapeOp, Value, reads_in
from ranktrace._replay.subjects.backward.torch_private import (
    OperatorSchema,
    inner_tensors,
    is_inside_checkpoint,
    node_among,
)
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.torch_private.tensors import view_base

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHECKSUM_ROWS = 61  # a prime, so that moving elements changes the sums of these many parts


@dataclass
class _OpenCall:
    call: FunctionCall
    states: GeneratorStates
    checksums: dict[Value, torch.Tensor] = field(default_factory=dict)  # of what it has seen


class FunctionTaper:
    """Follows the calls of custom Functions that the program is inside."""

    def __init__(self, taper: Taper, watcher: BackwardWatcher) -> None:
        self.calls: list[FunctionCall] = []  # that have ended
        self._taper = taper
        self._watcher = watcher
        self._open: list[_OpenCall] = []

    @property
    def is_inside(self) -> bool:
        """Whether a Function's forward is running."""
        return bool(self._open)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The reentrant checkpoint whose forward is running."""
        return checkpoint_among([each.call for each in self._open])

    def begin(self, function: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note that a Function is about to be called."""
        taper = self._taper
        tensors = tensors_among(args)
        arguments = [
            map_tensors(each, lambda one: taper.reader.describe(one) or one) for each in args
        ]
        states = GeneratorStates(tensors)
        call_again = functools.partial(_call_again, apply, states, _autocast_dtypes())
        call = FunctionCall(function, taper.modules.path, current_stack(), arguments, call_again)
        call.runs_given_code = any(map(_is_code, args))
        call.is_in_checkpoint = self.checkpoint is not None or is_inside_checkpoint()
        call.has_wrappers = any(inner_tensors(tensor)[0] is not tensor for tensor in tensors)
        stopped = []
        for tensor in tensors:
            read = taper.reader.describe(tensor)
            if call.runs_given_code and not (read and read.flows):
                stopped.append(tensor)
        flowing = {read.value for read in reads_in(arguments) if read.flows}
        hidden = taper.flow.enter(flowing, honours_stops=call.runs_given_code)
        hidden.detached.update((id(tensor), tensor) for tensor in stopped)
        for outer in self._open:
            outer.call.inner_calls.append(call)
        self._open.append(_OpenCall(call, states))
        self._remember(tensors)

    def before_op(
        self, schema: OperatorSchema, given: dict[str, Any], written: list[torch.Tensor]
    ) -> None:
        """Look for signs of unseen work in the tensors that an op is about to read."""
        if given.get("generator") is not None:
            for opened in self._open:
                opened.states.add(given["generator"])
        if not self._open or self._open[-1].call.runs_given_code or takes_only_shape(schema):
            return
        tensors, written_ids = tensors_among(given.values()), set(map(id, written))
        self._look_for_unseen_work([each for each in tensors if id(each) not in written_ids])
        call = self._open[-1].call
        if schema.name == "_local_scalar_dense":  # `item`
            call.is_opaque |= is_dense(tensors[0]) and self._taper.reader.read(tensors[0]).flows

    def after_op(self, op: TapeOp, outputs: list[torch.Tensor]) -> None:
        """Note an op that has run."""
        for each in self._open:
            each.call.ops.append(op)
            each.call.communicates |= op.namespace == "collective"
        if self._open and op.namespace != "collective":
            self._remember(outputs)

    def end(self, args: tuple[Any, ...], result: Any) -> None:
        """Note that the innermost Function has returned. Its result is None if it has raised."""
        taper = self._taper
        results = _results_of(result)
        self._look_for_unseen_work(tensors_among(results))
        opened = self._open.pop()
        taper.flow.leave()
        call = opened.call
        opened.states.forget_unused()
        if call.is_opaque and not call.communicates and not call.has_wrappers:
            self._add_as_one_op(call, results)
        for each in results:
            call.outputs.append(
                taper.reader.describe(each) if isinstance(each, torch.Tensor) else None
            )
        self._watcher.watch_function(call, args, tensors_among(results))
        self._follow_taped_backward(call, tensors_among(results))
        self.calls.append(call)

    def _follow_taped_backward(self, call: FunctionCall, results: list[torch.Tensor]) -> None:
        """With `create_graph`, a Function's backward becomes a part of a later loss.

        That loss depends on what the forward has computed and saved, but autograd does not know.
        """
        node = node_among(results, call.function)
        if node is None or call.runs_given_code:
            return
        flow, is_inside = self._taper.flow, False

        def before(_received: Any) -> None:
            nonlocal is_inside
            is_inside = torch.is_grad_enabled() and self._watcher.current is None
            if is_inside:
                flow.enter(call.intermediates)

        def after(_returned: Any, _received: Any) -> None:
            if is_inside:
                flow.leave()

        node.register_prehook(before)
        node.register_hook(after)

    def _add_as_one_op(self, call: FunctionCall, results: list[Any]) -> None:
        taper = self._taper
        arguments = {str(position): each for position, each in enumerate(call.arguments)}
        op = taper.new_op(call.function.__name__, "function", arguments)
        op.call = functools.partial(_call_as_op, call)
        dense = [each for each in tensors_among(results) if is_dense(each)]
        for tensor in dense:
            taper.storages.end_values(tensor)
        for each in results:
            if any(each is tensor for tensor in dense):
                taper.add_output(op, each, taper.storages.add(each, extent_of(each), op))
            else:
                op.outputs.append(None)
        self.after_op(op, dense)

    def _remember(self, tensors: list[torch.Tensor]) -> None:
        opened = self._open[-1]
        if opened.call.runs_given_code or opened.call.is_opaque:
            return
        for tensor in filter(_is_dense_float, tensors):
            region = self._taper.storages.find(tensor)
            if region is not None and region.arriving is None:
                opened.checksums[region.value] = _checksum(
                    elements_of(tensor.untyped_storage(), region.extent)
                )

    def _look_for_unseen_work(self, tensors: list[torch.Tensor]) -> None:
        """Mark the call as opaque if one of these has contents that no taped op gave it."""
        opened = self._open[-1]
        call = opened.call
        if call.is_opaque or call.function is CheckpointFunction:
            return
        for tensor in filter(_is_dense_float, tensors):
            region = self._taper.storages.find(tensor)
            if region is None:  # from NumPy, or a table that the Function keeps
                call.is_opaque |= not isinstance(view_base(tensor), torch.nn.Parameter)
                continue
            producer = region.value.producer
            if producer is not None and producer.name.startswith(ALLOCATING_OPS):
                call.is_opaque |= any(op is producer for op in call.ops)
            if region.value in opened.checksums:
                now = _checksum(elements_of(tensor.untyped_storage(), region.extent))
                call.is_opaque |= not have_same_bits(now, opened.checksums[region.value])


def _is_code(argument: Any) -> bool:
    """A Function that runs layers may be given them in a list, as reversible networks are."""
    if isinstance(argument, list | tuple):
        return any(map(_is_code, argument))
    return callable(argument) and not isinstance(argument, type)


def _is_dense_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype.to_real().is_floating_point and is_dense(tensor)


def _checksum(flat: torch.Tensor) -> torch.Tensor:
    """Sum the bits as integers, since one infinite element would hide the others."""
    bits = flat.view(_INTEGERS_BY_SIZE[flat.itemsize])
    rest = len(bits) % _CHECKSUM_ROWS
    sums = bits[rest:].view(-1, _CHECKSUM_ROWS).sum(0, dtype=bits.dtype)
    return torch.cat([sums, bits[:rest]])


def _results_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _autocast_dtypes() -> dict[str, torch.dtype]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


def _call_again(
    apply: Callable[..., Any],
    states: GeneratorStates,
    autocast_dtypes: dict[str, torch.dtype],
    arguments: list[Any],
) -> list[Any]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(states.restored())
        for device, dtype in autocast_dtypes.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        return _results_of(apply(*map_tensors(arguments, torch.clone)))


def _call_as_op(call: FunctionCall, arguments: dict[str, Any]) -> list[Any]:
    """A backward that would reach beyond the tape is left out, so no gradient passes it."""
    with torch.set_grad_enabled(call.has_harmless_backward):
        return call.call_again(list(arguments.values()))
