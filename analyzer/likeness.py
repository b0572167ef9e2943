"""Evidence that ranks hold the same parameter, where no framework says so.

Equal weights prove nothing: shards and stages often start alike. But ranks that share a signature
have equal weights, and either bit-equal gradients that are not zero or a broadcast that joined
them.
"""

import math
from collections.abc import Iterator

from tracer.format.reader import Key, Tensor
from tracer.format.vocabulary import Kind, Role

from .events import Event
from .rank import Rank

Signature = tuple[str, str, int, int]  # model, name, and the hashes of the weight and the evidence


def signatures(rank: Rank, number: int) -> Iterator[Signature]:
    if number > rank.step_count:
        return
    step = rank.steps[number]
    calls = step.of_kind(Kind.COLLECTIVE)
    weights: dict[Key, Tensor] = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):
        weights |= _undeclared(forward, Role.WEIGHT)
    gradients = [_undeclared(e, Role.APPLIED_GRADIENT) for e in step.of_kind(Kind.OPTIMIZER_STEP)]
    gradients += [_undeclared(e, Role.GRADIENT) for e in step.of_kind(Kind.BACKWARD)[-1:]]
    # Ranks that never talk while they train, as in a sweep, may begin alike and then part.
    talks = any(
        call.seq > forward.seq for forward in step.of_kind(Kind.FORWARD)[:1] for call in calls
    )
    broadcasts = [call for call in calls if call.subject == "broadcast"]
    broadcast = {
        each for call in broadcasts for each in call.column(Role.RECEIVED, "hash").values()
    }
    for key, weight in weights.items():
        model, name = rank.shared_name(key[0]), key[1]
        if weight.hash in broadcast and not _is_constant(weight):
            yield model, name, weight.hash, weight.hash
        for gradient in (each[key] for each in gradients if key in each and talks):
            if gradient.norm > 0:
                yield model, name, weight.hash, gradient.hash


def _undeclared(event: Event, role: Role) -> dict[Key, Tensor]:
    return {
        (reading.owner, name): tensor
        for reading in event.read_as(role)
        if not reading.replicas
        for name, tensor in reading.tensors().items()
        if "whole_shape" not in tensor.layout
    }


def _is_constant(tensor: Tensor) -> bool:
    """Like a bias of zeros, which another tensor's broadcast could match."""
    largest, count = float(tensor.fingerprint["max_abs"]), math.prod(tensor.layout["shape"])
    return math.isclose(tensor.norm, largest * math.sqrt(count)) and (
        count > 1 or largest in (0, 1)
    )
