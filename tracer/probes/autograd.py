"""Backward passes: the loss, its graph, and each gradient before, as computed here, and after."""

from functools import cached_property
from typing import Any

import torch

from ranktrace._tracer.format.steps import reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime import graphs
from ranktrace._tracer.runtime.listing import Entry, Listing, roster_of
from ranktrace._tracer.runtime.patching import Observation, callback, intercept
from ranktrace._tracer.runtime.pieces import Named, tensors_in
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.rng import look_at_generators
from ranktrace._tracer.runtime.samples import Sample, sample
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.step_endings import ChangedWeights, DroppedGradients
from ranktrace._tracer.runtime.weights import declare, gradients, read_changed_weights
from ranktrace._tracer.torch_private import (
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

    def __init__(self, listing: Listing) -> None:
        self.listing = listing

    @cached_property
    def by_identity(self) -> dict[int, Named]:
        return {id(named.tensor): named for named in self.listing}

    @cached_property
    def entries(self) -> dict[int, Entry]:
        return dict(zip(map(id, self.listing.tensors), self.listing.roster.entries, strict=True))


class _Backward:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hook = callback(recorder, self._accumulated, settle=False)
        self._dropped = DroppedGradients(recorder)
        self._step = 0  # of the last backward
        self._local: dict[int, list[Sample]] = {}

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
                    recorder.add_samples(span.seq, Role.LOCAL_GRADIENT, in_order)
                span.state = None
            made = gradients(catalog.all_parameters())
            span.read(Role.GRADIENT, made)
            recorder.add_samples(span.seq, Role.RNG_AFTER, look_at_generators().samples)
            self._dropped.end_backward(span, made)
            recorder.counter.end_backward(bool(recorder.pauses))

    def _begin(self, span: Span) -> None:
        recorder, catalog = self._recorder, self._recorder.catalog
        for model in catalog.models():
            if model.is_unseen:
                read_changed_weights(recorder, span.seq, model, grad=True)
        parameters = catalog.all_parameters()
        carried = gradients(parameters)
        span.read(Role.CARRIED_GRADIENT, carried)
        recorder.carries_gradients |= bool(carried) and self._step != recorder.step
        self._step = recorder.step
        recorder.add_samples(span.seq, Role.RNG_BEFORE, look_at_generators().samples)
        span.state = _Parameters(parameters)
        if has_process_group() and torch.distributed.get_world_size() > 1:
            self._watch_local_gradients(parameters)
        recorder.backward = span

    def _describe_graph(self, span: Span, roots: list[torch.Tensor]) -> None:
        """Its leaves also show the models whose calls are hidden, as in a compiled function."""
        recorder, catalog = self._recorder, self._recorder.catalog
        nodes = graphs.walk(roots)
        leaves = {id(leaf) for node in nodes if (leaf := graphs.leaf_of(node)) is not None}
        catalog.adopt_owners(leaves - {id(named.tensor) for named in catalog.all_parameters()})
        for model in catalog.models():
            declare(recorder, model)
            if True not in model.read_at and not model.is_unseen:
                model.is_unseen = any(id(n.tensor) in leaves for n in catalog.parameters(model))
        known = {id(named.tensor): named for named in catalog.all_parameters()}
        described = graphs.describe(nodes, known)
        self._dropped.reaches_inputs[span.stack] = reaches_inputs(described)
        recorder.event(Kind.GRAPH, details={"nodes": described})

    def _watch_local_gradients(self, parameters: Listing) -> None:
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
            _, self._local[key] = sample(Listing(roster_of((entry,)), [gradient], [parameter]))
