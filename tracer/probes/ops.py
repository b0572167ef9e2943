"""The level `op`: every ATen op in order, forward and backward, with its module and line."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from ..format.vocabulary import Kind, Role
from ..runtime.pieces import tensors_in
from ..runtime.recorder import Recorder
from ..runtime.stacks import Stack, current_stack
from ..torch_private import (
    DispatchMode,
    current_backward_node,
    has_dispatch_mode,
    hide_from_dynamo,
    is_faking,
    is_wrapper_subclass,
    last_sequence_number,
    node_sequence_number,
    set_lowest_dispatch_mode,
    written_arguments,
)

_MOST_ORIGINS = 200_000
# Their results are uninitialised memory.
_ALLOCATING = ("empty", "new_empty", "resize_", "set_")
# Collectives have a probe of their own, and their results are not ready when they return.
_NOT_COMPUTING = ("c10d", "_c10d_functional", "profiler", "prim")


def install(recorder: Recorder) -> None:
    mode = _Ops(recorder)

    def follow_the_window() -> None:
        wanted = recorder.is_deep and recorder.settings.level == "op" and not recorder.stopped
        # Leaving inference mode, or a backward, restores what the thread had before.
        can_switch = not torch.is_inference_mode_enabled() and recorder.backward is None
        if can_switch and wanted != has_dispatch_mode(mode):
            set_lowest_dispatch_mode(mode, wanted)

    recorder.on_computing.append(follow_the_window)
    recorder.on_step.append(follow_the_window)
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
        if not recorder.is_deep or recorder.thread.in_loader or is_compiling() or is_faking():
            return func(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # DTensor goes first, and its local ops come back here
        event = recorder.guarded(self._begin, func, args, kwargs)
        result = func(*args, **kwargs)
        if event is not None:
            recorder.guarded(self._end, event, func, args, kwargs, result)
        return result

    def _begin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        recorder, details = self._recorder, {}
        if getattr(func, "namespace", "") in _NOT_COMPUTING:
            return None
        module, stack = recorder.thread.module, current_stack()
        node = current_backward_node()
        if node is not None and not recorder.thread.in_forward:
            details["node"] = node.name().rpartition("::")[2]
            module, stack = self._origins.get(node_sequence_number(node), (module, stack))
        elif torch.is_grad_enabled():
            if len(self._origins) > _MOST_ORIGINS:
                self._origins.clear()
            # Autograd has made the node by now. Later ops that make none must not claim it.
            self._origins.setdefault(last_sequence_number(), (module, stack))
        if not recorder.settings.matches(module):
            return None
        event = recorder.event(
            Kind.OP, str(func), {"module": module, **details}, stack=stack or None
        )
        if not _computes(func):
            return None
        written = written_arguments(func)
        read = {
            name: value
            for name, value in [*enumerate(args), *kwargs.items()]
            if name not in written
        }
        recorder.read(event, Role.INNER_INPUT, tensors_in(read))
        return event

    def _end(self, event: int, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if result is None:  # as with foreach ops
            written = written_arguments(func)
            result = [
                value for name, value in [*enumerate(args), *kwargs.items()] if name in written
            ]
        self._recorder.read(event, Role.INNER_OUTPUT, tensors_in(result))


@functools.cache
def _computes(func: Any) -> bool:
    return not getattr(func, "is_view", False) and not func.__name__.startswith(_ALLOCATING)


hide_from_dynamo(_Ops.__torch_dispatch__, callees_too=True)
