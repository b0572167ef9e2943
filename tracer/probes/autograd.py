"""Records backward passes: the loss, its graph, and the gradients.

Each gradient is read up to three times: as it was carried in from earlier passes, as this rank
computed it before any reduction, and as the pass left it.

A pass that writes `.grad` is a `backward` event, be it run by `torch.autograd.backward` or by a
direct call of the engine. One that only returns its gradients is an `autograd_grad` event, which
counts for nothing in steps and rules.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from ranktrace._tracer.format.event_details import (
    AutogradGradDetails,
    BackwardDetails,
    GraphDetails,
)
from ranktrace._tracer.format.step_boundaries import reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.models.freed_losses import losses_in
from ranktrace._tracer.runtime.models.main_gradients import main_gradients
from ranktrace._tracer.runtime.models.weights import (
    gradients_of,
    read_changed_weights,
    read_gradients,
)
from ranktrace._tracer.runtime.patching import Observation, guarded_hook, intercept, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.steps.autograd_graph import describe_graph, graph_nodes, leaf_of
from ranktrace._tracer.runtime.steps.without_update import (
    DroppedGradientDetector,
    ManualUpdateDetector,
)
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.runtime.tensors.tensor_list import KeyEntry, TensorList, intern_keys
from ranktrace._tracer.torch_private.autograd import (
    engine_arguments,
    has_freed_data,
    hook_accumulation_first,
    inside_autograd_engine,
    patchable_engine,
)
from ranktrace._tracer.torch_private.dispatcher import is_faking
from ranktrace._tracer.torch_private.distributed import has_process_group
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo
from ranktrace._tracer.torch_private.tensors import has_torch_dispatch

# Walking a graph is slow, so only the first ones are described. The first backward pass after a
# new optimizer begins another stage of training, and has a higher limit.
_STEPS_WITH_GRAPHS = 3
_MAX_EARLY_GRAPHS = 16
_MAX_GRAPHS = 32
# A Jacobian takes a call of `autograd.grad` for each row, so few of those calls commit.
_MAX_UNCOMMITTED_GRAD_CALLS = 256


def install(recorder: Recorder) -> None:
    """Observe `torch.autograd.backward`, which `Tensor.backward` calls, and the engine below it.

    The engine alone would not do. It cannot tell a gradient that the user passed for the loss from
    the ones that torch fills in, and is not called if the arguments are wrong.
    """
    probe = _BackwardProbe(recorder)
    intercept(recorder, torch.autograd, "backward", probe.observe_function)
    ManualUpdateDetector(recorder)  # it adds itself to the recorder's hooks

    engine: Any = patchable_engine()
    original = engine.run_backward
    run = functools.partial(recorder.engine_calls.run, original)
    as_backward = observed(recorder, run, probe.observe_direct_call)
    as_grad = observed(recorder, run, functools.partial(_observe_grad, recorder), commit=False)

    def choose(args: Any, kwargs: Any) -> Any:
        # Reentrant checkpointing nests one pass in another, and compiling runs some on no data.
        if inside_autograd_engine() or is_faking():
            return original
        if not engine_arguments(*args, **kwargs).writes_grad:
            return as_grad
        if recorder.enclosing(Kind.BACKWARD) or not recorder.sees_direct_backward:
            return run
        return as_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        return choose(args, kwargs)(*args, **kwargs)

    hide_from_dynamo(choose, callees_too=True)
    hide_from_dynamo(run_backward, callees_too=False)  # the user's hooks may be compiled
    engine.run_backward = run_backward


def _observe_grad(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Observation:
    arguments = engine_arguments(*args, **kwargs)
    details = AutogradGradDetails(create_graph=bool(arguments.create_graph))
    with recorder.span(Kind.AUTOGRAD_GRAD, details=details):
        yield
    if recorder.counts[Kind.AUTOGRAD_GRAD, Phase.END] % _MAX_UNCOMMITTED_GRAD_CALLS == 0:
        recorder.log.commit()


class _ParameterLookup:
    """The `state` of a backward pass's span, so that probes inside it need not walk the models."""

    def __init__(self, parameters: TensorList) -> None:
        self._parameters = parameters

    @functools.cached_property
    def named_by_id(self) -> dict[int, NamedTensor]:
        return {id(named.tensor): named for named in self._parameters}

    @functools.cached_property
    def keys_by_id(self) -> dict[int, KeyEntry]:
        ids = map(id, self._parameters.tensors)
        return dict(zip(ids, self._parameters.keys.entries, strict=True))


class _BackwardProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._accumulation_hook = guarded_hook(recorder, self._read_local_gradient, commit=False)
        self._dropped = DroppedGradientDetector(recorder)
        self._last_step = 0  # in which a backward pass ran
        self._local_gradients: dict[int, list[FingerprintRows]] = {}  # by the parameter's id

    def observe_function(
        self, tensors: Any = None, grad_tensors: Any = None, *_args: Any, **_kwargs: Any
    ) -> Observation:
        if inside_autograd_engine():  # reentrant checkpointing nests one backward in another
            return
        roots = tensors_in(tensors)
        yield from self._observe(roots, roots, grad_tensors, {})

    def observe_direct_call(self, *args: Any, **kwargs: Any) -> Observation:
        arguments = engine_arguments(*args, **kwargs)
        roots = tensors_in(arguments.roots)
        losses = [named for named in losses_in(roots) if not has_freed_data(named.tensor)]
        yield from self._observe(roots, losses, arguments.seeds, {"direct": True})

    def _observe(
        self,
        roots: list[NamedTensor],
        losses: list[NamedTensor],
        seeds: Any,
        details: BackwardDetails,
    ) -> Observation:
        recorder = self._recorder
        follows_new_optimizer = recorder.counter.begin_backward()
        if follows_new_optimizer:
            details["new_optimizer"] = True
        with recorder.span(Kind.BACKWARD, details=details or None) as span:
            self._dropped.begin_backward(span)
            recorder.follow_counter()
            graphs = recorder.counts[Kind.GRAPH, Phase.INSTANT]
            is_early = recorder.step < _STEPS_WITH_GRAPHS and graphs < _MAX_EARLY_GRAPHS
            if is_early or (follows_new_optimizer and graphs < _MAX_GRAPHS):
                self._record_graph(span, [named.tensor for named in roots])
            span.read(Role.LOSS, losses)
            if seeds is not None:  # as in `loss.backward(minus_one)`
                factors = [named for named in tensors_in(seeds) if named.tensor.numel() == 1]
                span.read(Role.LOSS_SCALE, factors)
            self._enter(span)
            try:
                yield
            finally:
                self._leave(span)
            gradients = gradients_of(recorder.catalog.all_parameters())
            read_gradients(recorder, span.seq, Role.GRADIENT, gradients)
            recorder.add_fingerprints(span.seq, Role.RNG_AFTER, read_generators().fingerprints)
            self._dropped.end_backward(span, gradients)
            recorder.counter.end_backward(is_paused=recorder.pauses > 0)

    def _enter(self, span: Span) -> None:
        recorder = self._recorder
        for model in recorder.catalog.models():
            if model.has_hidden_calls:  # so no forward pass has read its weights
                read_changed_weights(recorder, span.seq, model, grad=True)
        parameters = recorder.catalog.all_parameters()
        carried = gradients_of(parameters)
        read_gradients(recorder, span.seq, Role.CARRIED_GRADIENT, carried)
        main_gradients.cleared.clear()
        if carried and self._last_step != recorder.step:
            recorder.carries_gradients = True
        self._last_step = recorder.step
        recorder.add_fingerprints(span.seq, Role.RNG_BEFORE, read_generators().fingerprints)
        span.state = _ParameterLookup(parameters)
        if has_process_group() and dist.get_world_size() > 1:
            self._watch_local_gradients(parameters)
        recorder.backward = span

    def _leave(self, span: Span) -> None:
        """This also runs if the backward pass has raised."""
        recorder = self._recorder
        recorder.backward = None
        recorder.catalog.generation += 1
        local, self._local_gradients = self._local_gradients, {}
        if local:
            in_model_order: list[FingerprintRows] = []
            for parameter_id in span.state.keys_by_id:
                in_model_order += local.get(parameter_id, ())
            recorder.add_fingerprints(span.seq, Role.LOCAL_GRADIENT, in_model_order)
        span.state = None

    def _record_graph(self, span: Span, roots: list[torch.Tensor]) -> None:
        """Record the graph. Its leaves also reveal models whose calls `torch.compile` hides."""
        recorder, catalog = self._recorder, self._recorder.catalog
        nodes = graph_nodes(roots)
        leaf_ids = {id(leaf) for leaf in map(leaf_of, nodes) if leaf is not None}
        catalog.discover_owners(leaf_ids - set(map(id, catalog.all_parameters().tensors)))
        for model in catalog.models():
            declare_model(recorder, model)
            was_called_with_grad = True in model.read_at
            if not was_called_with_grad and not model.has_hidden_calls:
                tensors = catalog.parameters(model).tensors
                model.has_hidden_calls = any(id(tensor) in leaf_ids for tensor in tensors)
        named_by_id = {id(named.tensor): named for named in catalog.all_parameters()}
        described = describe_graph(nodes, named_by_id)
        self._dropped.reaches_inputs[span.stack] = reaches_inputs(described)
        recorder.event(Kind.GRAPH, details=GraphDetails(nodes=described))

    def _watch_local_gradients(self, parameters: TensorList) -> None:
        """A reduction spreads one rank's bad gradient to all, so each is read before it."""
        for tensor in main_gradients.others_among(parameters.tensors):
            # FSDP2 calls a DTensor's hooks only after its reduction.
            is_plain = type(tensor) is torch.nn.Parameter or not (
                torch.nn.parameter.is_lazy(tensor) or has_torch_dispatch(tensor)
            )
            if tensor.requires_grad and tensor.is_leaf and is_plain:
                hook_accumulation_first(tensor, self._accumulation_hook)

    def _read_local_gradient(self, parameter: torch.Tensor) -> None:
        backward = self._recorder.backward
        if backward is None or self._recorder.pauses:
            return
        if self._recorder.schedule.leaves_out(Role.LOCAL_GRADIENT):
            return
        parameter_id = id(parameter)
        key = backward.state.keys_by_id.get(parameter_id)
        if key is None:
            return
        gradient = parameter.grad
        if gradient is not None:
            tensors = TensorList(intern_keys((key,)), [gradient], [parameter])
            _, self._local_gradients[parameter_id] = take_fingerprints(tensors)
