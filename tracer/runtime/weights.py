"""Reads models' weights and gradients; shared by the probes of forward, backward and update."""

from collections.abc import Iterable, Iterator

from ..format.vocabulary import Kind, Role
from .catalog import Model
from .recorder import Recorder
from .samples import Named


def declare(recorder: Recorder, model: Model) -> None:
    """Introduce a model before the first event that names it."""
    if recorder.is_first_mention(("model", model.label)):
        tensors = [named.tensor for named in recorder.catalog.parameters(model)]
        details = {
            "class": type(model.root()).__name__,
            "born": model.born,
            "devices": sorted({str(tensor.device) for tensor in tensors}),
        }
        recorder.event(Kind.MODEL, model.label, details)


def read_weights(recorder: Recorder, event: int, model: Model) -> None:
    recorder.read(event, Role.WEIGHT, recorder.catalog.parameters(model))
    recorder.read(event, Role.BUFFER, recorder.catalog.buffers(model))


def gradients(parameters: Iterable[Named]) -> Iterator[Named]:
    for name, tensor, owner, replicas in parameters:
        # Asking a non-leaf for its gradient warns.
        if tensor.is_leaf and (gradient := tensor.grad) is not None:
            yield Named(name, gradient, owner, replicas)
