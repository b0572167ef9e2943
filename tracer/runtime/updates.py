"""Observes one `step` of an optimizer, or of something that wraps one."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..format.vocabulary import Kind, Phase, Role
from .patching import Observation
from .recorder import Recorder
from .samples import Named
from .weights import declare, gradients

_NOT_HYPERPARAMETERS = ("params", "param_names")


@dataclass
class _Update:
    parameters: list[Named] | None = None  # looked up once it is clear that the call does work
    lookup: Callable[[], list[Named]] = list


def observe_update(
    recorder: Recorder,
    label: str,
    optimizer: Any,
    *,
    is_wrapper: bool,
    parameters: Callable[[], list[Named]] | None = None,
    outcome: Callable[[], dict[str, Any]] = dict,
) -> Observation:
    """The outermost call says which parameters are updated; an inner one may see only shards."""
    groups = hyperparameters(optimizer)
    outer = recorder.enclosing(Kind.OPTIMIZER_STEP)
    with recorder.span(
        Kind.OPTIMIZER_STEP, label, {"groups": groups, "wrapper": is_wrapper}
    ) as span:
        lookup = parameters or (lambda: _parameters_of(recorder, label, optimizer))
        update = span.state = outer[0].state if outer else _Update(lookup=lookup)
        backwards = recorder.counts[Kind.BACKWARD, Phase.BEGIN]
        if not is_wrapper:
            update.parameters = update.parameters or update.lookup()
            span.read(Role.HYPERPARAMETER, _device_hyperparameters(optimizer))
            span.read(Role.APPLIED_GRADIENT, gradients(update.parameters))
        yield
        span.outcome.update(outcome())
        if (after := hyperparameters(optimizer)) != groups:
            span.outcome["groups_after"] = after
        if not is_wrapper and recorder.counts[Kind.BACKWARD, Phase.BEGIN] > backwards:
            # A closure made the gradients, so this reading replaces the one above.
            update.parameters = update.lookup()
            span.read(Role.APPLIED_GRADIENT, gradients(update.parameters))
        if not outer and update.parameters is not None:
            span.read(Role.UPDATED_WEIGHT, update.parameters)
            if recorder.backward is None:
                span.read(Role.UPDATED_BUFFER, _buffers_beside(recorder, update.parameters))
            recorder.catalog.generation += 1
            recorder.updates += 1


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {
            str(name): _plain(value)
            for name, value in group.items()
            if name not in _NOT_HYPERPARAMETERS
        }
        for group in getattr(optimizer, "param_groups", ())
    ]


def _plain(value: Any) -> Any:
    """As JSON. A value on a device is fingerprinted instead, since reading it would wait."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple) and len(value) <= 8:
        return [_plain(item) for item in value]
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0 and not value.is_complex():
        return value.tolist()
    return f"<{type(value).__name__}>"


def _device_hyperparameters(optimizer: Any) -> Iterable[Named]:
    for index, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if isinstance(value, torch.Tensor) and not value.is_cpu and value.numel() == 1:
                yield Named(f"group{index}.{name}", value)


def _parameters_of(recorder: Recorder, label: str, optimizer: Any) -> list[Named]:
    """In the model's order. Tensors that are in no model are named by their place here."""
    catalog = recorder.catalog
    loose = {
        id(tensor): Named(f"group{group_index}.{index}", tensor, label)
        for group_index, group in enumerate(optimizer.param_groups)
        for index, tensor in enumerate(group["params"])
    }
    if recorder.backward is not None:  # where each parameter may have an optimizer of its own
        return [recorder.backward.state.get(key, named) for key, named in loose.items()]
    if recorder.is_first_mention(("optimizer", label, len(loose))):
        catalog.adopt_owners(set(loose))
        for model in catalog.models():
            declare(recorder, model)
    known = [named for named in catalog.all_parameters() if loose.pop(id(named.tensor), None)]
    return [*known, *loose.values()]


def _buffers_beside(recorder: Recorder, parameters: list[Named]) -> list[Named]:
    owners = {named.owner for named in parameters}
    models = [model for model in recorder.catalog.models() if model.label in owners]
    return [named for model in models for named in recorder.catalog.buffers(model)]
