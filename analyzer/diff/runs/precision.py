"""Finds out how much a run rounds: its coarsest number format, and whether its model has kinks."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from ranktrace._analyzer.compare.tolerance import SIGNIFICANT_BITS
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

# The formats in use show in the first steps already.
_STEPS_LOOKED_AT = 3
# Autograd nodes that are not smooth. The last two hide what they hold, so they may not be.
_KINKED_NODE = re.compile(
    r"Relu|LeakyRelu|Prelu|Threshold|Hard|(Adaptive)?Max|Min|Am(ax|in)|Clamp|Abs|Topk|Sort"
    r"|Compiled|Checkpoint"
)


def coarsest_precision(ranks: Iterable[Rank]) -> str:
    """Return the floating-point format with the fewest digits that any of these ranks trains in."""
    formats: set[str] = set()
    for rank in ranks:
        formats.update(name for name in _formats_used(rank) if name and name in SIGNIFICANT_BITS)
    return min(sorted(formats), key=lambda name: SIGNIFICANT_BITS[name], default="float32")


def is_smooth(ranks: Iterable[Rank]) -> bool:
    """Whether the model is known to have no kink.

    At a kink, as in ReLU or in a choice of experts, the least rounding can switch a whole path.
    """
    names: set[str] = set()
    for rank in ranks:
        if graphs := rank.of_kind(Kind.GRAPH):
            names.update(node["name"] for node in graphs[0].details["nodes"])
    return bool(names) and not any(_KINKED_NODE.match(name) for name in names)


def _formats_used(rank: Rank) -> Iterator[str | None]:
    """Yield every sign of a dtype in the first steps of training."""
    events: list[Event] = []
    for step in rank.steps[:_STEPS_LOOKED_AT]:
        events += step.events
    for event in events:
        if is_kind(event, Kind.FORWARD) and event.details["grad"]:
            yield event.details["autocast"]
            yield from _dtypes_read(event)
        elif event.kind == Kind.BACKWARD:
            yield from _dtypes_read(event)
        elif is_kind(event, Kind.COLLECTIVE) and event.inside(Kind.FORWARD, Kind.BACKWARD):
            yield event.details.get("dtype")
    if _has_hidden_autocast(events):
        yield "float16" if rank.of_kind(Kind.SCALER) else "bfloat16"
    if _uses_tf32(rank, events):
        yield "tf32"


def _dtypes_read(call: Event) -> Iterator[str | None]:
    for role in (Role.WEIGHT, Role.OUTPUT, Role.GRADIENT):
        for tensor in call.tensors(role).values():
            yield tensor.layout.get("dtype")


def _has_hidden_autocast(events: Sequence[Event]) -> bool:
    """Accelerate and DeepSpeed enter autocast inside the forward pass, where it does not show."""
    if any(is_kind(event, Kind.FORWARD) and event.details["autocast"] for event in events):
        return False
    return any(_casts_weights(event) or _has_short_gradients(event) for event in events)


def _casts_weights(event: Event) -> bool:
    """Whether the event is an autograd graph in which a parameter goes straight into a cast."""
    if not is_kind(event, Kind.GRAPH):
        return False
    nodes = event.details["nodes"]
    for node in nodes:
        is_cast = node["name"].startswith("ToCopyBackward")
        if is_cast and any("parameter" in nodes[source] for source, _ in node.get("edges", ())):
            return True
    return False


def _has_short_gradients(event: Event) -> bool:
    """Whether the event is a backward pass in which most matrices' gradients fit into 16 bits.

    A compiled graph hides its casts, but not that the gradients have few digits.
    """
    if event.kind != Kind.BACKWARD:
        return False
    gradients = event.tensors(Role.LOCAL_GRADIENT) or event.tensors(Role.GRADIENT)
    matrices = short = 0
    for gradient in gradients.values():
        if len(gradient.layout["shape"]) > 1 and gradient.norm > 0:
            matrices += 1
            mantissa, _ = math.frexp(gradient.fingerprint["max_abs"])
            if math.ldexp(mantissa, SIGNIFICANT_BITS["float16"]).is_integer():
                short += 1
    return matrices > 1 and short > matrices / 2


def _uses_tf32(rank: Rank, events: Sequence[Event]) -> bool:
    devices: list[str] = []
    for model in rank.of_kind(Kind.MODEL):
        devices += model.details["devices"]
    if not any(device.startswith("cuda") for device in devices):
        return False
    for settings in rank.of_kind(Kind.SETTINGS):
        if settings.details.get("matmul_precision") == "tf32":
            return True
        if settings.details.get("convolution_precision") == "tf32" and _has_convolution(events):
            return True
    return False


def _has_convolution(events: Sequence[Event]) -> bool:
    for event in events:
        if any(len(weight.layout["shape"]) > 2 for weight in event.tensors(Role.WEIGHT).values()):
            return True
    return False
