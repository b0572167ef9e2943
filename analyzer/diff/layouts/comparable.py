"""Decides which tensors and steps of two runs can be compared by name, and notes what cannot."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.compare.divergence import PARAMETER, ComparisonNote, Divergence
from ranktrace._analyzer.compare.match_parameters import Renaming, match_parameters
from ranktrace._analyzer.compare.unsharded import UnshardedTensor
from ranktrace._analyzer.diff.layouts.step_view import (
    AssembledTensors,
    RunScope,
    StepView,
    with_common_names,
)
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind

_Weights = dict[str, list[UnshardedTensor]]


class ComparableTensors:
    """What two runs have in common. It remembers what it has left out, for the notes at the end."""

    def __init__(self, ours: RunScope, theirs: RunScope, sides: tuple[str, str]) -> None:
        self.ours, self.theirs = with_common_names(ours, theirs)
        self._sides = sides
        self._our_view = self.ours.view(0)
        self._their_view = self.theirs.view(0)
        self._our_weights = _first_weights(self._our_view)
        self._their_weights = _first_weights(self._their_view)
        self._has_all_ranks = ours.is_complete and theirs.is_complete
        self._undeclared_shards = _undeclared_shards(
            self._our_view, self._our_weights, self._their_weights
        ) | _undeclared_shards(self._their_view, self._their_weights, self._our_weights)
        self._left_out: set[str] = set()
        self._replicas_part_in: dict[int, int] = {}  # the first such step of side 0 and of side 1

    @property
    def step_count(self) -> int:
        """How many steps to compare.

        What follows the last step is one more, if it holds the only backward pass of a script
        without an optimizer.
        """
        count = min(self.ours.step_count, self.theirs.step_count)
        if self.ours.step_count != self.theirs.step_count:
            return count
        ranks = [*self.ours.ranks, *self.theirs.ranks]
        if all(rank.ended_well and rank.steps[-1].of_kind(Kind.BACKWARD) for rank in ranks):
            return count + 1
        return count

    def names(
        self, ours: AssembledTensors, theirs: AssembledTensors, *, absent_is_zero: bool
    ) -> list[str]:
        """Return the names under which two sets of weights or gradients can be compared.

        With `absent_is_zero`, that includes a parameter of both models that only one set has.
        """
        unusable = ours.incomplete | theirs.incomplete | self._undeclared_shards
        self._left_out |= unusable
        for side, tensors in enumerate((ours, theirs)):
            if (step := _step_of_disagreeing_replicas(tensors)) is not None:
                self._replicas_part_in.setdefault(side, step)

        shared = ours.versions.keys() & theirs.versions.keys()
        if absent_is_zero and ours.versions and theirs.versions and self._has_all_ranks:
            shared |= self._our_weights.keys() & self._their_weights.keys()
        usable = shared - unusable
        return [name for name in ours.versions | theirs.versions if name in usable]

    def unmatched_parameter(self) -> Divergence | None:
        """Return a divergence for the first parameter that one side lacks or has in another shape.

        Raises TraceError if the runs have no parameter in common.
        """
        if not self.step_count:
            return None
        ours, theirs = self._our_weights, self._their_weights
        our_shapes, their_shapes = self._our_view.shapes, self._their_view.shapes
        shared = match_parameters(our_shapes, their_shapes, Renaming.NONE).names.keys()
        whole_on_both = [name for name in ours if name in theirs]
        reshaped = [name for name in whole_on_both if our_shapes[name] != their_shapes[name]]
        reshaped = [name for name in reshaped if name not in self._undeclared_shards]
        both_have_weights = bool(our_shapes and their_shapes)
        if both_have_weights and shared <= set(reshaped):
            raise TraceError(
                f"{' and '.join(self._sides)} have no parameter of the same name and shape: "
                "they train unrelated models"
            )

        on_one_side = [name for name in ours | theirs if name not in shared]
        if self._undeclared_shards or not self._has_all_ranks or not both_have_weights:
            self._left_out.update(on_one_side)  # the other side may hold them unseen
            on_one_side = []
        unmatched = on_one_side + reshaped
        if not unmatched:
            return None
        name, step = unmatched[0], self._our_view.step
        event = (step.training_forwards or step.events)[0]
        values = (_describe_shape(ours, name), _describe_shape(theirs, name))
        return Divergence(self._our_view.rank.number, event, PARAMETER, name, values=values)

    def notes(self) -> Iterator[ComparisonNote]:
        """Say what was left out so far, and whose replicas disagree among themselves."""
        for side, step in self._replicas_part_in.items():
            yield ComparisonNote(
                f"The replicas of {self._sides[side]} disagree in step {step}. A diff of that "
                "run alone says more."
            )
        if names := sorted(self._left_out):
            yield ComparisonNote(
                f"Not compared in every respect: {counted(len(names), 'tensor')} "
                f"({some_of(names)}), since what the ranks hold of them is not known to make a "
                "whole."
            )


def _first_weights(view: StepView) -> _Weights:
    return view.weights_after.versions | view.weights_before.versions


def _describe_shape(weights: _Weights, name: str) -> str:
    return str(weights[name][0].shape) if name in weights else "absent"


def _step_of_disagreeing_replicas(tensors: AssembledTensors) -> int | None:
    for versions in tensors.versions.values():
        shard = versions[0].first_shard
        if len(versions) > 1 and shard.is_declared:
            return shard.event.step
    return None


def _undeclared_shards(view: StepView, own: _Weights, other: _Weights) -> set[str]:
    """Return the tensors that a program cuts up by hand, and stages or experts of one name."""
    rank_count = len(view.steps)
    if rank_count < 2:
        return set()
    lacks_some = bool(other.keys() - own.keys())
    names = set()
    for name in own.keys() & other.keys():
        tensor = own[name][0]
        if tensor.first_shard.is_declared:
            continue
        varies_between_ranks = len(own[name]) > 1
        is_slice = _is_even_slice(tensor.shape, other[name][0].shape, rank_count)
        if is_slice or (lacks_some and varies_between_ranks):
            names.add(name)
    return names


def _is_even_slice(part: list[int], whole: list[int], rank_count: int) -> bool:
    """Whether `part` is the shape of `whole` when one axis is split over a group of ranks."""
    if len(part) != len(whole):
        return False
    axes = [axis for axis in range(len(part)) if part[axis] != whole[axis]]
    if len(axes) != 1:
        return False
    group_sizes = [size for size in range(2, rank_count + 1) if rank_count % size == 0]
    return any(part[axes[0]] == math.ceil(whole[axes[0]] / size) for size in group_sizes)
