"""Observes one `step` of an optimizer, or of something that wraps one."""

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.weights import declare_model, gradients_of
from ranktrace._tracer.runtime.patching import Observation
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

_NOT_HYPERPARAMETERS = ("params", "param_names")
_PLAIN_TYPES = frozenset({type(None), bool, int, float})


@dataclass
class UpdateTarget:
    """What an update works on. An adapter supplies one where its optimizer sees only shards."""

    parameters: Callable[[], Iterable[NamedTensor]]
    gradients: Callable[[Any], Iterable[NamedTensor]] | None = (
        None  # given the optimizer that steps
    )
    found: TensorList | None = None  # looked up once it is clear that the call does work

    def look_up(self) -> TensorList:
        return TensorList.of(self.parameters())


def observe_update(
    recorder: Recorder,
    label: str,
    optimizer: Any,
    *,
    wraps: bool,
    closure: bool = False,
    subject: UpdateTarget | None = None,
    outcome: Callable[[], dict[str, Any]] = dict,
) -> Observation:
    """The outermost call says which parameters are updated; an inner one may see only shards."""
    if recorder.is_muted:
        subject = UpdateTarget(list)
    groups = hyperparameters(optimizer)
    outer = recorder.enclosing(Kind.OPTIMIZER_STEP)
    if not wraps:
        _declare_optimizer(recorder, label, optimizer)
    details = {"groups": groups, "wrapper": wraps} | ({"closure": True} if closure else {})
    with recorder.span(Kind.OPTIMIZER_STEP, label, details) as span:
        own = subject or UpdateTarget(lambda: _parameters_of(recorder, label, optimizer))
        subject = span.state = outer[0].state if outer else own
        backwards = recorder.counts[Kind.BACKWARD, Phase.BEGIN]
        if not wraps:
            subject.found = subject.found or subject.look_up()
            span.read(Role.HYPERPARAMETER, _device_hyperparameters(optimizer))
            span.read(Role.APPLIED_GRADIENT, _applied(subject, optimizer))
        yield
        span.outcome.update(outcome())
        if (after := hyperparameters(optimizer)) != groups:
            span.outcome["groups_after"] = after
        if not wraps and recorder.counts[Kind.BACKWARD, Phase.BEGIN] > backwards:
            # A closure made the gradients, so this reading replaces the one above.
            subject.found = subject.look_up()
            span.read(Role.APPLIED_GRADIENT, _applied(subject, optimizer))
        is_new = not wraps and recorder.is_first_time((Kind.OPTIMIZER_STEP, label))
        if is_new and _has_wider_state(optimizer):
            span.outcome["wider_state"] = True
        if not wraps and "optimizer" in recorder.kept:
            span.read(Role.OPTIMIZER_STATE, _state_of(recorder, label, optimizer))
        if span.outcome.get("skipped") is False and subject.found is None:
            subject.found = subject.look_up()  # an engine's own optimizer, which is not torch's
        if not outer and subject.found is not None:
            span.read(Role.UPDATED_WEIGHT, subject.found)
            if recorder.backward is None:
                span.read(Role.UPDATED_BUFFER, _buffers_beside(recorder, subject.found))
            recorder.catalog.generation += 1
        if not outer and (subject.found is not None or "skipped" in span.outcome):
            recorder.counter.update(label)


def is_wrapper_optimizer(optimizer: Any) -> bool:
    return any(
        value is not optimizer and hasattr(type(value), "step") and hasattr(value, "param_groups")
        for value in vars(optimizer).values()
        if not issubclass(type(value), dict)  # as nearly all are
    )


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {
            str(name): value if type(value) in _PLAIN_TYPES else json_value(value, str(name))
            for name, value in group.items()
            if name not in _NOT_HYPERPARAMETERS
        }
        for group in getattr(optimizer, "param_groups", ())
    ]


def json_value(value: Any, name: str = "") -> Any:
    """As JSON. A value on a device is fingerprinted instead, since reading it would wait."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, str):
        return without_secrets(value, name)
    if isinstance(value, (list, tuple)) and len(value) <= 8:
        return [json_value(item) for item in value]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0 and not value.is_complex():
        return value.tolist()
    return f"<{type(value).__name__}>"


def _has_wider_state(optimizer: Any) -> bool:
    """Whether it may hold master copies of 16-bit weights."""
    return any(
        isinstance(value, torch.Tensor)
        and value.dtype == torch.float32
        and value.shape == parameter.shape
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, torch.Tensor) and parameter.itemsize == 2 and parameter.dim()
        for value in (state.values() if isinstance(state, dict) else ())
    )


def _applied(subject: UpdateTarget, optimizer: Any) -> Iterable[NamedTensor]:
    return subject.gradients(optimizer) if subject.gradients else gradients_of(subject.found or [])


def _device_hyperparameters(optimizer: Any) -> Iterable[NamedTensor]:
    return [
        NamedTensor(f"group{index}.{name}", value)
        for index, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if issubclass(type(value), torch.Tensor) and not value.is_cpu and value.numel() == 1
    ]


def _declare_optimizer(recorder: Recorder, label: str, optimizer: Any) -> None:
    """Before its first step, and again whenever it has grown."""
    groups = [group["params"] for group in optimizer.param_groups]
    if not recorder.is_first_time((Kind.OPTIMIZER, label, *map(len, groups))):
        return
    listed = Counter(id(tensor) for group in groups for tensor in group)
    if recorder.backward is None:
        recorder.catalog.adopt_owners(set(listed))
        for model in recorder.catalog.models():
            declare_model(recorder, model)
    known = {id(named.tensor): named for named in _parameters_of(recorder, label, optimizer)}

    def names(keys: Iterable[int]) -> list[list[str]]:
        return [[piece.owner, piece.name] for piece in local_pieces(known[key] for key in keys)]

    details = {
        "class": type(optimizer).__name__,
        "parameters": [names(map(id, group)) for group in groups],
        "repeated": names(key for key, count in listed.items() if count > 1),
        "states": sum(map(bool, optimizer.state.values())),
    }
    recorder.event(Kind.OPTIMIZER, label, details, stack=recorder.origins.get(optimizer))


def _parameters_of(recorder: Recorder, label: str, optimizer: Any) -> Iterable[NamedTensor]:
    """In the model's order. Tensors that are in no model are named by their place here."""
    if recorder.backward is None:
        own = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        every = recorder.catalog.all_parameters()
        listed = every.where([id(tensor) in own for tensor in every.tensors])
        if len(listed) == len(own) == len(set(map(id, listed.tensors))):
            return listed
    loose = {
        id(tensor): NamedTensor(f"group{group_index}.{index}", tensor, label)
        for group_index, group in enumerate(optimizer.param_groups)
        for index, tensor in enumerate(group["params"])
    }
    if recorder.backward is not None:  # where each parameter may have an optimizer of its own
        return [recorder.backward.state.by_identity.get(key, named) for key, named in loose.items()]
    known = [n for n in recorder.catalog.all_parameters() if loose.pop(id(n.tensor), None)]
    return [*known, *loose.values()]


def _state_of(recorder: Recorder, label: str, optimizer: Any) -> Iterator[NamedTensor]:
    for parameter in _parameters_of(recorder, label, optimizer):
        for key, value in optimizer.state.get(parameter.tensor, {}).items():
            if isinstance(value, torch.Tensor):
                follows = parameter.tensor if value.shape == parameter.tensor.shape else None
                for piece in local_pieces(
                    [NamedTensor(parameter.name, value, parameter.owner, parameter=follows)]
                ):
                    yield piece._replace(name=f"{piece.name}:{key}", parameter=None)


def _buffers_beside(recorder: Recorder, parameters: TensorList) -> TensorList:
    catalog, owners = recorder.catalog, parameters.roster.owners
    return TensorList.joined([catalog.buffers(m) for m in catalog.models() if m.label in owners])
