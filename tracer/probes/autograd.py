"""Backward passes: the loss, and each gradient before, as computed locally, and after."""

from typing import Any

import torch

from ..format.vocabulary import Kind, Role
from ..runtime import facts
from ..runtime.patching import Observation, callback, intercept
from ..runtime.recorder import Recorder
from ..runtime.rng import sample_rng
from ..runtime.samples import Named, Sample, sample, tensors_in
from ..runtime.weights import gradients
from ..torch_private import hook_accumulation_first, inside_autograd_engine


def install(recorder: Recorder) -> None:
    intercept(recorder, torch.autograd, "backward", _Backward(recorder).observe)


class _Backward:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hook = callback(recorder, self._accumulated)
        self._local: dict[int, list[Sample]] = {}

    def observe(self, tensors: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        if inside_autograd_engine():  # reentrant checkpointing nests one backward in another
            return
        recorder, catalog = self._recorder, self._recorder.catalog
        with recorder.span(Kind.BACKWARD) as span:
            parameters = catalog.all_parameters()
            span.read(Role.LOSS, tensors_in(tensors))
            span.read(Role.CARRIED_GRADIENT, gradients(parameters))
            recorder.keep(span.seq, Role.RNG_BEFORE, sample_rng())
            # For probes that run inside this backward, so that none walks the models again.
            span.state = {id(named.tensor): named for named in parameters}
            if facts.has_process_group() and torch.distributed.get_world_size() > 1:
                self._watch_local_gradients(parameters)
            recorder.backward = span
            try:
                yield
            finally:
                recorder.backward = None
                catalog.generation += 1
                local, self._local = self._local, {}
                in_order = [each for key in span.state for each in local.get(key, ())]
                recorder.keep(span.seq, Role.LOCAL_GRADIENT, in_order)
            span.read(Role.GRADIENT, gradients(catalog.all_parameters()))
            recorder.keep(span.seq, Role.RNG_AFTER, sample_rng())

    def _watch_local_gradients(self, parameters: list[Named]) -> None:
        """A reduction spreads one rank's bad gradient to all, so look before it."""
        for _, tensor, _, _ in parameters:
            if tensor.requires_grad and tensor.is_leaf and not torch.nn.parameter.is_lazy(tensor):
                hook_accumulation_first(tensor, self._hook)

    def _accumulated(self, parameter: torch.Tensor) -> None:
        backward = self._recorder.backward
        if backward and (named := backward.state.get(id(parameter))):
            self._local[id(parameter)] = sample(gradients([named]))
