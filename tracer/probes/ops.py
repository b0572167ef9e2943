"""The level `op`: records every ATen op in order, forward and backward, with its module and line.

A dispatch mode sees the ops. It is on only in the steps that `--steps` chooses. A replay adds
watchers (`runtime/levels/op_calls.py`), and then gets each op's inputs recorded too.
"""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from ranktrace._tracer.format.event_details import OpDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.levels.node_origins import NodeOrigins, Origin
from ranktrace._tracer.runtime.levels.op_calls import (
    BOOKKEEPING_NAMESPACES,
    COLLECTIVE_NAMESPACES,
    OpCall,
    computes_values,
)
from ranktrace._tracer.runtime.levels.same_formulas import keep_formulas
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import rows_of_hashes
from ranktrace._tracer.runtime.tensors.named import tensors_in
from ranktrace._tracer.torch_private.autograd import (
    current_backward_node,
    engine_arguments,
    inside_autograd_engine,
    patchable_engine,
)
from ranktrace._tracer.torch_private.dispatcher import (
    DispatchMode,
    has_dispatch_mode,
    is_faking,
    set_lowest_dispatch_mode,
)
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import is_wrapper_subclass

_MAX_WATCHED_TENSORS = 20_000  # a foreach op has a tensor for each parameter
# Collectives have a probe of their own.
_UNRECORDED_NAMESPACES = (*COLLECTIVE_NAMESPACES, *BOOKKEEPING_NAMESPACES)


def install(recorder: Recorder) -> None:
    """Switch the dispatch mode on and off as the chosen steps begin and end."""
    origins = NodeOrigins()
    mode = _OpMode(recorder, origins)

    def reach_roots(*args: Any, **kwargs: Any) -> Observation:
        if has_dispatch_mode(mode):
            origins.reach(tensors_in(engine_arguments(*args, **kwargs).roots))
        yield from ()

    intercept(recorder, patchable_engine(), "run_backward", reach_roots, commit=False)

    def switch_mode() -> None:
        is_op_level = recorder.records_submodules and recorder.settings.level == "op"
        wanted = is_op_level and not recorder.stopped
        # Leaving inference mode, or a backward, restores the modes that the thread had before.
        in_backward = recorder.backward is not None or inside_autograd_engine()
        can_switch = not torch.is_inference_mode_enabled() and not in_backward
        if can_switch and wanted != has_dispatch_mode(mode):
            if wanted and not keep_formulas(mode):
                recorder.warn("with this version of torch, --level op can change the last bits")
            set_lowest_dispatch_mode(mode, wanted)

    recorder.hooks.before_batch_or_forward.append(switch_mode)
    recorder.hooks.on_step_end.append(switch_mode)
    recorder.hooks.on_settings_changed.append(switch_mode)
    recorder.hooks.on_exit.append(lambda: set_lowest_dispatch_mode(mode, False))


class _OpMode(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, origins: NodeOrigins) -> None:
        super().__init__()
        self._recorder = recorder
        self._hooks = recorder.hooks
        self._origins = origins

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        if not recorder.records_submodules or recorder.thread.in_loader:
            return func(*args, **kwargs)
        if is_compiling() or is_faking():
            return func(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # DTensor goes first, and its local ops come back here
        is_watched = bool(self._hooks.op_watchers)
        call = recorder.guarded(self._before_op, func, args, kwargs, commit=is_watched)
        try:
            result = func(*args, **kwargs)
            if is_watched and torch.cuda.is_initialized():
                _wait_for_kernels()  # so that a failed assertion is this op's
        except Exception:
            if call is not None:
                for hook in self._hooks.on_op_failure:
                    recorder.guarded(hook, call)
            raise
        if call is not None and (is_watched or computes_values(func)):
            recorder.guarded(self._after_op, call, result, commit=is_watched)
        return result

    def _before_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall:
        recorder, watchers = self._recorder, self._hooks.op_watchers
        call = self._make_call(func, args, kwargs)
        is_recorded = getattr(func, "namespace", "") not in _UNRECORDED_NAMESPACES
        if is_recorded and recorder.settings.matches(call.module):
            details: OpDetails = {"module": call.module}
            if call.node:
                details["node"] = call.node
            if watchers:
                details["numbers"] = call.numbers()
            call.event = recorder.event(Kind.OP, _name_of(func), details, stack=call.stack or None)
            if computes_values(func):
                if watchers:
                    self._read_inputs(call, call.event)
                else:
                    recorder.log.commit()  # so that a crash in the op shows
        for watcher in watchers:
            watcher.before(call)
        return call

    def _after_op(self, call: OpCall, result: Any) -> None:
        watchers = self._hooks.op_watchers
        if call.event is not None and computes_values(call.func):
            outputs = result
            if result is None:  # as for a foreach op that works in place
                outputs = list(call.arguments(written=True).values())
            if watchers:
                tensors = tensors_in(outputs, most=_MAX_WATCHED_TENSORS)
            else:
                tensors = tensors_in(outputs)
            self._recorder.read(call.event, Role.INNER_OUTPUT, tensors)
        for watcher in watchers:
            watcher.after(call, result)

    def _read_inputs(self, call: OpCall, event: int) -> None:
        """Read an op's inputs, since a replay must be able to say that all of them were equal.

        A recording does without, as they are earlier results, batches or weights.
        """
        recorder = self._recorder
        inputs = call.arguments(written=False) | call.updated()
        recorder.read(event, Role.INNER_INPUT, tensors_in(inputs, most=_MAX_WATCHED_TENSORS))
        if _is_random(call.func):
            own = call.kwargs.get("generator")
            hashes = generator_hashes(None if own is None else {"own": own})
            recorder.add_fingerprints(event, Role.RNG_BEFORE, [rows_of_hashes(hashes)])

    def _make_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall:
        """Attribute an op to a module and a line. A backward op gets those of its forward op."""
        recorder, thread = self._recorder, self._recorder.thread
        node = None if thread.in_forward else current_backward_node()
        origin = None if node is None else self._origins.of(node)
        if origin is None:
            engine_call = recorder.engine_calls.served_by_this_thread()
            module = thread.module
            if engine_call and not thread.in_forward:
                module = engine_call.module
            origin = Origin(module, recorder.user_stack())
        if torch.is_grad_enabled() and self._origins.note_op(origin):
            self._origins.reach(tensors_in(args))
        node_name = "" if node is None else node.name().rpartition("::")[2]
        return OpCall(func, args, kwargs, origin.module, origin.stack, node_name)


@functools.cache
def _name_of(func: Any) -> str:
    return str(func)


@functools.cache
def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


def _wait_for_kernels() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


hide_from_dynamo(_OpMode.__torch_dispatch__, callees_too=True)
