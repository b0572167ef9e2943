"""Records a gap for parameters whose class hides their values, which no reading or snapshot has."""

from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES
from ranktrace._tracer.format.event_details import GapDetails
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import has_torch_dispatch


def report_unreadable(recorder: Recorder, model: str, parameters: TensorList) -> None:
    """Look at a model's parameters once for each set of classes that they have."""
    classes = frozenset(map(type, parameters.tensors)) - PLAIN_TYPES
    if not classes or not recorder.is_first_time((Kind.GAP, model, classes)):
        return
    hidden = [piece for piece in locate_pieces(parameters) if has_torch_dispatch(piece.tensor)]
    if not hidden:
        return
    names = hidden[0].name
    if len(hidden) > 1:
        names += f" and {len(hidden) - 1} more"
    cause = (
        f"a part of the weights of {model} cannot be read ({names}): "
        f"{type(hidden[0].tensor).__name__} shows no tensors in __tensor_flatten__"
    )
    recorder.event(Kind.GAP, details=GapDetails(cause=cause, unread=Role.WEIGHT))
    recorder.warn(f"the trace and its snapshots have a gap, because {cause}")
