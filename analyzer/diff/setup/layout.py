"""Tells whether two runs divide their work differently between ranks and micro-batches.

If they do, their calls have no counterparts and their sums are rounded differently, so a diff
compares them by name and with a tolerance.
"""

from typing import NamedTuple

from ranktrace._analyzer.compare.unsharded import UnshardedTensor
from ranktrace._analyzer.diff.layouts.global_batch import batch_input, batch_mismatch, global_batch
from ranktrace._analyzer.diff.layouts.step_view import (
    AssembledTensors,
    RunScope,
    StepView,
    with_common_names,
)
from ranktrace._tracer.format.vocabulary import Kind


class MicroBatches(NamedTuple):
    """How the lowest rank splits the data of one step."""

    number: int
    input_shape: list[int] | None  # of the first


def micro_batches(view: StepView) -> MicroBatches:
    """Return the number of a step's backward passes, and the shape of its first input."""
    forwards = view.step.training_forwards
    first_input = batch_input(forwards[0]) if forwards else None
    shape = first_input.layout["shape"] if first_input else None
    return MicroBatches(len(view.step.of_kind(Kind.BACKWARD)), shape)


def why_layouts_differ(ours: RunScope, theirs: RunScope) -> str:
    """Return in words how the layouts differ, or "" if each rank does what its namesake does."""
    if ours.is_one_rank:
        return ""
    if ours.world_size != theirs.world_size:
        return "the numbers of ranks differ"
    on_both = {rank.number for rank in ours.ranks} & {rank.number for rank in theirs.ranks}
    if not on_both:
        return ""
    ours, theirs = with_common_names(ours, theirs)
    a, b = _first_step_of_rank(ours, min(on_both)), _first_step_of_rank(theirs, min(on_both))
    if _are_spread_differently(a.weights_before, b.weights_before) or _are_spread_differently(
        a.gradients, b.gradients
    ):
        return "the parameters are spread differently"

    our_split, their_split = micro_batches(a), micro_batches(b)
    both_train = our_split.number > 0 and their_split.number > 0
    has_other_number = our_split.number != their_split.number
    if both_train and has_other_number and our_split.input_shape != their_split.input_shape:
        return "the batch is split differently"
    return ""


def _first_step_of_rank(scope: RunScope, number: int) -> StepView:
    return scope._replace(ranks=[scope.rank(number)], is_one_rank=True).view(0)


def _are_spread_differently(ours: AssembledTensors, theirs: AssembledTensors) -> bool:
    a, b = ours.first_versions(), theirs.first_versions()
    return any(_placement(a[name]) != _placement(b[name]) for name in a.keys() & b.keys())


def _placement(tensor: UnshardedTensor) -> object:
    """Return which ranks hold a rank's tensor too, and which part of the whole it is."""
    shard = tensor.first_shard
    position = None if shard.shape == shard.whole_shape else shard.position
    return shard.reading.replicas, position


def deals_samples_differently(ours: RunScope, theirs: RunScope) -> bool:
    """Whether the same first global batch is given out in other shares, or in another order."""
    if ours.is_one_rank:
        return False
    a, b = global_batch(ours.view(0)), global_batch(theirs.view(0))
    if not a or not b:
        return False
    has_same_shares = [tensor.hash for tensor in a.inputs] == [tensor.hash for tensor in b.inputs]
    return not has_same_shares and batch_mismatch(a, b, limit=0.0) is None


def describe_parameter_layout(view: StepView) -> str:
    """Say how a run holds its parameters, such as `replicated` or `4 of 6 sharded`."""
    weights = view.weights_before
    shards = [tensor.first_shard for tensor in weights.first_versions().values()]
    sharded = sum(shard.is_sharded for shard in shards) + len(weights.incomplete)
    if sharded:
        return f"{sharded} of {len(shards) + len(weights.incomplete)} sharded"
    if any(
        gradient.first_shard.is_sharded for gradient in view.gradients.first_versions().values()
    ):
        return "replicated, with sharded gradients"
    return "replicated" if any(shard.reading.replicas for shard in shards) else "whole"
