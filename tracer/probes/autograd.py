"""Backward passes: the loss, its graph, and each gradient before, as computed here, and after."""

from functools import cached_property
from typing import Any

import torch

from ranktrace._tracer.format.step_boundaries import reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.determinism.rng import read_generators
from ranktrace._tracer.runtime.models.weights import (
    declare_model,
    gradients_of,
    read_changed_weights,
)
from ranktrace._tracer.runtime.patching import Observation, callback, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.steps import autograd_graph
from ranktrace._tracer.runtime.steps.without_update import ChangedWeights, DroppedGradients
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows, take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.runtime.tensors.tensor_list import TensorKey, TensorList, intern_keys
from ranktrace._tracer.torch_private.tensors import (
    has_process_group,
    has_torch_dispatch,
    hook_accumulation_first,
    inside_autograd_engine,
)

_STEPS_WITH_GRAPHS, _MOST_GRAPHS = 3, 16


def install(recorder: Recorder) -> None:
    intercept(recorder, torch.autograd, "backward", _Backward(recorder).observe)
    ChangedWeights(recorder)


class _Parameters:
    """For probes that run inside a backward, so that none walks the models again."""

    def __init__(self, listing: TensorList) -> None:
        self.listing = listing

    @cached_property
    def by_identity(self) -> dict[int, NamedTensor]:
        return {id(named.tensor): named for named in self.listing}

    @cached_property
    def entries(self) -> dict[int, TensorKey]:
        return dict(zip(map(id, self.listing.tensors), self.listing.roster.entries, strict=True))


class _Backward:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hook = callback(recorder, self._accumulated, commit=False)
        self._dropped = DroppedGradients(recorder)
        self._step = 0  # of the last backward
        self._local: dict[int, list[FingerprintRows]] = {}

    def observe(
        self, tensors: Any = None, grad_tensors: Any = None, *_args: Any, **_kwargs: Any
    ) -> Observation:
        if inside_autograd_engine():  # reentrant checkpointing nests one backward in another
            return
        recorder, catalog = self._recorder, self._recorder.catalog
        details = {"new_optimizer": True} if recorder.counter.begin_backward() else None
        with recorder.span(Kind.BACKWARD, details=details) as span:
            self._dropped.begin_backward(span)
            recorder.follow_counter()
            graphs_so_far = recorder.counts[Kind.GRAPH, Phase.INSTANT]
            is_early = recorder.step < _STEPS_WITH_GRAPHS and graphs_so_far < _MOST_GRAPHS
            if is_early or (details and graphs_so_far < 2 * _MOST_GRAPHS):  # of a new segment
                self._describe_graph(span, [named.tensor for named in tensors_in(tensors)])
            span.read(Role.LOSS, tensors_in(tensors))
            if grad_tensors is not None:  # as in `loss.backward(minus_one)`
                factors = [each for each in tensors_in(grad_tensors) if each.tensor.numel() == 1]
                span.read(Role.LOSS_SCALE, factors)
            self._begin(span)
            try:
                yield
            finally:
                recorder.backward = None
                catalog.generation += 1
                local, self._local = self._local, {}
                if local:
                    in_order = [each for key in span.state.entries for each in local.get(key, ())]
                    recorder.add_fingerprints(span.seq, Role.LOCAL_GRADIENT, in_order)
                span.state = None
            made = gradients_of(catalog.all_parameters())
            span.read(Role.GRADIENT, made)
            recorder.add_fingerprints(span.seq, Role.RNG_AFTER, read_generators().samples)
            self._dropped.end_backward(span, made)
            recorder.counter.end_backward(bool(recorder.pauses))

    def _begin(self, span: Span) -> None:
        recorder, catalog = self._recorder, self._recorder.catalog
        for model in catalog.models():
            if model.is_unseen:
                read_changed_weights(recorder, span.seq, model, grad=True)
        parameters = catalog.all_parameters()
        carried = gradients_of(parameters)
        span.read(Role.CARRIED_GRADIENT, carried)
        recorder.carries_gradients |= bool(carried) and self._step != recorder.step
        self._step = recorder.step
        recorder.add_fingerprints(span.seq, Role.RNG_BEFORE, read_generators().samples)
        span.state = _Parameters(parameters)
        if has_process_group() and torch.distributed.get_world_size() > 1:
            self._watch_local_gradients(parameters)
        recorder.backward = span

    def _describe_graph(self, span: Span, roots: list[torch.Tensor]) -> None:
        """Its leaves also show the models whose calls are hidden, as in a compiled function."""
        recorder, catalog = self._recorder, self._recorder.catalog
        nodes = autograd_graph.graph_nodes(roots)
        leaves = {id(leaf) for node in nodes if (leaf := autograd_graph.leaf_of(node)) is not None}
        catalog.adopt_owners(leaves - {id(named.tensor) for named in catalog.all_parameters()})
        for model in catalog.models():
            declare_model(recorder, model)
            if True not in model.read_at and not model.is_unseen:
                model.is_unseen = any(id(n.tensor) in leaves for n in catalog.parameters(model))
        known = {id(named.tensor): named for named in catalog.all_parameters()}
        described = autograd_graph.describe_graph(nodes, known)
        self._dropped.reaches_inputs[span.stack] = reaches_inputs(described)
        recorder.event(Kind.GRAPH, details={"nodes": described})

    def _watch_local_gradients(self, parameters: TensorList) -> None:
        """A reduction spreads one rank's bad gradient to all, so look before it."""
        for tensor in parameters.tensors:
            # FSDP2 calls a DTensor's hooks only after its reduction.
            is_plain = type(tensor) is torch.nn.Parameter or not (
                torch.nn.parameter.is_lazy(tensor) or has_torch_dispatch(tensor)
            )
            if tensor.requires_grad and tensor.is_leaf and is_plain:
                hook_accumulation_first(tensor, self._hook)

    def _accumulated(self, parameter: torch.Tensor) -> None:
        backward, key = self._recorder.backward, id(parameter)
        entry = backward and not self._recorder.pauses and backward.state.entries.get(key)
        if entry and (gradient := parameter.grad) is not None:
            _, self._local[key] = take_fingerprints(
                TensorList(intern_keys((entry,)), [gradient], [parameter])
            )
