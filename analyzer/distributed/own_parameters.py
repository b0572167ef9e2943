"""Finds the trained parameters that are a rank's own: its experts, its shards or its stage.

A checkpoint must hold these for each rank, whereas one copy of a replicated parameter is enough.
"""

from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Local SGD averages its replicas at least this often, or else a short run would not show it.
_STEPS_SEARCHED_FOR_AVERAGING = 64


def trained_weights(step: Step) -> dict[TensorKey, RecordedTensor]:
    """Return the weights that a step's updates trained, as they left them."""
    weights = {}
    for update in step.updates:
        updated = update.outermost_step.tensors(Role.UPDATED_WEIGHT)
        for digest in update.applied:
            for key in digest.nonzero & updated.keys():
                weights[key] = updated[key]
    return dict(sorted(weights.items()))


def differing_weights(rank: Rank, other: Rank, step: int) -> dict[TensorKey, RecordedTensor]:
    """Return the trained weights that `other` lacks after a step, and is not declared to share."""
    if not 0 <= step < min(rank.step_count, other.step_count):
        return {}
    theirs = _hashes_in(other.steps[step], Role.UPDATED_WEIGHT)
    replicated: set[TensorKey] = set()
    for update in rank.steps[step].updates:
        for reading in update.outermost_step.readings_of(Role.UPDATED_WEIGHT):
            if other.number in reading.replicas:
                replicated |= reading.digest.keys
    differing = {}
    for key, tensor in trained_weights(rank.steps[step]).items():
        if tensor.hash not in theirs and key not in replicated:
            differing[key] = tensor
    return differing


def own_parameters(rank: Rank, other: Rank, step: int) -> dict[TensorKey, RecordedTensor]:
    """Return the weights of a joint model that `rank` trains and `other` never has.

    Replicas that are averaged now and then have none, and neither have separate trainings.
    """
    count = len(differing_weights(rank, other, step))
    if not count or not _train_one_model(rank, other, step, count):
        return {}
    return unshared_weights(rank, other, step)


def unshared_weights(rank: Rank, other: Rank, step: int) -> dict[TensorKey, RecordedTensor]:
    """Return the trained weights that `other` lacks after a step, and has not lately had either."""
    differing = differing_weights(rank, other, step)
    if not differing:
        return {}
    # Step 0 does not count, since experts may begin equal.
    first = max(1, step - _STEPS_SEARCHED_FOR_AVERAGING)
    for number in range(first, step + 2):
        theirs = _hashes_in(other.steps[number], Role.WEIGHT)
        for event in rank.steps[number].events:
            for key, value in event.hashes(Role.WEIGHT).items():
                if value in theirs:
                    differing.pop(key, None)
    return differing


def _train_one_model(rank: Rank, other: Rank, step: int, differing_count: int) -> bool:
    """Return whether the ranks share some weights, or begin apart and exchange tensors."""
    if differing_count < len(trained_weights(rank.steps[step])):
        return True
    initial = _hashes_in(rank.steps[0], Role.WEIGHT)
    if initial and initial == _hashes_in(other.steps[0], Role.WEIGHT):
        return False
    for collective in rank.steps[step].of_kind(Kind.COLLECTIVE):
        is_large = collective.details.get("elements", 0) > MAX_METRIC_ELEMENTS
        if is_large and other.number in rank.group_of(collective):
            return True
    return False


def _hashes_in(step: Step, role: Role) -> set[int]:
    hashes: set[int] = set()
    for event in step.events:
        hashes.update(event.hashes(role).values())
    return hashes
