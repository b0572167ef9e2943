"""`CompiledCall`, which makes a call of compiled code again, eagerly or not, and then undoes it."""

import contextlib
import functools
import io
import random
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ranktrace._replay.subjects.compiled import torch_private
from ranktrace._replay.subjects.compiled.python_state import ReachableState, is_iterator
from ranktrace._replay.subjects.compiled.results import CallResults, ResultKey
from ranktrace._replay.subjects.compiled.sketches import ResultSketch, sketch_of
from ranktrace._replay.subjects.compiled.stand_ins import BlockedIterator, as_computed
from ranktrace._replay.subjects.compiled.tensor_state import (
    EagerWatcher,
    Interrupted,
    OpListener,
    TensorState,
    plain_parts,
)
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.determinism.rng import generator_hashes
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.steps.autograd_graph import graph_nodes, leaf_of
from ranktrace._tracer.torch_private.autograd import last_sequence_number, node_sequence_number
from ranktrace._tracer.torch_private.dispatcher import DispatchMode

# Does for a loss in float16 what a GradScaler does: it keeps the gradients from underflowing.
_FLOAT16_LOSS_SCALE = 1024.0
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")

Function = Callable[..., Any]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


class CompiledCode(NamedTuple):
    """Compiled code, and the Python that it stands for."""

    name: str  # of the module's class, or of the function
    compiler: str  # such as "torch.compile"
    compiled_at: Stack
    compiled: Function
    eager: Function
    as_eager: Context  # inside which `eager` is to be called
    without_compiling: Context = contextlib.nullcontext  # inside which `compiled` makes no graph
    obstacle: str = ""  # why the code must not be called again


class CompiledCall:
    """A call that the training is about to make. Its first run must be an eager one."""

    running: ClassVar[bool] = False  # whether any call is being made for an experiment

    def __init__(self, code: CompiledCode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.code = code
        self.called_at = current_stack()
        self.was_interrupted = False
        # What the eager runs have shown.
        self.dtypes: set[torch.dtype] = set()
        self.has_own_backward = False
        self._args, self._kwargs = list(args), dict(kwargs)
        self._roots = {"": code.eager, "input": self._args, "keyword": self._kwargs}
        self._is_grad_enabled = torch.is_grad_enabled()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(device)
        }
        self._rewind_generators = _generator_rewinder()
        self._sketches_before: dict[str, ResultSketch] = {}
        # Of the current run.
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of a tensor that has a graph
        self._first_node = 0  # the sequence number of its first autograd node
        self._generators_before: dict[str, int] = {}

    @cached_property
    def state(self) -> ReachableState:
        """What the call can reach, as it is before the call."""
        return ReachableState(self._roots)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that the call can reach, with their gradients."""
        return _with_gradients(self.state.tensors)

    @cached_property
    def _tensor_state(self) -> TensorState:
        return TensorState(self.tensors.values())

    def run_eagerly(self, draw: int = 0, listener: OpListener | None = None) -> CallResults:
        """Make the call without compilation. Draw 0 has the training's own random numbers."""
        watcher = EagerWatcher(self._tensor_state, listener)
        with self._undone_afterwards(draw, blocks_iterators=True) as leaves:
            with self.code.as_eager(), self._as_in_training(), _casts_uncached(), watcher:
                output = self._call(self.code.eager)
            self.dtypes |= watcher.dtypes
            self.has_own_backward = watcher.has_run_backward
            results = self._collect(output, leaves, watcher)
        return self._as_changes(results)

    def run_compiled(self, draw: int = 0, mode: DispatchMode | None = None) -> CallResults:
        """Make the call as the training will. Only draw 0 may compile, as the training would.

        `mode` sees the ops that the compiled code leaves to torch, forward and backward.
        """
        watcher: contextlib.AbstractContextManager[Any] = mode or contextlib.nullcontext()

        @contextlib.contextmanager
        def around_graph() -> Iterator[None]:
            with _casts_uncached(), watcher:
                yield

        around_call: Context = around_graph
        if self.code.compiler == "torch.compile":
            around_call = contextlib.nullcontext
            if mode or self._autocast:
                around_call = functools.partial(torch_private.graphs_run_inside, around_graph)
        stance = self.code.without_compiling if draw else contextlib.nullcontext
        with self._undone_afterwards(draw, blocks_iterators=False) as leaves:
            with stance(), self._as_in_training(), around_call():
                output = self._call(self.code.compiled)
            results = self._collect(output, leaves, watcher)
        return self._as_changes(results)

    def _call(self, function: Function) -> Any:
        return function(*self._args, **self._kwargs)

    @contextlib.contextmanager
    def _undone_afterwards(self, draw: int, blocks_iterators: bool) -> Iterator[dict[int, str]]:
        """Cut the call off from the training. Yield the names of autograd's leaves, by id."""
        if self.code.obstacle:
            raise CannotRun(f"{self.code.name} cannot be called again, since {self.code.obstacle}")
        tensor_state = self._tensor_state
        leaves = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        self._first_node = last_sequence_number() + 1

        def replacement_of(value: Any) -> Any:
            if issubclass(type(value), torch.Tensor) and not value.is_leaf:
                if id(value) not in self._stand_ins:
                    leaf = value.detach().requires_grad_()
                    leaves[id(leaf)] = leaves.get(id(value), "")
                    self._stand_ins[id(value)] = as_computed(leaf)
                return self._stand_ins[id(value)]
            return BlockedIterator(value) if blocks_iterators and is_iterator(value) else value

        self._rewind_generators()
        if draw:
            _seed_generators(draw)
        self._generators_before = generator_hashes()
        CompiledCall.running = True
        try:
            with torch_private.saved_tensor_hooks_off(), contextlib.redirect_stdout(io.StringIO()):
                self.state.substitute(replacement_of)
                tensor_state.detach_hooks()
                yield leaves
        except Interrupted as reason:
            self.was_interrupted = True
            raise CannotRun(f"{self.code.name} cannot be called again, since {reason}") from None
        finally:
            CompiledCall.running = False
            self._stand_ins = {}
            self.state.restore()
            tensor_state.restore()

    @contextlib.contextmanager
    def _as_in_training(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    def _collect(
        self,
        output: Any,
        leaves: dict[int, str],
        watcher: contextlib.AbstractContextManager[Any],
    ) -> CallResults:
        results = CallResults()
        outputs = ReachableState(output, "output").tensors
        for name, tensor in outputs.items():
            results.add(ResultKey("output", name), tensor)
        self._collect_state(results)
        roots = {name: tensor for name, tensor in outputs.items() if tensor.grad_fn}
        if roots:
            self._collect_gradients(results, roots, leaves, watcher)
        results.has_drawn = generator_hashes() != self._generators_before
        return results

    def _collect_state(self, results: CallResults) -> None:
        after = ReachableState(self._roots)
        seen = set()
        for name, tensor in _with_gradients(after.tensors).items():
            before = self.tensors.get(name)
            is_same = before is not None and tensor is self._stand_ins.get(id(before), before)
            if before is not None and is_same:
                if id(tensor) in seen or not self._tensor_state.has_changed(before):
                    continue
                seen.add(id(tensor))
            key = ResultKey("state", name)
            results.add(key, tensor)
            if not is_same and not key.is_gradient and id(tensor) not in after.registered:
                results.assigned.add(key)
                if before is None:
                    results.created.add(key)
        for name, count in after.counters.items():
            if change := count - self.state.counters.get(name, count):
                results.add(ResultKey("counter", name), torch.tensor(float(change)))

    def _collect_gradients(
        self,
        results: CallResults,
        roots: dict[str, torch.Tensor],
        leaves: dict[int, str],
        watcher: contextlib.AbstractContextManager[Any],
    ) -> None:
        """Differentiate a random sum of the outputs. That leaves `.grad` and DDP's hooks alone."""
        inputs = []
        for node in graph_nodes(list(roots.values())):
            leaf = leaf_of(node)
            if leaf is not None and leaves.get(id(leaf)):
                inputs.append(leaf)
            elif leaf is None and _is_of_training(node, self._first_node):
                results.has_gradients = False  # backward would free what the training has saved
                return
        if not inputs:
            return
        weights = [self._random_weights(name, root) for name, root in roots.items()]
        try:
            with watcher:
                found = torch.autograd.grad([*roots.values()], inputs, weights, allow_unused=True)
        except Exception:  # it has run backward itself, or has a reentrant checkpoint or a `cond`
            results.has_gradients = False
            return
        for leaf, gradient in zip(inputs, found, strict=True):
            if gradient is not None:
                results.add(ResultKey("gradient", leaves[id(leaf)]), gradient)

    def _random_weights(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """Return the same numbers for an output in each run, whatever its strides."""
        weights = torch.ones_like(output, memory_format=torch.contiguous_format)
        if output.numel() == 1:
            return weights * _FLOAT16_LOSS_SCALE if torch.float16 in self.dtypes else weights
        for part in plain_parts(weights):
            generator = torch.Generator(part.device).manual_seed(zlib.crc32(name.encode()))
            part.normal_(generator=generator)
        return weights

    def _as_changes(self, results: CallResults) -> CallResults:
        """Subtract from the state what it was before, so that a large weight hides no update."""
        for key, after in results.sketches.items():
            # An attribute that is assigned is compared by its value. It may hold an activation.
            if key.kind == "state" and key.name in self.tensors and key not in results.assigned:
                if key.name not in self._sketches_before:
                    self._sketches_before[key.name] = sketch_of(self.tensors[key.name])
                before = self._sketches_before[key.name]
                if before.elements == after.elements:
                    results.sketches[key] = after._replace(vector=after.vector - before.vector)
        return results


def _with_gradients(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    gradients = {}
    for name, tensor in tensors.items():
        if plain_parts(tensor) and tensor.is_leaf and tensor.grad is not None:
            gradients[f"{name}.grad"] = tensor.grad
    return tensors | gradients


def _is_of_training(node: Any, first_node: int) -> bool:
    """Whether a node is older than the run. The casts that autocast has cached save nothing."""
    return node_sequence_number(node) < first_node and node.name() != "ToCopyBackward0"


def _generator_rewinder() -> Callable[[], None]:
    """Return a function that gives the global generators the states that they have now."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)

    return rewind


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def _casts_uncached() -> Iterator[None]:
    """Keep a run's casts of the weights out of autocast's cache, which the training shares.

    The training would skip those casts, and a selective checkpoint would miss them in backward.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
