"""Infers which ranks hold the same parameter, where no framework declares it.

Equal weights alone prove nothing, since shards and pipeline stages often start alike. Ranks count
as replicas of a parameter if they have equal weights and also one of these:

- bit-equal gradients that are not zero;
- a broadcast of those weights;
- an all-reduce that is as large as all their gradients;
- an optimizer that also updates a model under plain DDP;
- a forward pass that joins them with ranks whose other weights differ, as experts and shards do.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS, carries_tensors
from ranktrace._analyzer.distributed.data_parallel import opening_steps
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import CollectiveEvent, Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.weight_history import is_constant
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# More than one, because some gradients start at zero, as LoRA's do.
STEPS_TO_INFER_FROM = 5
_JOINING = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")

_Tensors = dict[TensorKey, RecordedTensor]


class ReplicaGroup(NamedTuple):
    """Ranks that hold the same values for some or all parameters of a model."""

    model: str  # its shared name
    ranks: tuple[int, ...]
    inferred: frozenset[str] | None = None  # the parameters, where no framework declared them


class ReplicaEvidence(NamedTuple):
    """Ranks that have an equal record in the same step are replicas of its parameter."""

    model: str  # its shared name
    parameter: str
    weight_hash: int
    proof_hash: int  # of the gradient or the broadcast; 0 if the step's calls are the proof


_Shared = tuple[ReplicaEvidence, tuple[int, ...]]  # with the ranks that have it


class JoinedPart(NamedTuple):
    """One rank's part of a model whose forward pass spans several ranks."""

    group: tuple[int, ...]
    shapes: list[list[int]]  # of its trained weights, sorted
    weights: list[ReplicaEvidence]


@cached
def inferred_replicas(run: Run) -> dict[str, list[ReplicaGroup]]:
    """Return the replica groups of the parameters that no framework declares, by model."""
    if len(run.ranks) < 2:
        return {}
    steps: set[int] = set()
    for rank in run.ranks.values():
        steps.update(replica_evidence(rank))

    # A rank's group for a parameter is the largest one in the first step that shows any.
    groups: dict[tuple[str, str, int], tuple[int, ...]] = {}  # by model, parameter and rank
    for step in sorted(steps):
        for evidence, members in _shared_evidence(run, step):
            for member in members:
                groups.setdefault((evidence.model, evidence.parameter, member), members)

    parameters: dict[tuple[str, tuple[int, ...]], set[str]] = defaultdict(set)
    for (model, parameter, _), members in groups.items():
        parameters[model, members].add(parameter)
    replicas: dict[str, list[ReplicaGroup]] = defaultdict(list)
    for (model, members), names in parameters.items():
        replicas[model].append(ReplicaGroup(model, members, frozenset(names)))
    return replicas


def _shared_evidence(run: Run, step: int) -> list[_Shared]:
    """Return each record of a step that several ranks have, with those; the most shared first."""
    holders: dict[ReplicaEvidence, set[int]] = defaultdict(set)
    for rank in run.ranks.values():
        for evidence in replica_evidence(rank).get(step, ()):
            holders[evidence].add(rank.number)
    shared = [(each, tuple(sorted(ranks))) for each, ranks in holders.items() if len(ranks) > 1]
    if step == 0:
        shared += _equal_beside_shards(run)
    return sorted(shared, key=lambda item: len(item[1]), reverse=True)


def _equal_beside_shards(run: Run) -> list[_Shared]:
    """Return the weights that begin equal on ranks whose other weights are not.

    Shards that were seeded alike are equal too, but then all weights are. A program that gives
    each rank its own experts or slices has made the remaining weights equal on purpose.
    """
    parts_by_group: dict[tuple[int, ...], list[JoinedPart]] = defaultdict(list)
    for rank in run.ranks.values():
        if part := joined_part(rank):
            parts_by_group[part.group].append(part)
    found = []
    for group, parts in parts_by_group.items():
        if len(parts) < len(group) or any(part.shapes != parts[0].shapes for part in parts):
            continue
        if len({frozenset(each.weight_hash for each in part.weights) for part in parts}) > 1:
            common = set(parts[0].weights).intersection(*[part.weights for part in parts])
            found += [(evidence, group) for evidence in sorted(common)]
    return found


@cross_rank_summary
def joined_part(rank: Rank) -> JoinedPart | None:
    """Return a rank's trained weights, if its first forward pass exchanges activations."""
    step = rank.steps[0]
    backwards = step.of_kind(Kind.BACKWARD)
    exchanges = activation_exchanges(step)
    groups = {rank.group_of(call) for call in exchanges}
    if not backwards or len(groups) != 1:
        return None
    gradients = _undeclared(backwards[-1], Role.GRADIENT)
    weights: _Tensors = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):  # so that the first reading counts
        weights |= _undeclared(forward, Role.WEIGHT)
    evidence, shapes = [], []
    for (owner, name), weight in weights.items():
        if (owner, name) in gradients and not is_constant(weight):
            evidence.append(ReplicaEvidence(rank.shared_name(owner), name, weight.hash, 0))
            shapes.append(weight.layout["shape"])
    return JoinedPart(groups.pop(), sorted(shapes), evidence)


def activation_exchanges(step: Step) -> list[CollectiveEvent]:
    """Return the calls by which a step's training forward passes join the results of ranks."""
    calls = []
    for forward in step.training_forwards:
        for call in forward.descendants(Kind.COLLECTIVE):
            if call.subject in _JOINING and len(call.details.get("shape", ())) > 1:
                calls.append(call)
    return calls


@cross_rank_summary
def replica_evidence(rank: Rank) -> dict[int, list[ReplicaEvidence]]:
    """Return the evidence in each of a rank's first steps, by the step's number."""
    steps = opening_steps(rank, STEPS_TO_INFER_FROM)
    return {step.number: list(_evidence_in(rank, step)) for step in steps}


def _evidence_in(rank: Rank, step: Step) -> Iterator[ReplicaEvidence]:
    weights: _Tensors = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):  # so that the first reading counts
        weights |= _undeclared(forward, Role.WEIGHT)
    gradient_readings = _shared_gradient_candidates(step)
    broadcast_hashes: set[int] = set()
    for call in step.of_kind(Kind.COLLECTIVE):
        if call.subject == "broadcast":
            broadcast_hashes.update(call.column(Role.RECEIVED, "hash").values())
    proven_by_calls = _updated_beside_ddp(rank, step) | _all_reduced(rank, step)

    for key, weight in weights.items():
        owner, name = key
        model = rank.shared_name(owner)
        if key in proven_by_calls:
            yield ReplicaEvidence(model, name, weight.hash, 0)
        if weight.hash in broadcast_hashes and not is_constant(weight):
            yield ReplicaEvidence(model, name, weight.hash, weight.hash)
        for gradients in gradient_readings:
            if key in gradients and gradients[key].norm > 0:
                yield ReplicaEvidence(model, name, weight.hash, gradients[key].hash)


def _shared_gradient_candidates(step: Step) -> list[_Tensors]:
    """Return a step's readings of gradients, if the ranks can have averaged them."""
    forwards = step.of_kind(Kind.FORWARD)
    if not forwards:
        return []
    # Ranks that share at most metrics while they train, as in a sweep, may begin alike and part.
    calls = between(step.of_kind(Kind.COLLECTIVE), forwards[0].seq)
    if not any(map(carries_tensors, calls)):
        return []
    readings = [
        _undeclared(call, Role.APPLIED_GRADIENT) for call in step.of_kind(Kind.OPTIMIZER_STEP)
    ]
    backwards = step.of_kind(Kind.BACKWARD)
    if backwards:
        readings.append(_undeclared(backwards[-1], Role.GRADIENT))
    return readings


def _all_reduced(rank: Rank, step: Step) -> set[TensorKey]:
    """Return the parameters with gradients, if all ranks sum as many numbers before the update.

    That shows what the program means, even where the sum never reaches the gradients.
    """
    forwards = step.training_forwards
    backwards = step.of_kind(Kind.BACKWARD)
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
    # A few metrics may be summed along with the gradients.
    if MAX_METRIC_ELEMENTS < needed <= reduced <= needed + MAX_METRIC_ELEMENTS:
        return set(gradients)
    return set()


def _updated_beside_ddp(rank: Rank, step: Step) -> set[TensorKey]:
    """Return the parameters of other models that one optimizer updates along with a wrapped one."""
    wraps = rank.of_kind(Kind.DDP_WRAP)
    forwards = step.training_forwards
    if not forwards or any(len(wrap.details["ranks"]) < rank.world_size for wrap in wraps):
        return set()
    # A sharded head, experts and stages all exchange activations.
    for call in between(step.of_kind(Kind.COLLECTIVE), forwards[0].seq):
        if carries_tensors(call) and not _may_be_by_ddp(call):
            return set()

    wrapped = {wrap.details["model"] for wrap in wraps}
    beside: set[TensorKey] = set()
    for update in step.updates:
        keys = update.gradients("hash").keys()
        if any(owner in wrapped for owner, _ in keys):
            beside.update((owner, name) for owner, name in keys if owner not in wrapped)
    return beside


def _may_be_by_ddp(call: CollectiveEvent) -> bool:
    """Return whether a call looks like DDP's broadcast of buffers or its all-reduce of a bucket."""
    if call.subject == "broadcast":
        return True
    is_flat = len(call.details.get("shape", ())) == 1
    return call.subject == "all_reduce" and is_flat and call.inside(Kind.BACKWARD) is not None


def _undeclared(event: Event, role: Role) -> _Tensors:
    """Return an event's tensors of a role that are declared neither as replicas nor as shards."""
    tensors = {}
    for reading in event.readings_of(role):
        if reading.replicas:
            continue
        for name, tensor in reading.tensors().items():
            if "whole_shape" not in tensor.layout:
                tensors[reading.owner, name] = tensor
    return tensors
