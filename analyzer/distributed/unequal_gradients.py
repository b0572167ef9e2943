"""Explains why replicas' gradients differ, going by the reductions that the trace shows.

The rule `gradients-differ` uses this for the cases that no more specific rule covers.
"""

import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import REDUCING
from ranktrace._analyzer.distributed.ddp.backward_passes import DdpBackward
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift
from ranktrace._analyzer.distributed.replicas.inference import activation_exchanges
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.events import CollectiveEvent, Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Role

# How many later DDP forward passes are searched for one of the same wrapper.
_FORWARDS_TO_LOOK_AHEAD = 4


class GradientExplanation(NamedTuple):
    """The parts of a finding about unequal gradients."""

    message: str
    remedy: str
    sites: list[Site]


def replay_advice(step: int) -> str:
    """Return the advice for a difference whose cause the trace does not show."""
    return (
        f"Run trace replay --step {step}: if the replay is exact the program does this, and if it "
        "is not, suspect the hardware."
    )


def explain_partial_averaging(drift: ReplicaDrift) -> GradientExplanation | None:
    """Explain replicas that train locally, and then make only some of their weights equal again."""
    points = [point for point in drift.unexplained if point.is_of_weights]
    for before, after in pairwise(points):
        apart = list(after.difference.tensors)
        rank, event, _ = after.first
        equal = after.tensors(rank.number).keys() - apart
        joined = [name for name in before.difference.tensors if name in equal]
        if not joined or before.ranks != after.ranks:
            continue
        start, end = before.first.event.seq, event.position(after.role)
        calls = between(rank.of_kind(Kind.COLLECTIVE), start, end)
        if any(map(_elements, calls)):
            return GradientExplanation(
                f"These ranks train locally and then make {some_of(joined)} equal again, but not "
                f"{some_of(apart)}. That is right if each rank is to keep its own.",
                "If all ranks are to train one model, average these weights too.",
                site(max(calls, key=_elements), "makes the others equal"),
            )
    return None


def explain_without_ddp(point: SyncPoint, names: list[str]) -> GradientExplanation:
    """Explain unequal gradients that no DistributedDataParallel is in charge of."""
    rank, update, _ = point.first
    call = _reduction_of(point, names[0])
    if call is None:
        remedy = "All-reduce these gradients before the update."
        if rank.of_kind(Kind.DDP_WRAP):
            remedy = (
                "DDP averages only the module that it wraps. Move them into it, or wrap theirs."
            )
        sites = []
        if exchanges := activation_exchanges(rank.steps[update.step]):
            remedy += (
                " Or, if they come before a part that is split over the ranks, sum the gradient of "
                "that part's input in backward."
            )
            sites = site(exchanges[0], "joins the parts")
        message = f"These ranks hold the same {some_of(names)}, but apply different gradients."
        return GradientExplanation(message, remedy, sites)

    which = f"The gradients of {some_of(names)}"
    group = rank.group_of(call)
    if call.seq > update.position(point.role):
        message = f"{which} are reduced only after the update has applied them."
        remedy = "Move this call between backward and the update."
    elif group and not set(point.ranks) <= set(group):
        message = (
            f"{which} are reduced over {span_of_ranks(group)} only, and other ranks hold them."
        )
        remedy = "Give this call the group of all replicas."
    elif call.subject != "all_reduce":
        message = f"{which} go through a {call.subject}, which gives no two ranks the same result."
        remedy = "Use all_reduce in its place."
    elif _reduces_a_copy(call, point, names[0]):
        message = f"{which} are all-reduced in a copy, and the update applies each rank's own."
        remedy = "Copy the result back into each parameter's grad."
    else:
        message = f"{which} are all-reduced, but differ at the update. The trace does not show why."
        remedy = (
            "See that the result reaches each parameter's grad, and is then changed only by values "
            f"that all ranks share. {replay_advice(point.step)}"
        )
    return GradientExplanation(message, remedy, site(call, "reduces them"))


def _reduces_a_copy(call: CollectiveEvent, point: SyncPoint, name: str) -> bool:
    """Return whether the update applies the very gradient that backward left before `call`."""
    rank, update, reading = point.first
    key = (reading.owner, name)
    backward = rank.steps[update.step].last_before(call, Kind.BACKWARD)
    local_hash = backward.hashes(Role.GRADIENT).get(key) if backward else None
    return local_hash == update.hashes(point.role).get(key) and not call.inside(Kind.BACKWARD)


def _reduction_of(point: SyncPoint, name: str) -> CollectiveEvent | None:
    """Return a call between this step's backward and the next that can have carried a gradient."""
    rank, update, reading = point.first
    key = (reading.owner, name)
    backwards = rank.steps[update.step].of_kind(Kind.BACKWARD)
    tensors = update.tensors(point.role, reading.owner)
    if not backwards or key not in tensors:
        return None
    later_backwards = between(rank.of_kind(Kind.BACKWARD), update.last_seq)
    end = later_backwards[0].seq if later_backwards else math.inf
    shape = tuple(tensors[key].layout["shape"])
    local_hash = backwards[-1].hashes(Role.GRADIENT).get(key)

    same_shape = []
    flat_buffers = []
    for call in between(rank.of_kind(Kind.COLLECTIVE), backwards[0].seq, end):
        if call.subject not in REDUCING or call.inside(Kind.FORWARD):
            continue
        sent_shape = tuple(call.details.get("shape", ()))
        if call.inside(Kind.BACKWARD):
            # A framework's buckets hold only what it has declared to be replicas.
            is_among_replicas = bool(reading.replicas) and rank.group_of(call) == reading.replicas
            if is_among_replicas and call.subject == "all_reduce" and len(sent_shape) == 1:
                flat_buffers.append(call)
        elif local_hash is not None and local_hash in call.hashes(Role.SENT).values():
            return call
        elif sent_shape == shape:
            same_shape.append(call)
        elif len(sent_shape) == 1 or _elements(call) > math.prod(sent_shape):
            flat_buffers.append(call)

    # No call sent the gradient as it was, so it may have been scaled or packed first. That is
    # plausible only if the calls have room for all gradients of its shape, or for all gradients.
    shapes = Counter(tuple(tensor.layout["shape"]) for tensor in tensors.values())
    if math.prod(shape) > 1 and len(same_shape) >= shapes[shape]:
        return same_shape[0]
    needed = sum(count * math.prod(each) for each, count in shapes.items())
    if sum(map(_elements, flat_buffers)) >= needed:
        return max(flat_buffers, key=_elements, default=None)
    return None


def _elements(call: CollectiveEvent) -> int:
    return call.details.get("elements", 0)


def explain_under_ddp(rank: Rank, last: DdpBackward, names: list[str]) -> GradientExplanation:
    """Explain a backward pass that DDP was to synchronise, and that left the gradients unequal."""
    not_averaged = f"Backward did not average the gradients of {some_of(names)}"
    if not last.all_reduces and _follows_averaged_backward(rank, last):
        return GradientExplanation(
            f"{not_averaged}: DDP averages only in the first backward after a forward pass.",
            "Add up the losses and call backward once, or give each its own forward pass.",
            [],
        )

    conversion = _conversion_after_wrap(rank, last)
    unused = _unused_parameters(rank, last)
    # A reducer that waits for an unused parameter makes the next forward pass raise an error.
    may_wait = (
        bool(unused)
        and not _has_later_forward(rank, last)
        and not last.wrap.details["find_unused_parameters"]
    )
    if not last.all_reduces and (conversion or not may_wait):
        return GradientExplanation(
            f"{not_averaged}: DDP's reducer has lost these parameters, as it does when their dtype "
            "or device changes after the wrap.",
            "Convert and move the model before wrapping it, or wrap it again afterwards.",
            site(conversion, "converts them"),
        )
    if may_wait:
        return GradientExplanation(
            f"{not_averaged}: DDP still waits for {some_of(unused)}, which got no gradient.",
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


def _follows_averaged_backward(rank: Rank, last: DdpBackward) -> bool:
    """Return whether an earlier backward through the same forward pass ran collectives."""
    if not last.wrapper_calls:
        return False
    earlier = between(rank.of_kind(Kind.BACKWARD), last.wrapper_calls[-1].seq, last.backward.seq)
    return any(any(backward.descendants(Kind.COLLECTIVE)) for backward in earlier)


def _conversion_after_wrap(rank: Rank, last: DdpBackward) -> Event | None:
    """Return the first call that changed the dtype or device of the model once it was wrapped."""
    for conversion in between(rank.of_kind(Kind.CONVERT), last.wrap.seq, last.backward.seq):
        if conversion.subject == last.model:
            return conversion
        if conversion.details["class"] == "DistributedDataParallel":  # that names no model
            return conversion
    return None


def _has_later_forward(rank: Rank, last: DdpBackward) -> bool:
    """Return whether a forward pass of the same wrapper succeeded soon after the backward."""
    later = between(rank.of_kind(Kind.DDP_FORWARD), last.backward.seq)
    for call in later[:_FORWARDS_TO_LOOK_AHEAD]:
        outermost = call.inside(Kind.FORWARD) or call
        if call.subject == last.wrap.subject and outermost.succeeded:
            return True
    return False


def _unused_parameters(rank: Rank, last: DdpBackward) -> list[str]:
    """Return the wrapped model's trainable parameters to which the backward added nothing."""
    if not last.forwards:
        return []
    frozen = set()
    for declaration in rank.of_kind(Kind.MODEL):
        if declaration.subject == last.model:
            frozen.update(declaration.details["frozen"])
    before = last.backward.hashes(Role.CARRIED_GRADIENT)
    after = last.backward.hashes(Role.LOCAL_GRADIENT)
    unused = []
    for key in last.forwards[0].hashes(Role.WEIGHT):
        owner, name = key
        if owner == last.model and name not in frozen and after.get(key) == before.get(key):
            unused.append(name)
    return unused
