"""Tells from its values whether an export stands for a trained model.

It does if it holds trained weights exactly as the last update left them, in any layout, or was
computed from them by folding or merging. An average or an earlier checkpoint holds none of them.
Quantising, pruning and recalibrating leave weights that are only similar, and change the output
on purpose.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import Module

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.saved.observed import ModelTensor, TrainedPart
from ranktrace._replay.subjects.saved.values import (
    has_same_elements,
    is_scaled_by_row,
    is_stored_in,
    merge_factor,
    precision_of,
    sample_of,
    share_found,
    similarity,
)

_FEWEST_ELEMENTS = 8  # of a weight whose equality cannot be chance
# Independent weights have a cosine near 0. Even weights that are rounded to 1 bit keep 0.8.
_SIMILAR = 0.5


@dataclass
class ExportOrigin:
    """Where the tensors of an export come from. The lists hold names in the trained model."""

    current: list[str] = field(default_factory=list)  # trained weights that it holds unchanged
    rearranged: list[str] = field(default_factory=list)  # those that it holds in another layout
    folded: list[str] = field(default_factory=list)  # those whose rows it has scaled
    merged: dict[str, float] = field(default_factory=dict)  # with the factor of their adapter
    lost: list[str] = field(default_factory=list)  # in whose place it has untrained values
    has_others: bool = False  # it has weights that this rank has not, such as other shards
    has_own_vectors: bool = False  # such as the statistics by which it normalises its input
    is_rounded: bool = False  # to 16 bits
    choice: str = ""  # what makes it another model on purpose, as a phrase

    @property
    def is_of_trained_model(self) -> bool:
        return bool(self.current or self.rearranged or self.folded or self.merged)


def origin_of(export: Module, part: TrainedPart, *, is_distributed: bool) -> ExportOrigin:
    """Account for each tensor of an export, and for each trained tensor of a model."""
    return _Accounting(export, part, is_distributed).origin


class Merge(NamedTuple):
    """A stored weight is a base weight plus `factor` times the product of the `adapter`."""

    adapter: tuple[ModelTensor, ModelTensor]
    factor: float


def find_merge(base: ModelTensor, stored: torch.Tensor, tensors: list[ModelTensor]) -> Merge | None:
    """An adapter is two small trained matrices near the module that has the frozen base weight."""
    # A merge with far too large a factor leaves little of the base, but more than chance does.
    if base.is_trained or base.value.dim() < 2 or similarity(base.value, stored) < _SIMILAR / 4:
        return None
    grandparent = base.owner.rpartition(".")[0]
    near = []
    for tensor in tensors:
        is_smaller = tensor.value.dim() > 1 and tensor.value.numel() <= base.value.numel()
        if tensor.is_trained and is_smaller and tensor.name.startswith(grandparent):
            near.append(tensor)
    for first, second in itertools.permutations(near, 2):
        factor = merge_factor(base.value, stored, first.value, second.value)
        if factor is not None:
            return Merge((first, second), factor)
    return None


class _Accounting:
    """Each stage takes what it explains out of `_theirs` and `_ours`."""

    def __init__(self, export: Module, part: TrainedPart, is_distributed: bool) -> None:
        self.origin = ExportOrigin()
        self._is_distributed = is_distributed
        self._all_theirs: dict[str, torch.Tensor] = {}
        named = [*export.named_parameters(remove_duplicate=False), *export.named_buffers()]
        for key, tensor in named:
            if is_dense(tensor) and tensor.is_floating_point() and tensor.numel():
                self._all_theirs[f"{part.path}.{key}" if part.path else key] = tensor.detach()
        self._theirs = dict(self._all_theirs)
        self._all_ours = part.tensors
        self._ours = list(part.tensors)
        self._match_whole_tensors()
        self._match_merged()
        self._match_folded()
        self._match_changed()
        self._match_pieces()
        self._judge_rest()

    def _note(self, names: list[str], tensor: ModelTensor) -> None:
        if tensor.is_trained and tensor.is_parameter and tensor.value.numel() >= _FEWEST_ELEMENTS:
            names.append(tensor.name)
        self._ours.remove(tensor)

    def _match_whole_tensors(self) -> None:
        for tensor in self._all_ours:
            equal, reordered = [], []
            for key, theirs in self._all_theirs.items():
                part = tensor.part_of(theirs)
                if part is not None and is_stored_in(tensor.value, part):
                    equal.append(key)
            for key, theirs in self._theirs.items() if not equal else ():
                if has_same_elements(tensor.value, theirs):
                    reordered.append(key)
            if equal or reordered:
                self._note(self.origin.current if equal else self.origin.rearranged, tensor)
            for key in equal + reordered:
                self.origin.is_rounded |= precision_of(self._all_theirs[key]).itemsize == 2
                self._theirs.pop(key, None)

    def _match_merged(self) -> None:
        for base in self._ours[:]:
            for key, theirs in list(self._theirs.items()):
                if merge := find_merge(base, theirs, self._all_ours):
                    self.origin.merged[base.name] = merge.factor
                    self.origin.is_rounded |= precision_of(theirs).itemsize == 2
                    self._ours = [t for t in self._ours if t not in (base, *merge.adapter)]
                    del self._theirs[key]
                    break

    def _match_folded(self) -> None:
        """Rows that are scaled while no layer has gone are a choice, as in a cosine classifier."""
        if len(self._all_theirs) >= len(self._all_ours):
            return
        for tensor in self._ours[:]:
            for key, theirs in list(self._theirs.items()):
                if tensor in self._ours and is_scaled_by_row(tensor.value, theirs):
                    self._note(self.origin.folded, tensor)
                    del self._theirs[key]

    def _match_changed(self) -> None:
        """Find the tensors whose place is taken by their first values, or by similar ones."""
        rewrites_vectors = bool(self.origin.folded)
        for tensor in self._ours[:]:
            if tensor.value.dim() < 2 and rewrites_vectors:
                continue
            for key, theirs in list(self._theirs.items()):
                if tensor.value.dim() < 2 and not tensor.is_named_by(key):
                    continue
                part = tensor.part_of(theirs)
                if part is not None and tensor.was_at_first(part):
                    self.origin.lost.append(tensor.name)
                elif _is_altered(tensor, theirs if part is None else part):
                    self.origin.choice = f"its {tensor.name} is only similar to the trained one"
                else:
                    continue
                self._ours.remove(tensor)
                del self._theirs[key]
                break

    def _match_pieces(self) -> None:
        """Find tensors that were joined or split."""
        ours = [tensor.value for tensor in self._ours]
        for tensor in self._ours[:]:
            if share_found(tensor.value, self._theirs.values()) == 1:
                self._note(self.origin.rearranged, tensor)
        for key, theirs in list(self._theirs.items()):
            if share_found(theirs, ours) == 1:
                self.origin.is_rounded |= precision_of(theirs).itemsize == 2
                del self._theirs[key]

    def _judge_rest(self) -> None:
        origin = self.origin
        for tensor in self._ours:
            if tensor.value.dim() < 2 and origin.folded:
                continue
            in_its_place = [
                key
                for key, theirs in self._all_theirs.items()
                if tensor.is_named_by(key) and tensor.part_of(theirs) is not None
            ]
            if in_its_place:
                origin.lost.append(tensor.name)
                self._theirs.pop(in_its_place[0], None)
            elif tensor.is_parameter and tensor.value.dim() > 1:
                origin.choice = origin.choice or f"it lacks {tensor.name}, or a part of it"
        for key, theirs in self._theirs.items():
            if theirs.dim() < 2:
                origin.has_own_vectors |= not origin.folded
            elif self._is_distributed:
                origin.has_others = True
            elif not origin.choice:
                origin.choice = f"its {key} does not come from the trained weights"


def _is_altered(tensor: ModelTensor, theirs: torch.Tensor) -> bool:
    """Return whether a tensor was made from ours by rounding, pruning or further training."""
    is_constant = len(sample_of(tensor.value).unique()) == 1
    if not is_constant and len(sample_of(theirs).unique()) == 1:  # as a new layer's zeros and ones
        return False
    if similarity(tensor.value, theirs) > _SIMILAR:
        return True
    if theirs.shape != tensor.value.shape:
        return False
    if not tensor.is_parameter:  # statistics that were measured again, or only after training
        return tensor.is_trained or is_constant
    sample = sample_of(theirs)
    return theirs.dim() > 1 and bool(((sample == 0) | (sample == sample_of(tensor.value))).all())
