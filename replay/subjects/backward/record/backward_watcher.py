"""Watches what the program's own backward pass computes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.folding import fold, have_same_bits
from ranktrace._replay.subjects.backward.real_backward import Checkpoint, RealBackward
from ranktrace._replay.subjects.backward.record.rerunnable import tensors_among
from ranktrace._replay.subjects.backward.record.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Value, Weight, reads_in
from ranktrace._replay.subjects.backward.torch_private import (
    hook_gradient_first,
    inner_tensors,
    node_among,
)
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.torch_private.tensors import storage_key

# A Function keeps copies of its gradients for this many calls from one line with the same shapes,
# and for this many from one line in all.
_KEPT_CALLS = 2
_KEPT_CALLS_OF_LINE = 8
# With these ops a backward departs from the derivative on purpose, if they change an element.
_LIMITING_OPS = ("clamp", "clamp_min", "clamp_max", "minimum", "maximum", "nan_to_num", "renorm")
_SELECTING_OPS = ("topk", "kthvalue", "round")

Guard = Callable[..., Any]  # calls a function with arguments, unseen by the tape and the probes


@dataclass
class _RunningBackward:
    """A Function whose backward is running."""

    call: FunctionCall
    received_keys: set[int]  # of the storages of its gradients, which it may write to
    gradient_keys: set[int]  # those, and the keys of what it has computed from them
    to_recompute: list[FunctionCall]  # the calls inside its forward that have not been made again
    written_at: dict[int, Stack] = field(default_factory=dict)  # by the key of what it computed


def checkpoint_among(calls: list[FunctionCall]) -> Checkpoint | None:
    """Return the innermost of these nested calls that is a reentrant checkpoint."""
    for call in reversed(calls):
        if call.runs_given_code:
            return Checkpoint(call.stack, call.function is CheckpointFunction)
    return None


class BackwardWatcher:
    """Hooks weights and custom Functions. The hooks change nothing."""

    def __init__(self, guard: Guard) -> None:
        self.current: RealBackward | None = None  # while a pass that will be examined is running
        self._guard = guard
        self._handles: list[RemovableHandle] = []
        self._running: list[_RunningBackward] = []
        self._kept: Counter[object] = Counter()

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The reentrant checkpoint whose backward is running."""
        return checkpoint_among([each.call for each in self._running])

    @property
    def is_inside_function(self) -> bool:
        """Whether the backward of a custom Function is running, other than a checkpoint's."""
        return bool(self._running) and not self._running[-1].call.runs_given_code

    def begin(self, real: RealBackward) -> None:
        """Begin to watch a backward pass, and to fill in `real`."""
        self.current = real
        self._kept.clear()
        by_leaf: dict[int, list[Weight]] = {}
        for weight in self.current.asked_for:
            by_leaf.setdefault(id(weight.leaf), []).append(weight)
        for parts in by_leaf.values():
            hook = self._hook(functools.partial(self._note_gradient, parts))
            self._handles.append(hook_gradient_first(parts[0].leaf, hook))

    def end(self) -> None:
        """Stop watching, also if the pass has raised."""
        self.current = None
        self._running.clear()
        while self._handles:
            self._handles.pop().remove()

    def watch_function(
        self, call: FunctionCall, args: tuple[Any, ...], outputs: list[torch.Tensor]
    ) -> None:
        """Hook the node of a Function that has just returned."""
        positions = [at for at, each in enumerate(args) if isinstance(each, torch.Tensor)]
        node = node_among(outputs, call.function)
        if node is not None:
            node.register_prehook(self._hook(functools.partial(self._before_function, call)))
            node.register_hook(self._hook(functools.partial(self._after_function, call, positions)))

    def watch_recomputed_function(self, function: type, args: tuple[Any, ...], result: Any) -> None:
        """Inside a reentrant checkpoint, only a Function's second call gets a backward."""
        pending = self._running[-1].to_recompute if self._running else []
        for call in pending:
            if call.function is function:
                pending.remove(call)
                self.watch_function(call, args, tensors_among([result]))
                return

    def watched_hook(self, value: Value, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a gradient hook of the program's, so as to note if it changes the gradient."""

        def watched(gradient: torch.Tensor | None) -> Any:
            real = self.current
            if real is None or gradient is None:
                return hook(gradient)
            before = self._guard(_fold_local, gradient)
            result = hook(gradient)
            after = self._guard(_fold_local, gradient if result is None else result)
            if before is None or after is None or not self._guard(have_same_bits, before, after):
                real.hooked.add(value)
            return result

        return watched

    def note_nested_backward(self) -> None:
        """Note that autograd is called from inside the running backward pass."""
        for running in self._running:
            running.call.nests_backward = True

    def note_collective(self) -> None:
        """Note that a collective is issued from inside the running backward pass."""
        if self._running:
            self._running[-1].call.communicates = True

    def begin_op(
        self, name: str, tensors: list[torch.Tensor], written: list[torch.Tensor]
    ) -> Callable[[list[torch.Tensor]], None] | None:
        """Note an op of a Function's backward. Return a function to call with its outputs.

        `written` are the tensors that it writes, without those that the forward pass has made.
        """
        if not self._running:
            return None
        running = self._running[-1]
        call = running.call
        for key in map(storage_key, written):
            if key in running.received_keys:
                call.overwrites_received_at = call.overwrites_received_at or current_stack()
            elif key not in running.written_at:
                call.writes_state = True
        reads_gradient = not running.gradient_keys.isdisjoint(
            map(storage_key, filter(is_dense, tensors))
        )
        before = None
        if name in _LIMITING_OPS and tensors[0].is_floating_point():
            before = fold(tensors[0])

        def finish(outputs: list[torch.Tensor]) -> None:
            stack = current_stack()
            keys = list(map(storage_key, filter(is_dense, outputs)))
            running.written_at.update(dict.fromkeys(keys, stack))
            if reads_gradient:
                running.gradient_keys.update(keys)
            has_limited = before is not None and not have_same_bits(before, fold(outputs[0]))
            if has_limited or name in _SELECTING_OPS:
                call.limits_with = name
                call.limits_gradient |= reads_gradient

        return finish

    def _hook(self, work: Callable[..., None]) -> Callable[..., None]:
        def hook(*args: Any) -> None:
            if self.current is not None:
                self._guard(work, *args)

        return hook

    def _note_gradient(self, weights: list[Weight], gradient: torch.Tensor | None) -> None:
        assert self.current is not None
        if gradient is None:
            return
        local = inner_tensors(gradient)[0]
        gradients = self.current.gradients
        for weight in weights:
            folded = fold(local if weight.part is None else local[weight.part])
            gradients[weight] = folded + gradients[weight] if weight in gradients else folded

    def _before_function(self, call: FunctionCall, received: tuple[Any, ...]) -> None:
        call.ran_backward = True
        dense = [each for each in received if each is not None and is_dense(each)]
        keys = set(map(storage_key, dense))
        self._running.append(_RunningBackward(call, keys, set(keys), list(call.inner_calls)))
        shapes = tuple(read.shape for read in reads_in(call.arguments))
        line = (call.function, call.stack)
        has_room = self._kept[line, shapes] < _KEPT_CALLS and self._kept[line] < _KEPT_CALLS_OF_LINE
        if has_room and call.function is not CheckpointFunction:
            self._kept.update([line, (line, shapes)])
            call.received = _copies(enumerate(received))

    def _after_function(
        self, call: FunctionCall, positions: list[int], returned: tuple[Any, ...], _received: Any
    ) -> None:
        running = self._running.pop()
        if call.received is None:
            return
        gradients = list(zip(positions, returned, strict=False))
        call.returned = _copies(gradients)
        for position, gradient in gradients:
            if gradient is not None and is_dense(gradient):
                call.returned_at[position] = running.written_at.get(storage_key(gradient), ())


def _fold_local(gradient: torch.Tensor) -> torch.Tensor:
    return fold(inner_tensors(gradient)[0])


def _copies(gradients: Iterable[tuple[int, torch.Tensor | None]]) -> dict[int, torch.Tensor]:
    copies = {}
    for position, gradient in gradients:
        if gradient is not None:
            copies[position] = inner_tensors(gradient)[0].detach().to_dense().clone()
    return copies
