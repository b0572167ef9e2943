"""Reads models' weights and gradients, for the probes of forward, backward and optimizer step."""

from collections.abc import Iterable
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.models.main_gradients import gradient_of, main_gradients
from ranktrace._tracer.runtime.models.unreadable import report_unreadable
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import take_fingerprints
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList


def read_weights(recorder: Recorder, event: int, model: TrackedModel) -> None:
    """Attach the fingerprints of a model's parameters and buffers to an event."""
    model.has_unread_weights = model.awaits_gather is not None and model.awaits_gather()
    parameters = recorder.catalog.parameters(model)
    if not model.has_unread_weights:
        recorder.read(event, Role.WEIGHT, parameters)
    report_unreadable(recorder, model.label, parameters)
    recorder.read(event, Role.BUFFER, recorder.catalog.buffers(model))


def read_changed_weights(
    recorder: Recorder, event: int, model: TrackedModel, *, grad: bool
) -> None:
    """Read a model's weights if training may have changed them since their last reading.

    They are thus read once with gradients and once without, and not for each generated token.
    """
    if model.read_at.get(grad) != recorder.catalog.generation and not recorder.pauses:
        model.read_at[grad] = recorder.catalog.generation
        read_weights(recorder, event, model)


def read_gradients(recorder: Recorder, event: int, role: Role, gradients: TensorList) -> None:
    """Attach `gradients_of` all parameters to an event, with those that are being reduced."""
    if not main_gradients.before_reduction:
        recorder.read(event, role, gradients)
    elif not recorder.pauses:
        _, rows = take_fingerprints(gradients)
        recorder.add_fingerprints(event, role, rows + main_gradients.before_reduction)


def gradients_of(parameters: Iterable[NamedTensor]) -> TensorList:
    """Return the gradients that exist, named like their parameters. These must not be pieces."""
    if not main_gradients.are_possible:
        return grad_attributes_of(parameters)
    listed = TensorList.of(parameters)
    return existing_gradients(listed, list(map(gradient_of, listed.tensors)))


def grad_attributes_of(parameters: Iterable[NamedTensor]) -> TensorList:
    """Return each `.grad` that exists. An optimizer applies that, wherever backward accumulates."""
    listed = TensorList.of(parameters)
    # Asking a non-leaf for its gradient warns.
    gradients = [tensor.grad if tensor.is_leaf else None for tensor in listed.tensors]
    return existing_gradients(listed, gradients)


def existing_gradients(parameters: TensorList, gradients: list[Any]) -> TensorList:
    """Name each gradient like the parameter at its index, and leave out those that are None."""
    exists = [gradient is not None for gradient in gradients]
    return TensorList(parameters.keys, gradients, parameters.tensors).where(exists)


def may_overflow(recorder: Recorder, role: Role) -> bool:
    """Return whether non-finite values in a reading taken now are a normal part of loss scaling.

    A GradScaler calls a fused optimizer with overflowed gradients too, which then skips by itself.
    """
    return role == Role.APPLIED_GRADIENT and bool(recorder.enclosing(Kind.SCALER_STEP))
