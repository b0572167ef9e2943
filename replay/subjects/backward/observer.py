"""Tapes the step, and hands over each of its distinct backward passes."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ranktrace._replay.subjects.backward.record.assembly import assemble
from ranktrace._replay.subjects.backward.record.mode import TapeMode
from ranktrace._replay.subjects.backward.record.probes import ForwardProbes
from ranktrace._replay.subjects.backward.record.rerunnable import tensors_among
from ranktrace._replay.subjects.backward.record.step_tape import StepTape
from ranktrace._replay.subjects.backward.record.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Value, Weight
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.backward.torch_private import (
    GRAD_TRANSFORM,
    TRANSFORMS_MODULE,
    are_transforms_active,
    differentiated_arguments,
    runs_compiled_code,
    transforms_off,
)
from ranktrace._replay.verify.experiment import CannotRun, Examine, Observer, Unobserved
from ranktrace._tracer.runtime.levels.same_formulas import keep_formulas
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps.autograd_graph import graph_nodes, leaf_of
from ranktrace._tracer.torch_private.autograd import (
    engine_arguments,
    inside_autograd_engine,
    patchable_engine,
)
from ranktrace._tracer.torch_private.dispatcher import has_dispatch_mode, set_lowest_dispatch_mode

_MAX_MODELS_OF_A_LINE = 4  # the members of an ensemble are alike, and each costs several steps
_COMPILED = "compiled code does not show its ops"


def install(recorder: Recorder, examine: Examine) -> Observer:
    """Install the probes."""
    return _BackwardObserver(recorder, examine)


class _BackwardObserver:
    def __init__(self, recorder: Recorder, examine: Examine) -> None:
        self._recorder = recorder
        self._examine = examine
        self._mode = TapeMode(recorder)
        self._probes = ForwardProbes(recorder, self._mode)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # By the stack of a backward pass: the ids of the leaves of each one that was examined.
        self._examined: dict[Stack, list[set[int]]] = {}
        self._failures: list[str] = []
        self._reason = "the step has no backward pass"
        self._is_in_transform = False
        self._running: TapedBackward | None = None  # which is to be handed over when it has run
        intercept(recorder, Optimizer, "add_param_group", self._note_optimizer, commit=False)
        intercept(recorder, torch.autograd, "backward", self._backward, commit=False)
        recorder.hooks.before_batch_or_forward.append(self._switch_mode)

    def begin(self) -> None:
        if runs_compiled_code():
            self._reason = _COMPILED
            return
        tape = StepTape(self._recorder)
        tape.guard(self._probes.batches.put_on_tape, tape.taper)
        self._mode.attach(tape)
        self._probes.install_for_step()
        intercept(self._recorder, TRANSFORMS_MODULE, GRAD_TRANSFORM, self._transform, commit=False)
        engine = patchable_engine()
        intercept(self._recorder, engine, "run_backward", self._run_engine, commit=False)
        keep_formulas(self._mode)
        self._switch_mode()

    def close(self) -> Unobserved:
        self._end_pass()  # if the optimizer steps inside backward, the step ends with that pass
        tape, self._mode.tape = self._mode.tape, None
        self._switch_mode()
        if tape and tape.failure:
            self._failures.append(tape.failure)
        return Unobserved(self._reason, self._failures)

    def _switch_mode(self) -> None:
        is_wanted = self._mode.tape is not None
        # Leaving inference mode, or a backward, restores the modes that the thread had before.
        can_switch = not torch.is_inference_mode_enabled() and not inside_autograd_engine()
        if can_switch and is_wanted != has_dispatch_mode(self._mode):
            set_lowest_dispatch_mode(self._mode, is_wanted)

    def _note_optimizer(self, optimizer: Optimizer, /, *_args: Any, **_kwargs: Any) -> Observation:
        self._optimizers.add(optimizer)
        yield from ()

    def _backward(
        self,
        tensors: Any = None,
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
    ) -> Observation:
        leaves = tensors_among(inputs.values() if isinstance(inputs, dict) else [inputs])
        yield from self._observe_pass(tensors, grad_tensors, leaves)

    def _run_engine(self, *args: Any, **kwargs: Any) -> Observation:
        """Observe direct calls of the engine, and `autograd.grad` under whatever name.

        With `create_graph` the gradient is a part of a later loss, so its ops are taped.
        """
        roots, seeds, create_graph, inputs, writes_grad = engine_arguments(*args, **kwargs)
        if writes_grad:
            if self._recorder.backward is None:  # otherwise `_backward` has seen it
                yield from self._observe_pass(roots, seeds, tensors_among(inputs))
        elif are_transforms_active():
            self._reason = "torch.func computes the gradients, and not as `grad` of several weights"
        elif not create_graph or inside_autograd_engine():
            yield from self._observe_pass(roots, seeds, tensors_among(inputs))

    def _observe_pass(self, roots: Any, seeds: Any, leaves: list[torch.Tensor]) -> Observation:
        tape = self._mode.tape_of_thread()
        if tape is None or tape.functions.is_inside:
            return
        if tape.is_in_backward or inside_autograd_engine():
            tape.watcher.note_nested_backward()
            return
        # Otherwise only an input gets a gradient, as for an adversarial example.
        trains = not leaves or any(map(tape.taper.reader.is_weight, leaves))
        backward = tape.guard(self._assemble, tape, roots, seeds, leaves) if trains else None
        if backward is not None:
            tape.guard(tape.watcher.begin, backward.real)
        tape.is_in_backward = True
        self._running = backward
        try:
            yield
            self._end_pass()
        finally:
            self._running = None
            tape.is_in_backward = False
            tape.watcher.end()
        if trains:
            tape.end_pass(backward.real.asked_for if backward else None)

    def _end_pass(self) -> None:
        tape, backward, self._running = self._mode.tape, self._running, None
        if tape is not None and backward is not None:
            tape.watcher.end()
            self._hand_over(tape, backward)

    def _transform(
        self, _function: Any, argnums: Any, has_aux: bool, args: Any, _kwargs: Any
    ) -> Observation:
        """Observe `torch.func.grad`. Its backward ops are taped, as a later loss may use them."""
        tape = self._mode.tape_of_thread()
        if tape is None or self._is_in_transform or tape.is_in_backward or tape.functions.is_inside:
            return
        flowing = tape.guard(_as_weights, tape, differentiated_arguments(argnums, args))
        if not flowing:
            return
        tape.is_updating = False
        flow = tape.taper.flow
        hidden = flow.enter(flowing, honours_stops=True)
        hidden.is_recorded, hidden.no_grad_depth = True, flow.no_grad_depth
        self._is_in_transform = True
        try:
            _, output = yield
            backward = tape.guard(self._assemble, tape, output[0] if has_aux else output, None, [])
        finally:
            self._is_in_transform = False
            flow.leave()
        if backward is not None:
            backward.real.is_watched = False
        with transforms_off():
            self._hand_over(tape, backward)

    def _assemble(
        self, tape: StepTape, roots: Any, seeds: Any, leaves: list[torch.Tensor]
    ) -> TapedBackward | None:
        if not self._is_new(tensors_among([roots])):
            return None
        if runs_compiled_code():
            self._reason = _COMPILED
            return None
        seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds]
        try:
            return assemble(tape, self._probes.batches, tensors_among([roots]), seeds, leaves)
        except CannotRun as obstacle:
            self._failures.append(str(obstacle))
            return None

    def _is_new(self, roots: list[torch.Tensor]) -> bool:
        """Whether a pass trains other weights than those from its line did, as of another model.

        Micro-batches train the same weights, but for the experts that each happens to choose.
        """
        leaves = {id(leaf) for leaf in map(leaf_of, graph_nodes(roots)) if leaf is not None}
        earlier = self._examined.setdefault(current_stack(), [])
        if any(len(leaves - each) <= len(leaves) / 2 for each in earlier):
            return False
        if len(earlier) == _MAX_MODELS_OF_A_LINE:
            self._failures.append(f"one line trains more than {_MAX_MODELS_OF_A_LINE} models")
            return False
        earlier.append(leaves)
        return True

    def _hand_over(self, tape: StepTape, backward: TapedBackward | None) -> None:
        if backward is None or tape.failure:
            return
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        optimized_ids = {id(parameter) for group in groups for parameter in group["params"]}
        for weight in backward.weights:
            weight.is_optimized = not groups or not optimized_ids.isdisjoint(_ids_of(weight))
        self._examine(backward)


def _ids_of(weight: Weight) -> list[int]:
    """Under FSDP the optimizer has the shard that is in the module between passes."""
    if weight.holder is None:
        return [id(weight.leaf)]
    return [id(weight.leaf), id(getattr(*weight.holder, None))]


def _as_weights(tape: StepTape, tensors: list[torch.Tensor]) -> set[Value]:
    """Make weights of what a transform differentiates by, unless that looks like an input."""
    storages = tape.taper.storages
    if len(tensors) < 2 or not all(is_dense(each) and each.grad_fn is None for each in tensors):
        return set()
    if any(region and region.value.is_batch for region in map(storages.find, tensors)):
        return set()
    values = {tape.taper.reader.add_weight(tensor, tensor).value for tensor in tensors}
    for value in values:
        assert value.weight is not None
        value.weight.is_trained = True
    return values
