"""Reads models' weights and gradients; shared by the probes of forward, backward and update."""

from collections.abc import Iterable
from typing import Any

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.models.declaration import origin_of
from ranktrace._tracer.runtime.models.variable_names import variable_name
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import NORMALISATION_CLASS, own_buffers

_MOST_NAMED = 32


def declare_model(recorder: Recorder, model: TrackedModel) -> None:
    """Introduce a model before the first event that names it."""
    root, catalog = model.root(), recorder.catalog
    if root is None or not recorder.is_first_time((Kind.MODEL, model.label)):
        return
    parameters = catalog.parameters(model)
    norms = (module for module in root.modules() if isinstance(module, NORMALISATION_CLASS))
    statistics = {id(tensor) for module in norms for _, tensor in own_buffers(module)}
    details = {
        "class": type(root).__name__,
        "born": model.born,
        "devices": sorted({str(named.tensor.device) for named in parameters}),
        "frozen": [
            p.name for p in local_pieces(n for n in parameters if not n.tensor.requires_grad)
        ],
        "tied": catalog.ties(model),
        "statistics": [n.name for n in catalog.buffers(model) if id(n.tensor) in statistics],
    }
    # A program that makes a model in every step would pay for the search each time.
    if catalog.unwraps_libraries and recorder.counts[Kind.MODEL, Phase.INSTANT] < _MOST_NAMED:
        details["variable"] = variable_name(lambda module: catalog.unwrap(module) is root)
    recorder.event(Kind.MODEL, model.label, details, stack=origin_of(root))


def read_weights(recorder: Recorder, event: int, model: TrackedModel) -> None:
    recorder.read(event, Role.WEIGHT, recorder.catalog.parameters(model))
    recorder.read(event, Role.BUFFER, recorder.catalog.buffers(model))


def read_changed_weights(
    recorder: Recorder, event: int, model: TrackedModel, *, grad: bool
) -> None:
    """Once for training and once for evaluation, not for each of a thousand generated tokens."""
    if model.read_at.get(grad) != recorder.catalog.generation and not recorder.pauses:
        model.read_at[grad] = recorder.catalog.generation
        read_weights(recorder, event, model)


def gradients_of(parameters: Iterable[NamedTensor]) -> TensorList:
    """`parameters` are whole, and not pieces."""
    listing = TensorList.of(parameters)
    # Asking a non-leaf for its gradient warns.
    found: list[Any] = [tensor.grad if tensor.is_leaf else None for tensor in listing.tensors]
    has_one = [gradient is not None for gradient in found]
    return TensorList(listing.roster, found, listing.tensors).where(has_one)


def may_overflow(recorder: Recorder, role: Role) -> bool:
    """A fused optimizer is called with overflowed gradients too, and skips by itself."""
    return role == Role.APPLIED_GRADIENT and bool(recorder.enclosing(Kind.SCALER_STEP))
