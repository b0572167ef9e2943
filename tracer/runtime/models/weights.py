"""Reads models' weights and gradients, for the probes of forward, backward and optimizer step."""

from collections.abc import Iterable
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList


def read_weights(recorder: Recorder, event: int, model: TrackedModel) -> None:
    """Attach the fingerprints of a model's parameters and buffers to an event."""
    recorder.read(event, Role.WEIGHT, recorder.catalog.parameters(model))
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


def gradients_of(parameters: Iterable[NamedTensor]) -> TensorList:
    """Return the gradients that exist, named like their parameters. These must not be pieces."""
    listed = TensorList.of(parameters)
    # Asking a non-leaf for its gradient warns.
    gradients: list[Any] = [tensor.grad if tensor.is_leaf else None for tensor in listed.tensors]
    exists = [gradient is not None for gradient in gradients]
    return TensorList(listed.keys, gradients, listed.tensors).where(exists)


def may_overflow(recorder: Recorder, role: Role) -> bool:
    """Return whether non-finite values in a reading taken now are a normal part of loss scaling.

    A GradScaler calls a fused optimizer with overflowed gradients too, which then skips by itself.
    """
    return role == Role.APPLIED_GRADIENT and bool(recorder.enclosing(Kind.SCALER_STEP))
