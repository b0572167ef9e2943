"""Measures whether predictions read targets that are copies of elements of their input.

An autoencoder does so on purpose. What tells a leak from that is which elements are targets.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import (
    PredictionAnalysis,
    any_of,
    indices_reached,
    only,
)
from ranktrace._replay.subjects.predictions.copies import CopiedTargets, find_copies
from ranktrace._replay.subjects.predictions.crossing import Crossing
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.lineage import (
    STATISTICS,
    Lineage,
    descendants,
    is_convolution,
    is_drawn_from_normal,
)

_PROBES = 3  # a ReLU or a dropout can cut the path of one
# If at most this share of an input is targets, those are labels. A larger part is reconstructed,
# and the rest is a condition.
_MAX_LABEL_SHARE = 0.5
MIN_UNSCORED_SHARE = 0.2  # of the real elements, for a loss to be one on masked parts
_MIN_LENGTH = 4  # of a sequence in which reading only the past can be recognised


class LeakKind(enum.Enum):
    """How targets come to be read."""

    LATER_STEP = enum.auto()  # they are later steps of an input that has a prediction at each step
    OVERLAP = enum.auto()  # the first targets are the last steps of the input
    LABEL = enum.auto()  # they are a few of its features
    NOT_MASKED = enum.auto()  # they are a part of it that a mask should hide
    NOT_SHIFTED = enum.auto()  # they are all of it, and a causal model can copy them


class ValueLeak(NamedTuple):
    """A prediction that was measured to read its target."""

    kind: LeakKind
    copies: CopiedTargets
    sample: int
    element: tuple[int, ...]  # of the input's sample, that is the target
    crossing: Crossing | None


def find_leaks(backward: TapedBackward) -> Iterator[ValueLeak]:
    """Yield at most one leak for each input and prediction."""
    analysis = backward.shared(PredictionAnalysis)
    for given in analysis.inputs:
        found = []
        for prediction in analysis.all_predictions:
            if given in prediction.inputs:
                found.append(find_copies(prediction, given, analysis.batch_axes[given].axis))
        all_copies = [each for each in found if each is not None and each.copied_rows.any()]
        for copies in all_copies:
            kind = _kind_of(copies, all_copies)
            is_probed = copies.prediction in analysis.predictions
            if kind is None or not is_probed or gets_noise(backward, analysis.lineage, given):
                continue
            if leak := _measure(backward, copies, kind):
                yield leak


def _kind_of(copies: CopiedTargets, all_copies: list[CopiedTargets]) -> LeakKind | None:
    """Several heads may each reconstruct a part of the input, so all their targets count."""
    are_targets = torch.stack([each.copied_elements for each in all_copies]).any(0)
    if are_targets[copies.varies].all():
        return _kind_of_reconstruction(copies, all_copies)
    elements = copies.copied_elements
    is_copy = copies.sources[0] >= 0
    time_axis = _axis_of_suffix(elements, copies.varies)
    if not is_copy.all():
        if time_axis is None or not _is_prefix(is_copy):
            return None  # such as the part of a state that stays as it is
        has_steps = is_copy.shape[time_axis : time_axis + 1] == elements.shape[time_axis:][:1]
        is_most = 2 * elements.sum() > elements.numel()
        return LeakKind.LATER_STEP if has_steps and is_most else LeakKind.OVERLAP
    if time_axis == 0 and elements.dim() == 2:  # the model is given the whole window
        return LeakKind.LATER_STEP
    if are_targets.sum() <= _MAX_LABEL_SHARE * are_targets.numel():
        return LeakKind.LABEL
    return None


def _kind_of_reconstruction(
    copies: CopiedTargets, all_copies: list[CopiedTargets]
) -> LeakKind | None:
    prediction = copies.prediction
    if prediction.targets is None or len(all_copies) > 1 or copies.rows.dim() == 1:
        return None
    scored = prediction.scored[copies.rows].flatten(1)
    # To leave out whole samples, or the same elements of each, is to choose what to reconstruct.
    is_hidden = ~scored & scored.any(1, keepdim=True) & scored.any(0, keepdim=True)
    unscored = prediction.targets[copies.rows].flatten(1)[is_hidden]
    # What is padded or missing has one value.
    varied = unscored[unscored != unscored.mode().values] if len(unscored) else unscored
    if len(varied) >= MIN_UNSCORED_SHARE * len(prediction.targets):
        return LeakKind.NOT_MASKED
    return LeakKind.NOT_SHIFTED


def _axis_of_suffix(mask: torch.Tensor, known: torch.Tensor) -> int | None:
    """Return the axis along which a mask is the last indices, for some or all of the others."""
    for axis, size in enumerate(mask.shape):
        indices = indices_reached(mask, axis)
        expected = mask.any(axis, keepdim=True).expand_as(mask).clone()
        expected.narrow(axis, 0, indices[0]).fill_(False)
        if indices[0] > 0 and indices[-1] == size - 1 and torch.equal(expected & known, mask):
            return axis
    return None


def _is_prefix(mask: torch.Tensor) -> bool:
    for axis, size in enumerate(mask.shape):
        indices = indices_reached(mask, axis)
        if indices and indices[0] == 0 and len(indices) == indices[-1] + 1 < size:
            return True
    return False


def gets_noise(backward: TapedBackward, lineage: Lineage, given: ModelInput) -> bool:
    """Return whether the model adds noise to an input or to its code, as denoisers and VAEs do."""
    ops = [op for op in backward.ops if not lineage.is_in_loss(op)]
    derived = descendants(ops, [read.value for read in given.reads])
    for op in ops:
        values = [read.value for read in op.reads if read.numel > 1]
        others = [value for value in values if value not in derived and not value.weight]
        if not derived.isdisjoint(values) and any(map(is_drawn_from_normal, others)):
            return True
    return False


class _WithoutStatistics:
    """A `GradientWatcher` that takes the means and variances of an input for constants."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage

    def at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> None:
        return None

    def at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> torch.Tensor | None:
        is_statistic = op.name in STATISTICS or op.name.endswith("_norm")
        if is_statistic and read.value not in self._lineage.from_weights:
            return torch.zeros_like(gradient)
        return None


def _measure(backward: TapedBackward, copies: CopiedTargets, kind: LeakKind) -> ValueLeak | None:
    analysis = backward.shared(PredictionAnalysis)
    prediction, given = copies.prediction, copies.input
    batch_axis = analysis.batch_axes[given].axis
    # Masked series are commonly standardised before they are masked.
    watcher = _WithoutStatistics(analysis.lineage) if kind is LeakKind.NOT_MASKED else None
    candidates = copies.copied_rows & analysis.rows_at_real_positions(prediction)[copies.rows]
    if kind is LeakKind.NOT_SHIFTED:
        candidates = candidates & _in_the_middle(copies)
    for _ in range(_PROBES if candidates.any() else 0):
        at = any_of(candidates.flatten())
        sample = at // candidates[0].numel()
        row = only(int(copies.rows.flatten()[at]), prediction.scored)
        indices = torch.unravel_index(copies.sources.flatten()[at], copies.varies.shape)
        element = tuple(int(index) for index in indices)
        influence = analysis.influences(prediction, row, watcher)[given]
        reads = significant(influence).movedim(batch_axis, 0)[sample]
        if not reads[element]:
            continue
        if kind is LeakKind.NOT_SHIFTED and not _can_copy_causally(analysis, reads, element):
            return None
        crossing = None
        if kind is LeakKind.LATER_STEP:
            axis = _axis_of_suffix(copies.copied_elements, copies.varies) or 0
            later = torch.arange(reads.shape[axis]) >= element[axis]
            forbidden = later.expand(len(candidates), -1)
            crossing = analysis.find_crossing(prediction, row, sample, forbidden)
        return ValueLeak(kind, copies, sample, element, crossing)
    return None


def _in_the_middle(copies: CopiedTargets) -> torch.Tensor:
    """Return the targets that are not at either end of an axis that may be time."""
    indices = torch.unravel_index(copies.sources.clamp(min=0), copies.varies.shape)
    inner = torch.ones_like(copies.sources, dtype=torch.bool)
    for index, size in zip(indices, copies.varies.shape, strict=True):
        if size >= _MIN_LENGTH:
            inner &= (index > 0) & (index < size - 1)
    return inner


def _can_copy_causally(
    analysis: PredictionAnalysis, reads: torch.Tensor, element: tuple[int, ...]
) -> bool:
    """Return whether a prediction reads the past and no future, through no narrower layer."""
    for axis, size in enumerate(reads.shape):
        indices = indices_reached(reads, axis)
        if size >= _MIN_LENGTH and indices[0] < element[axis] == indices[-1] < size - 1:
            features = min(reads.shape[:axis] + reads.shape[axis + 1 :], default=1)
            return not any(_is_narrower(op, features) for op in analysis.lineage.layers)
    return False


def _is_narrower(layer: TapeOp, features: int) -> bool:
    output = layer.outputs[0]
    if output is None:
        return False
    if is_convolution(layer):
        return max(layer.arguments["stride"]) > 1 or output.shape[1] < features
    return output.shape[-1] < features
