"""Evidence that ranks hold the same parameter, where no framework says so.

Equal weights prove nothing: shards and stages often start alike. But ranks that share a likeness
have equal weights, and one of these: bit-equal gradients that are not zero, a broadcast that joined
them, an all-reduce of all gradients, or an optimizer that they share with a model under plain DDP.
"""

import math
from collections.abc import Iterator

from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS, carries_tensors
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

Likeness = tuple[str, str, int, int]  # model, name, and the hashes of the weight and the evidence


def likenesses(rank: Rank, step: Step) -> Iterator[Likeness]:
    calls = step.of_kind(Kind.COLLECTIVE)
    weights: dict[TensorKey, RecordedTensor] = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):
        weights |= _undeclared(forward, Role.WEIGHT)
    gradients = [_undeclared(e, Role.APPLIED_GRADIENT) for e in step.of_kind(Kind.OPTIMIZER_STEP)]
    gradients += [_undeclared(e, Role.GRADIENT) for e in step.of_kind(Kind.BACKWARD)[-1:]]
    # Ranks that share at most metrics while they train, as in a sweep, may begin alike and part.
    start = next((forward.seq for forward in step.of_kind(Kind.FORWARD)), math.inf)
    talks = any(call.seq > start and carries_tensors(call) for call in calls)
    broadcasts = [call for call in calls if call.subject == "broadcast"]
    broadcast = {
        each for call in broadcasts for each in call.column(Role.RECEIVED, "hash").values()
    }
    companions = _beside_ddp(rank, step) | _all_reduced(rank, step)
    for key, weight in weights.items():
        model, name = rank.shared_name(key[0]), key[1]
        if key in companions:
            yield model, name, weight.hash, 0
        if weight.hash in broadcast and not _is_constant(weight):
            yield model, name, weight.hash, weight.hash
        for gradient in (each[key] for each in gradients if key in each and talks):
            if gradient.norm > 0:
                yield model, name, weight.hash, gradient.hash


def _all_reduced(rank: Rank, step: Step) -> set[TensorKey]:
    """The parameters with gradients, if all ranks sum as many numbers just before the update.

    That shows what the program means, even where the sum never reaches the gradients.
    """
    forwards, backwards = step.training_forwards, step.of_kind(Kind.BACKWARD)
    if not forwards or not backwards or not step.updates:
        return set()
    reduced = 0
    for call in between(step.of_kind(Kind.COLLECTIVE), forwards[0].seq, step.updates[-1].call.seq):
        is_of_all = call.subject == "all_reduce" and len(rank.group_of(call)) == rank.world_size
        if is_of_all and call.seq > backwards[-1].last_seq:
            reduced += call.details.get("elements", 0)
        elif carries_tensors(call):  # shards, experts and stages exchange activations
            return set()
    gradients = _undeclared(backwards[-1], Role.GRADIENT)
    needed = sum(math.prod(tensor.layout["shape"]) for tensor in gradients.values())
    if (
        MAX_METRIC_ELEMENTS < needed <= reduced <= needed + MAX_METRIC_ELEMENTS
    ):  # a few metrics may go along
        return set(gradients)
    return set()


def _beside_ddp(rank: Rank, step: Step) -> set[TensorKey]:
    """The parameters of other models that are updated along with a wrapped one."""
    wraps = rank.of_kind(Kind.DDP_WRAP)
    wrapped = {wrap.details["model"] for wrap in wraps}
    forwards = step.training_forwards
    if not forwards or any(len(wrap.details["ranks"]) < rank.world_size for wrap in wraps):
        return set()
    # A sharded head, experts and stages all exchange activations.
    for call in step.of_kind(Kind.COLLECTIVE):
        is_bucket = call.inside(Kind.BACKWARD) and len(call.details.get("shape", ())) == 1
        is_ddps = call.subject == "broadcast" or (call.subject == "all_reduce" and is_bucket)
        if call.seq > forwards[0].seq and carries_tensors(call) and not is_ddps:
            return set()
    updated = (update.gradients("hash").keys() for update in step.updates)
    together = (keys for keys in updated if any(owner in wrapped for owner, _ in keys))
    return {key for keys in together for key in keys if key[0] not in wrapped}


def _undeclared(event: Event, role: Role) -> dict[TensorKey, RecordedTensor]:
    return {
        (reading.owner, name): tensor
        for reading in event.readings_of(role)
        if not reading.replicas
        for name, tensor in reading.tensors().items()
        if "whole_shape" not in tensor.layout
    }


def _is_constant(tensor: RecordedTensor) -> bool:
    """Like a bias of zeros, which another tensor's broadcast could match."""
    largest, count = float(tensor.fingerprint["max_abs"]), math.prod(tensor.layout["shape"])
    return math.isclose(tensor.norm, largest * math.sqrt(count)) and (
        count > 1 or largest in (0, 1)
    )
