"""The coarsest number format that a run computes in, which decides how far rounding takes it."""

import math
import re
from collections.abc import Iterable, Iterator

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

# Significant bits. The last is what a GPU may use inside float32 products.
BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8, "tf32": 11}
_STEPS_LOOKED_AT = 3
# The last two hide what they hold.
_KINKED = re.compile(
    r"Relu|LeakyRelu|Prelu|Threshold|Hard|(Adaptive)?Max|Min|Am(ax|in)|Clamp|Abs|Topk|Sort"
    r"|Compiled|Checkpoint"
)
_READ = (Role.WEIGHT, Role.OUTPUT, Role.GRADIENT)


def precision_of(ranks: Iterable[Rank]) -> str:
    found = {dtype for rank in ranks for dtype in _formats(rank) if dtype in BITS}
    return min(sorted(found), key=BITS.__getitem__, default="float32")


def is_smooth(ranks: Iterable[Rank]) -> bool:
    """At a kink, as in ReLU or a choice of experts, the least rounding can switch a whole path."""
    graphs = [graph for rank in ranks for graph in rank.of_kind(Kind.GRAPH)[:1]]
    names = {node["name"] for graph in graphs for node in graph.details["nodes"]}
    return bool(names) and not any(_KINKED.match(name) for name in names)


def _formats(rank: Rank) -> Iterator[str | None]:
    events = [event for step in rank.steps[:_STEPS_LOOKED_AT] for event in step.events]
    is_declared = any(e.kind == Kind.FORWARD and e.details["autocast"] for e in events)
    for event in events:
        if event.kind == Kind.FORWARD and event.details["grad"]:
            yield event.details["autocast"]
        if event.kind == Kind.BACKWARD or (event.kind == Kind.FORWARD and event.details["grad"]):
            yield from (t.layout.get("dtype") for r in _READ for t in event.tensors(r).values())
        if event.kind == Kind.COLLECTIVE and event.inside(Kind.FORWARD, Kind.BACKWARD):
            yield event.details.get("dtype")
        # Accelerate and DeepSpeed enter autocast inside the forward pass, where it does not show.
        if not is_declared and (_casts_weights(event) or _has_short_gradients(event)):
            yield "float16" if rank.of_kind(Kind.SCALER) else "bfloat16"
    if _uses_tf32(rank, events):
        yield "tf32"


def _casts_weights(event: Event) -> bool:
    nodes = event.details["nodes"] if event.kind == Kind.GRAPH else []
    casts = (node for node in nodes if node["name"].startswith("ToCopyBackward"))
    sources = (nodes[edge[0]] for node in casts for edge in node.get("edges", ()))
    return any("parameter" in source for source in sources)


def _has_short_gradients(event: Event) -> bool:
    """A compiled graph hides the casts too, but not that the gradients have few digits."""
    if event.kind != Kind.BACKWARD:
        return False
    tensors = event.tensors(Role.LOCAL_GRADIENT) or event.tensors(Role.GRADIENT)
    matrices = [t for t in tensors.values() if len(t.layout["shape"]) > 1 and t.norm > 0]
    digits = [math.frexp(t.fingerprint["max_abs"])[0] * 2 ** BITS["float16"] for t in matrices]
    return len(digits) > 1 and 2 * sum(each.is_integer() for each in digits) > len(digits)


def _uses_tf32(rank: Rank, events: list[Event]) -> bool:
    devices = [device for model in rank.of_kind(Kind.MODEL) for device in model.details["devices"]]
    if not any(device.startswith("cuda") for device in devices):
        return False
    weights = (tensor for event in events for tensor in event.tensors(Role.WEIGHT).values())
    convolves = any(len(tensor.layout["shape"]) > 2 for tensor in weights)
    names = ["matmul_precision", *["convolution_precision"] * convolves]
    return any(e.details.get(name) == "tf32" for e in rank.of_kind(Kind.SETTINGS) for name in names)
