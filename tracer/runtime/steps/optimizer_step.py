"""Observes one `step` of an optimizer, or of something that wraps one.

The probe `optimizers` and the adapters share this. Calls may nest, as when a framework's optimizer
calls torch's. The outermost call then says which parameters are updated, since an inner one may see
only shards; the gradients are read at the inner call, which applies them.
"""

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from ranktrace._tracer.format.event_details import (
    Hyperparameters,
    OptimizerDetails,
    OptimizerStepDetails,
)
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.models.weights import grad_attributes_of
from ranktrace._tracer.runtime.patching import Observation
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces, locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

_NOT_HYPERPARAMETERS = ("params", "param_names")
_JSON_SCALARS = frozenset({type(None), bool, int, float})
_MAX_LIST_LENGTH = 8  # a longer list in a parameter group is data, and only its type is recorded

# By optimizer: its tensors under the names of the models' parameters, of which they are copies or
# slices. Adapters fill this in.
master_weights: IdentityMap[Any, TensorList] = IdentityMap()


@dataclass
class UpdateTarget:
    """What an update works on. An adapter supplies one where its optimizer sees only shards."""

    find_parameters: Callable[[], Iterable[NamedTensor]]
    # Takes the optimizer that steps. By default, the gradients are the parameters' `.grad`.
    find_gradients: Callable[[Any], Iterable[NamedTensor]] | None = None
    parameters: TensorList | None = None  # looked up once it is clear that the call does work

    def look_up(self) -> None:
        """Fill in `parameters`."""
        self.parameters = TensorList.of(self.find_parameters())

    def applied_gradients(self, optimizer: Any) -> Iterable[NamedTensor]:
        """Return the gradients that `optimizer` applies."""
        if self.find_gradients:
            return self.find_gradients(optimizer)
        return grad_attributes_of(self.parameters or [])


def observe_update(
    recorder: Recorder,
    label: str,
    optimizer: Any,
    *,
    is_wrapper: bool,
    has_closure: bool = False,
    target: UpdateTarget | None = None,
    was_skipped: Callable[[], bool] | None = None,
    read_result: Callable[[Any], bool] | None = None,
) -> Observation:
    """Record an `optimizer_step` span around the call, with its gradients and new weights.

    `was_skipped` is asked afterwards, where a framework's engine may decide against the update.
    Where the call's result tells that, `read_result` is given it, and returns if it was applied.
    """
    groups = _hyperparameters(optimizer)
    outer_steps = recorder.enclosing(Kind.OPTIMIZER_STEP)
    if outer_steps:
        target = outer_steps[0].state
    elif recorder.is_muted:
        target = UpdateTarget(list)
    if target is None:
        target = UpdateTarget(lambda: parameters_of(recorder, label, optimizer))
    if not is_wrapper:
        _declare_optimizer(recorder, label, optimizer)
    details: OptimizerStepDetails = {"groups": groups, "wrapper": is_wrapper}
    if has_closure:
        details["closure"] = True

    with recorder.span(Kind.OPTIMIZER_STEP, label, details) as span:
        span.state = target
        backwards_before = recorder.counts[Kind.BACKWARD, Phase.BEGIN]
        if not is_wrapper:
            if not target.parameters:
                target.look_up()
            span.read(Role.HYPERPARAMETER, _device_hyperparameters(optimizer))
            span.read(Role.APPLIED_GRADIENT, target.applied_gradients(optimizer))

        result = yield

        if was_skipped:
            span.outcome["skipped"] = was_skipped()
        elif read_result:
            span.outcome["skipped"] = not read_result(result)
        groups_after = _hyperparameters(optimizer)
        if groups_after != groups:
            span.outcome["groups_after"] = groups_after
        if not is_wrapper:
            if recorder.counts[Kind.BACKWARD, Phase.BEGIN] > backwards_before:
                # A closure made the gradients, so this reading replaces the one above.
                target.look_up()
                span.read(Role.APPLIED_GRADIENT, target.applied_gradients(optimizer))
            if recorder.is_first_time((Kind.OPTIMIZER_STEP, label)) and _has_wider_state(optimizer):
                span.outcome["wider_state"] = True
            if "optimizer" in recorder.kept:
                span.read(Role.OPTIMIZER_STATE, _state_of(recorder, label, optimizer))
        if span.outcome.get("skipped") is False and target.parameters is None:
            target.look_up()  # an engine has stepped its own optimizer, which is not torch's
        if outer_steps:
            return

        if target.parameters is not None:
            span.read(Role.UPDATED_WEIGHT, target.parameters)
            if recorder.backward is None:
                span.read(Role.UPDATED_BUFFER, _buffers_of_owners(recorder, target.parameters))
            recorder.catalog.generation += 1
        if target.parameters is not None or "skipped" in span.outcome:
            recorder.counter.update(label)


def is_wrapper_optimizer(optimizer: Any) -> bool:
    """Return whether an optimizer holds others, to which it passes its steps on."""
    return bool(held_optimizers(optimizer))


def held_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers in an optimizer's attributes, and in its lists and dictionaries."""
    found = {}
    for value in vars(optimizer).values():
        items: Iterable[Any] = (value,)
        if issubclass(type(value), dict):
            items = dict.values(value)
        elif type(value) in (list, tuple):
            items = value
        for item in items:
            if not hasattr(type(item), "step") or not hasattr(item, "param_groups"):
                break  # so a long container of other things costs no more than its first item
            if item is not optimizer:
                found[id(item)] = item
    return list(found.values())


def container_target(recorder: Recorder, held: list[Any]) -> UpdateTarget:
    """Return the target of a wrapper around several optimizers, each with parameters of its own."""

    def parameters_in(inner: Any) -> TensorList:
        return TensorList.of(parameters_of(recorder, recorder.labels.of(inner), inner))

    return UpdateTarget(
        lambda: TensorList.joined([parameters_in(inner) for inner in held]),
        lambda inner: grad_attributes_of(parameters_in(inner)),
    )


def json_value(value: Any, name: str = "") -> Any:
    """Return a hyperparameter as JSON, or the name of its type if it has no such form.

    A tensor on a device has none, since reading it would wait. It is fingerprinted instead.
    """
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, str):
        return without_secrets(value, name)
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_LIST_LENGTH:
        return [json_value(item) for item in value]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0 and not value.is_complex():
        return value.tolist()
    return f"<{type(value).__name__}>"


def _hyperparameters(optimizer: Any) -> list[Hyperparameters]:
    groups = []
    for group in getattr(optimizer, "param_groups", ()):
        values = {}
        for key, value in group.items():
            if key not in _NOT_HYPERPARAMETERS:
                name = str(key)
                values[name] = value if type(value) in _JSON_SCALARS else json_value(value, name)
        groups.append(values)
    return groups


def _device_hyperparameters(optimizer: Any) -> list[NamedTensor]:
    found = []
    for index, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if issubclass(type(value), torch.Tensor) and not value.is_cpu and value.numel() == 1:
                found.append(NamedTensor(f"group{index}.{name}", value))
    return found


def _has_wider_state(optimizer: Any) -> bool:
    """Return whether an optimizer's state may hold float32 master copies of 16-bit weights."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor) or not isinstance(state, dict):
            continue
        if parameter.itemsize != 2 or parameter.dim() == 0:
            continue
        for value in state.values():
            is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
            if is_float32 and value.shape == parameter.shape:
                return True
    return False


def _declare_optimizer(recorder: Recorder, label: str, optimizer: Any) -> None:
    """Record the `optimizer` event before the first step, and again whenever a group has grown."""
    groups = [group["params"] for group in optimizer.param_groups]
    if not recorder.is_first_time((Kind.OPTIMIZER, label, *map(len, groups))):
        return
    times_listed = Counter(map(id, chain.from_iterable(groups)))
    if recorder.backward is None:
        recorder.catalog.discover_owners(set(times_listed))
        for model in recorder.catalog.models():
            declare_model(recorder, model)
    named_by_id = {id(named.tensor): named for named in parameters_of(recorder, label, optimizer)}

    def names(ids: Iterable[int]) -> list[list[str]]:
        pieces = locate_pieces(named_by_id[tensor_id] for tensor_id in ids)
        return [[piece.owner, piece.name] for piece in pieces]

    details: OptimizerDetails = {
        "class": type(optimizer).__name__,
        "parameters": [names(map(id, group)) for group in groups],
        "repeated": names(tensor_id for tensor_id, count in times_listed.items() if count > 1),
        "states": sum(1 for state in optimizer.state.values() if state),
        "custom": not str(getattr(type(optimizer).step, "__module__", "")).startswith("torch."),
    }
    if master_weights.get(optimizer) is not None:
        details["masters"] = True
    recorder.event(Kind.OPTIMIZER, label, details, stack=recorder.origins.get(optimizer))


def parameters_of(recorder: Recorder, label: str, optimizer: Any) -> Iterable[NamedTensor]:
    """Return an optimizer's parameters in their models' order, followed by those in no model."""
    masters = master_weights.get(optimizer)
    if masters is not None:
        remaining = _named_by_group(label, optimizer)
        for tensor in masters.tensors:
            remaining.pop(id(tensor), None)
        return [*masters, *remaining.values()]
    if recorder.backward is not None:
        # Each parameter may have an optimizer of its own here, so the models are not walked again.
        known = recorder.backward.state.named_by_id
        return [known.get(key, named) for key, named in _named_by_group(label, optimizer).items()]

    own_ids: set[int] = set()
    for group in optimizer.param_groups:
        own_ids.update(map(id, group["params"]))
    all_parameters = recorder.catalog.all_parameters()
    in_models = all_parameters.where([id(tensor) in own_ids for tensor in all_parameters.tensors])
    if len(in_models) == len(own_ids) == len(set(map(id, in_models.tensors))):
        return in_models  # the usual case: each is in exactly one model

    remaining = _named_by_group(label, optimizer)
    parameters = []
    for named in in_models:
        if remaining.pop(id(named.tensor), None):
            parameters.append(named)
    return [*parameters, *remaining.values()]


def _named_by_group(label: str, optimizer: Any) -> dict[int, NamedTensor]:
    """Return an optimizer's parameters by id, under the names that they get outside any model."""
    named_by_id = {}
    for group_index, group in enumerate(optimizer.param_groups):
        for index, tensor in enumerate(group["params"]):
            named_by_id[id(tensor)] = NamedTensor(f"group{group_index}.{index}", tensor, label)
    return named_by_id


def _state_of(recorder: Recorder, label: str, optimizer: Any) -> Iterator[NamedTensor]:
    """Yield the tensors of an optimizer's state, under names such as `weight:exp_avg`."""
    for parameter in parameters_of(recorder, label, optimizer):
        for key, value in optimizer.state.get(parameter.tensor, {}).items():
            if not isinstance(value, torch.Tensor):
                continue
            named = NamedTensor(parameter.name, value, parameter.owner)
            if value.shape == parameter.tensor.shape:
                named = named._replace(placement=parameter.placement, parameter=parameter.tensor)
            for piece in local_pieces([named]):
                yield piece._replace(name=f"{piece.name}:{key}", parameter=None)


def _buffers_of_owners(recorder: Recorder, parameters: TensorList) -> TensorList:
    catalog = recorder.catalog
    owners = parameters.keys.owners
    return TensorList.joined([catalog.buffers(m) for m in catalog.models() if m.label in owners])
