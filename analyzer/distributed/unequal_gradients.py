"""Why replicas' gradients differ, going by the reductions that the trace does and does not show."""

from collections import Counter
from math import prod
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import REDUCING
from ranktrace._analyzer.distributed.ddp.backward_passes import DdpBackward
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Role


class GradientExplanation(NamedTuple):
    message: str
    remedy: str
    sites: list[Site]


def replay_advice(step: int) -> str:
    return (
        f"Run trace replay --step {step}: if the replay is exact the program does this, and if it "
        "is not, suspect the hardware."
    )


def explain_without_ddp(point: SyncPoint, names: list[str]) -> GradientExplanation:
    """For gradients that no DistributedDataParallel is in charge of."""
    rank, update, reading = point.first
    which = f"The gradients of {some_of(names)}"
    call = _reduction_of(point, names[0])
    if call is None:
        remedy = "All-reduce these gradients before the update."
        if rank.of_kind(Kind.DDP_WRAP):
            remedy = (
                "DDP averages only the module that it wraps. Move them into it, or wrap theirs."
            )
        message = f"These ranks hold the same {some_of(names)}, but apply different gradients."
        return GradientExplanation(message, remedy, [])
    sites = site(call, "reduces them")
    if call.seq > update.position(point.role):
        message = f"{which} are reduced only after the update has applied them."
        return GradientExplanation(
            message, "Move this call between backward and the update.", sites
        )
    if (group := rank.group_of(call)) and not set(point.ranks) <= set(group):
        message = (
            f"{which} are reduced over {span_of_ranks(group)} only, and other ranks hold them."
        )
        return GradientExplanation(message, "Give this call the group of all replicas.", sites)
    if call.subject != "all_reduce":
        message = f"{which} go through a {call.subject}, which gives no two ranks the same result."
        return GradientExplanation(message, "Use all_reduce in its place.", sites)
    backward, key = (
        rank.steps[update.step].last_before(call, Kind.BACKWARD),
        (reading.owner, names[0]),
    )
    local = backward.hashes(Role.GRADIENT).get(key) if backward else None
    if local == update.hashes(point.role).get(key) and not call.inside(Kind.BACKWARD):
        message = f"{which} are all-reduced in a copy, and the update applies each rank's own."
        return GradientExplanation(
            message, "Copy the result back into each parameter's grad.", sites
        )
    return GradientExplanation(
        f"{which} are all-reduced, but differ at the update. The trace does not show why.",
        "See that the result reaches each parameter's grad, and is then changed only by values "
        f"that all ranks share. {replay_advice(point.step)}",
        sites,
    )


def _reduction_of(point: SyncPoint, name: str) -> Event | None:
    """A call between this step's backward and the next that can have carried this gradient."""
    rank, update, reading = point.first
    backwards = rank.steps[update.step].of_kind(Kind.BACKWARD)
    tensors = update.tensors(point.role, reading.owner)
    if not backwards or (reading.owner, name) not in tensors:
        return None
    following = between(rank.of_kind(Kind.BACKWARD), update.last_seq)
    end = following[0].seq if following else float("inf")
    shapes = Counter(tuple(tensor.layout["shape"]) for tensor in tensors.values())
    shape = tuple(tensors[reading.owner, name].layout["shape"])
    local = backwards[-1].hashes(Role.GRADIENT).get((reading.owner, name))
    alike, flat = [], []
    for call in between(rank.of_kind(Kind.COLLECTIVE), backwards[0].seq, end):
        if call.subject not in REDUCING or call.inside(Kind.FORWARD):
            continue
        sent = tuple(call.details.get("shape", ()))
        if call.inside(Kind.BACKWARD):
            # A framework's buckets hold only what it has declared to be replicas.
            is_ours = bool(reading.replicas) and rank.group_of(call) == reading.replicas
            if is_ours and call.subject == "all_reduce" and len(sent) == 1:
                flat.append(call)
        elif local is not None and local in call.hashes(Role.SENT).values():
            return call
        elif sent == shape:
            alike.append(call)
        elif len(sent) == 1 or call.details.get("elements", 0) > prod(sent):
            flat.append(call)
    # It was scaled or packed before it was sent. Then there must be room for all that are like it.
    if prod(shape) > 1 and len(alike) >= shapes[shape]:
        return alike[0]
    needed = sum(count * prod(each) for each, count in shapes.items())
    if sum(call.details.get("elements", 0) for call in flat) >= needed:
        return max(flat, key=lambda call: call.details.get("elements", 0), default=None)
    return None


def explain_under_ddp(rank: Rank, last: DdpBackward, names: list[str]) -> GradientExplanation:
    """For a backward that DDP was asked to synchronise, and that left the gradients unequal."""
    message = f"Backward did not average the gradients of {some_of(names)}"
    backwards = rank.of_kind(Kind.BACKWARD)
    start = last.wrapper_calls[-1].seq if last.wrapper_calls else last.backward.seq
    earlier = between(backwards, start, last.backward.seq)
    if not last.all_reduces and any(any(e.descendants(Kind.COLLECTIVE)) for e in earlier):
        return GradientExplanation(
            f"{message}: DDP averages only in the first backward after a forward pass.",
            "Add up the losses and call backward once, or give each its own forward pass.",
            [],
        )
    model = last.wrap.details["model"]
    converts = between(rank.of_kind(Kind.CONVERT), last.wrap.seq, last.backward.seq)
    convert = next((each for each in converts if _is_of(each, model)), None)
    unused = _unused(rank, last)
    # A reducer that waits for an unused parameter makes the next forward pass raise an error.
    went_on = any(
        call.subject == last.wrap.subject and (call.inside(Kind.FORWARD) or call).succeeded
        for call in between(rank.of_kind(Kind.DDP_FORWARD), last.backward.seq)[:4]
    )
    may_wait = bool(unused) and not went_on and not last.wrap.details["find_unused_parameters"]
    if not last.all_reduces and (convert or not may_wait):
        return GradientExplanation(
            f"{message}: DDP's reducer has lost these parameters, as it does when their dtype or "
            "device changes after the wrap.",
            "Convert and move the model before wrapping it, or wrap it again afterwards.",
            site(convert, "converts them"),
        )
    if may_wait:
        return GradientExplanation(
            f"{message}: DDP still waits for {some_of(unused)}, which got no gradient.",
            "Use every trainable parameter inside the wrapper's forward pass and in the loss, "
            "or pass find_unused_parameters=True.",
            [],
        )
    return GradientExplanation(
        f"DDP all-reduced the gradients of {some_of(names)}, but they differ after backward. The "
        "trace does not show why.",
        f"Look for a hook that changes gradients. {replay_advice(last.backward.step)}",
        [],
    )


def _is_of(convert: Event, model: str) -> bool:
    """A conversion of the wrapper names no model."""
    return convert.subject == model or convert.details["class"] == "DistributedDataParallel"


def _unused(rank: Rank, last: DdpBackward) -> list[str]:
    """The wrapped model's trainable parameters to which this backward added nothing."""
    model = last.wrap.details["model"]
    frozen = set()
    for event in rank.of_kind(Kind.MODEL):
        if event.subject == model:
            frozen.update(event.details["frozen"])
    before = last.backward.hashes(Role.CARRIED_GRADIENT)
    after = last.backward.hashes(Role.LOCAL_GRADIENT)
    weights = last.forwards[0].hashes(Role.WEIGHT) if last.forwards else {}
    idle = [key for key in weights if key[0] == model and after.get(key) == before.get(key)]
    return [name for _, name in idle if name not in frozen]
