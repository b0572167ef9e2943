"""Watches what the program's own backward pass computes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ranktrace._replay.subjects.backward.calls import FunctionCall
from ranktrace._replay.subjects.backward.folding import fold, have_same_bits
from ranktrace._replay.subjects.backward.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Value, Weight, reads_in
from ranktrace._replay.subjects.backward.torch_private import (
    hook_gradient_first,
    inner_tensors,
    is_node_of,
)
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.torch_private.tensors import storage_key

# A Function keeps copies of its gradients for this many calls from one line with the same shapes.
_KEPT_CALLS = 2

Guard = Callable[..., Any]  # calls a function with arguments, unseen by the tape and the probes


class RecomputedOp(NamedTuple):
    """An op that ran with autograd on during the backward pass, as a checkpoint's ops do."""

    name: str
    stack: Stack
    shape: tuple[int, ...]  # of its first output
    folded: torch.Tensor  # the same


@dataclass
class RealBackward:
    """What one backward pass of the program computed."""

    # This pass's gradient of each weight that got one, folded: before any hook, reduction over
    # ranks or accumulation.
    gradients: dict[Weight, torch.Tensor] = field(default_factory=dict)
    asked_for: list[Weight] = field(default_factory=list)  # all trained ones, or those of `inputs`
    hooked: set[Value] = field(default_factory=set)  # whose gradient a hook has changed
    recomputed: list[RecomputedOp] = field(default_factory=list)


class BackwardWatcher:
    """Hooks weights and custom Functions. The hooks change nothing."""

    def __init__(self, guard: Guard) -> None:
        self.current: RealBackward | None = None  # while a pass that will be examined is running
        self._guard = guard
        self._handles: list[RemovableHandle] = []
        self._running: list[FunctionCall] = []  # whose backward is running
        self._kept: Counter[object] = Counter()
        self._temporary_keys: set[int] = set()  # of storages that the running backward may write

    def begin(self, weights: Iterable[Weight]) -> RealBackward:
        """Begin to watch a backward pass, which should give these weights gradients."""
        self.current = RealBackward(asked_for=list(weights))
        self._kept.clear()
        by_leaf: dict[int, list[Weight]] = {}
        for weight in self.current.asked_for:
            by_leaf.setdefault(id(weight.leaf), []).append(weight)
        for parts in by_leaf.values():
            hook = self._hook(functools.partial(self._note_gradient, parts))
            self._handles.append(hook_gradient_first(parts[0].leaf, hook))
        return self.current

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
        for output in outputs:
            node: Any = output.grad_fn
            if is_node_of(node, call.function):
                node.register_prehook(self._hook(functools.partial(self._before_function, call)))
                after = functools.partial(self._after_function, call, positions)
                node.register_hook(self._hook(after))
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
        for call in self._running:
            call.nests_backward = True

    def note_collective(self) -> None:
        """Note that a collective is issued from inside the running backward pass."""
        if self._running:
            self._running[-1].communicates = True

    def note_op(self, name: str, outputs: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """Note an op of the running backward pass."""
        if self.current is None:
            return
        dense = list(filter(is_dense, outputs))
        if self._running:
            written_keys = {storage_key(tensor) for tensor in written if is_dense(tensor)}
            self._running[-1].writes_state |= not written_keys <= self._temporary_keys
            self._temporary_keys.update(set(map(storage_key, dense)) - written_keys)
        if torch.is_grad_enabled() and dense and dense[0].is_floating_point():
            recomputed = RecomputedOp(name, current_stack(), tuple(dense[0].shape), fold(dense[0]))
            self.current.recomputed.append(recomputed)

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
        self._running.append(call)
        call.ran_backward = True
        dense = [each for each in received if each is not None and is_dense(each)]
        self._temporary_keys = set(map(storage_key, dense))
        shapes = tuple(read.shape for read in reads_in(call.arguments))
        place = (call.function, call.stack, shapes)
        self._kept[place] += 1
        if self._kept[place] <= _KEPT_CALLS:
            call.received = _copies(enumerate(received))

    def _after_function(
        self, call: FunctionCall, positions: list[int], returned: tuple[Any, ...], _received: Any
    ) -> None:
        if call in self._running:
            self._running.remove(call)
        if call.received is not None:
            call.returned = _copies(zip(positions, returned, strict=False))


def _fold_local(gradient: torch.Tensor) -> torch.Tensor:
    return fold(inner_tensors(gradient)[0])


def _copies(gradients: Iterable[tuple[int, torch.Tensor | None]]) -> dict[int, torch.Tensor]:
    copies = {}
    for position, gradient in gradients:
        if gradient is not None:
            copies[position] = inner_tensors(gradient)[0].detach().to_dense().clone()
    return copies
