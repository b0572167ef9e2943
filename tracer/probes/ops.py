"""The level `op`: every ATen op in order, forward and backward, with its module and line."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.levels.op_calls import (
    BOOKKEEPING_NAMESPACES,
    COLLECTIVE_NAMESPACES,
    OpCall,
    computes_values,
)
from ranktrace._tracer.runtime.levels.same_formulas import keep_formulas
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import rows_of_hashes
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.tensors import (
    DispatchMode,
    current_backward_node,
    has_dispatch_mode,
    hide_from_dynamo,
    is_faking,
    is_wrapper_subclass,
    last_sequence_number,
    node_sequence_number,
    set_lowest_dispatch_mode,
)

_MOST_ORIGINS, _MOST_WATCHED = 200_000, 20_000
_NOT_COMPUTING = (*COLLECTIVE_NAMESPACES, *BOOKKEEPING_NAMESPACES)  # the first have their probe


def install(recorder: Recorder) -> None:
    mode = _Ops(recorder)

    def follow_the_window() -> None:
        wanted = (
            recorder.records_submodules and recorder.settings.level == "op" and not recorder.stopped
        )
        # Leaving inference mode, or a backward, restores what the thread had before.
        can_switch = not torch.is_inference_mode_enabled() and recorder.backward is None
        if can_switch and wanted != has_dispatch_mode(mode):
            if wanted and not keep_formulas(mode):
                recorder.warn("with this version of torch, --level op can change the last bits")
            set_lowest_dispatch_mode(mode, wanted)

    recorder.before_batch_or_forward.append(follow_the_window)
    recorder.on_step_end.append(follow_the_window)
    recorder.on_settings_changed.append(follow_the_window)
    recorder.on_exit.append(lambda: set_lowest_dispatch_mode(mode, False))


class _Ops(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._origins: dict[int, tuple[str, Stack]] = {}  # of autograd nodes, by sequence number

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if (
            not recorder.records_submodules
            or recorder.thread.in_loader
            or is_compiling()
            or is_faking()
        ):
            return func(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # DTensor goes first, and its local ops come back here
        is_watched = bool(recorder.op_watchers)
        call = recorder.guarded(self._begin, func, args, kwargs, commit=is_watched)
        try:
            result = func(*args, **kwargs)
            if is_watched and torch.cuda.is_initialized():
                _wait_for_kernels()  # so that a failed assertion is this op's
        except Exception:
            for task in recorder.on_op_failure if call is not None else ():
                recorder.guarded(task, call)
            raise
        if call is not None and (is_watched or computes_values(func)):
            recorder.guarded(self._end, call, result, commit=is_watched)
        return result

    def _begin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall:
        recorder, call = self._recorder, self._attribute(func, args, kwargs)
        is_computing = getattr(func, "namespace", "") not in _NOT_COMPUTING
        if is_computing and recorder.settings.matches(call.module):
            details: dict[str, Any] = {"module": call.module}
            if call.node:
                details["node"] = call.node
            if recorder.op_watchers:
                details["numbers"] = call.numbers()
            call.event = recorder.event(Kind.OP, _name_of(func), details, stack=call.stack or None)
            if computes_values(func) and recorder.op_watchers:
                self._read_inputs(call, call.event)
            elif computes_values(func):
                recorder.log.commit()  # so that a crash in it shows
        for watcher in recorder.op_watchers:
            watcher.before(call)
        return call

    def _read_inputs(self, call: OpCall, event: int) -> None:
        """A replay must be able to say that all of them were equal.

        A recording does without, as they are earlier results, batches or weights.
        """
        recorder, inputs = self._recorder, call.arguments(written=False) | call.updated()
        recorder.read(event, Role.INNER_INPUT, tensors_in(inputs, most=_MOST_WATCHED))
        if _draws(call.func):
            recorder.add_fingerprints(event, Role.RNG_BEFORE, [rows_of_hashes(_generators(call))])

    def _attribute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall:
        thread = self._recorder.thread
        if not thread.in_forward and (node := current_backward_node()) is not None:
            known = self._origins.get(node_sequence_number(node))
            origin = known or (thread.module, current_stack())
            return OpCall(func, args, kwargs, *origin, node.name().rpartition("::")[2])
        origin = (thread.module, current_stack())
        if torch.is_grad_enabled():
            if len(self._origins) > _MOST_ORIGINS:
                self._origins.clear()
            # Autograd has made the node by now. Later ops that make none must not claim it.
            self._origins.setdefault(last_sequence_number(), origin)
        return OpCall(func, args, kwargs, *origin, "")

    def _end(self, call: OpCall, result: Any) -> None:
        if call.event is not None and computes_values(call.func):
            # A foreach op returns nothing.
            outputs = list(call.arguments(written=True).values()) if result is None else result
            found = tensors_in(outputs, most=_MOST_WATCHED) if self._recorder.op_watchers else None
            self._recorder.read(call.event, Role.INNER_OUTPUT, found or tensors_in(outputs))
        for watcher in self._recorder.op_watchers:
            watcher.after(call, result)


@functools.cache
def _name_of(func: Any) -> str:
    return str(func)


@functools.cache
def _draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


def _wait_for_kernels() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


def _generators(call: OpCall) -> dict[str, int]:
    own = call.kwargs.get("generator")
    return generator_hashes({"own": own} if own is not None else None)


hide_from_dynamo(_Ops.__torch_dispatch__, callees_too=True)
