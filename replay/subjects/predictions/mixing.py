"""Finds the op at which one sample's prediction reads other samples, unless that is deliberate.

The gradient of one prediction is followed backwards. Where it spreads over the batch on purpose it
is stopped, so that a mistake in an earlier layer still shows.
"""

import math

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ViewOp
from ranktrace._replay.subjects.predictions.crossing import Crossing, applies_softmax
from ranktrace._replay.subjects.predictions.grids import is_pointwise
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.lineage import (
    MATRIX_PRODUCTS,
    SOFTMAXES,
    STATISTICS,
    Lineage,
    is_attention,
)

# Parts of the names of ops that are told which elements to take: for mixup, graphs and experts.
_CHOOSING_OPS = (
    "index",
    "gather",
    "scatter",
    "roll",
    "flip",
    "take",
    "sparse",
    "spmm",
    "embedding",
)
_NORMALISING_OPS = (*SOFTMAXES, "linalg_vector_norm", "norm")


def is_normalising(op: TapeOp) -> bool:
    """Return whether an op is a softmax or a norm, whose axis is easily mistaken."""
    return op.name in _NORMALISING_OPS


class SampleWatcher:
    """A `GradientWatcher` for one prediction of a batch of `samples`."""

    def __init__(self, samples: int, lineage: Lineage, readers: dict[Value, list[TapeOp]]) -> None:
        self.crossing: Crossing | None = None
        self.statistic: Crossing | None = (
            None  # a mean or the like over the batch, within the model
        )
        self.attention: Crossing | None = None  # between whole samples, which may be meant
        self._samples = samples
        self._lineage = lineage
        self._readers = readers
        self._spread: set[TapeOp] = set()  # whose results get a gradient in several samples
        self._read_widely: set[Value] = set()
        self._read_narrowly: dict[Value, list[Crossing]] = {}
        self._moved_batch: Crossing | None = None  # a view that puts the batch on another axis

    def at_operand(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> torch.Tensor | None:
        """Note an op that reads several samples, and stop the gradient if it means to."""
        if not gradient.any():
            return None
        repeated = [axis for axis, stride in enumerate(read.strides) if stride == 0]
        axes = self._axes_spread_along(gradient.abs().sum(repeated, True) if repeated else gradient)
        if self._compares_pairs(op) and axes != []:
            return torch.zeros_like(gradient)
        if not axes:
            self._read_narrowly.setdefault(read.value, []).append(Crossing(op, read))
            for view in filter(self._moves_batch, read.views):
                self._moved_batch = self._moved_batch or Crossing(op, read, view)
            return None
        is_paired = any(read.shape[axis] == self._samples for axis in repeated)
        if is_paired or self._is_deliberate(op, read, axes):
            return torch.zeros_like(gradient)
        self._read_widely.add(read.value)
        if op not in self._spread and self.crossing is None:
            self.crossing = Crossing(op, read)
        return None

    def at_output(self, op: TapeOp, read: Read, gradient: torch.Tensor) -> torch.Tensor | None:
        """Note a result that spreads although no reader shows it: they see it in another shape."""
        if not self._axes_spread_along(gradient):
            return None
        readers = self._read_narrowly.get(read.value)
        if self.crossing is None and readers and read.value not in self._read_widely:
            if any(map(self._picks_samples, readers)):
                return torch.zeros_like(gradient)
            self.crossing = self._moved_batch or _with_its_reshape(readers)
        self._spread.add(op)
        return None

    def _picks_samples(self, reader: Crossing) -> bool:
        is_slice_in_loss = self._lineage.is_in_loss(reader.op) and not reader.operand.covers_value
        return is_slice_in_loss or _chooses(reader.op)

    def _moves_batch(self, view: ViewOp) -> bool:
        before = [size for size in view.shape_before if size > 1]
        after = [size for size in view.shape if size > 1]
        if "view" not in view.name or self._samples not in set(before) & set(after):
            return False
        return before.index(self._samples) != after.index(self._samples)

    def _axes_spread_along(self, gradient: torch.Tensor) -> list[int] | None:
        """Return the axes that may be the batch's, if the gradient keeps to one sample in none.

        The list is empty if it does keep to one. None means that the tensor has no such axis.
        """
        shape = gradient.shape
        axes = [axis for axis, size in enumerate(shape[:-1]) if size == self._samples]
        if not axes:  # samples may be flattened with positions or heads, but not with features
            leading = shape[: 2 if len(shape) == 3 and shape[0] > 1 else min(len(shape) - 1, 1)]
            axes = [axis for axis, size in enumerate(leading) if size % self._samples == 0]
        if shape[-1:] == (self._samples,):
            axes.append(len(shape) - 1)
        if not axes:
            return None
        reached = significant(gradient)
        for axis in axes:
            along = reached.movedim(axis, 0).reshape(shape[axis], -1).any(1)
            for grid in (along.view(self._samples, -1), along.view(-1, self._samples).T):
                if grid.any(1).sum() <= 1:
                    return []
        return axes

    def _compares_pairs(self, op: TapeOp) -> bool:
        """Return whether an op of the loss multiplies two activations, as a contrastive one."""
        is_product = op.name in MATRIX_PRODUCTS or "dist" in op.name
        return is_product and self._lineage.is_in_loss(op)

    def _is_deliberate(self, op: TapeOp, read: Read, axes: list[int]) -> bool:
        if op.name in STATISTICS:
            return self._is_deliberate_statistic(op, read, axes)
        if op in self._spread:
            return False
        if self._attends_between_samples(op, read):
            self.attention = self.attention or Crossing(op, read)
            return True
        # An op that works along another axis cannot have mixed the samples. The loss has, and a
        # tensor with as many features as samples has hidden that.
        if is_normalising(op):
            return not set(axes) & set(_axes_of(op, read))
        if op.name in MATRIX_PRODUCTS and op in self._lineage.layers:
            return len(read.shape) - 1 not in axes and read is op.reads[-2]
        if self._lineage.is_in_loss(op) or _chooses(op) or is_pointwise(op):
            return True
        if op.name in MATRIX_PRODUCTS:  # with a graph's adjacency matrix
            factors = op.reads[-2:]
            is_sparse = any(isinstance(each, torch.Tensor) for each in op.arguments.values())
            return is_sparse or any(f.value not in self._lineage.from_weights for f in factors)
        return False

    def _attends_between_samples(self, op: TapeOp, read: Read) -> bool:
        """Return whether whole samples attend to each other, beside attention within each.

        Attention whose axes are mistaken runs across the batch once for each position, or is the
        only attention that the model has.
        """
        is_product = op.name in MATRIX_PRODUCTS and op not in self._lineage.layers
        gives_scores = is_product and self.attention is not None  # unfused attention has two ops
        if not (_attends(op) or gives_scores) or self._vectors_behind(read) != self._samples:
            return False
        attentions = {each for ops in self._readers.values() for each in ops if _attends(each)}
        return any(self._vectors_behind(each.reads[0]) > self._samples for each in attentions)

    def _vectors_behind(self, read: Read) -> int:
        """Return how many vectors the layer made that projected an operand of attention, or 0."""
        op = read.value.producer
        while op is not None and op.reads:
            if op in self._lineage.layers and (output := op.outputs[0]):
                return math.prod(output.shape[:-1])
            op = op.reads[0].value.producer
        return 0

    def _is_deliberate_statistic(self, op: TapeOp, read: Read, axes: list[int]) -> bool:
        """A batch's statistics normalise it. Its mean is no input of a layer, as a sample's is."""
        reduced = _axes_of(op, read)
        if not set(axes) & set(reduced):
            # A sum over features mixes nothing. Here it ends a distance between pairs of samples.
            return op not in self._spread and self._lineage.is_in_loss(op)
        if self._lineage.is_in_loss(op):
            return True
        if op.name in ("mean", "sum") and self._lineage.is_activation(read):
            readers = self._readers.get(op.results[0], [])
            keeps_positions = len(read.shape) == 3 and reduced == [0]
            if keeps_positions or any(each in self._lineage.layers for each in readers):
                if self.crossing is None or self.crossing.op in readers:
                    self.crossing = Crossing(op, read)
                return False
        if op.name not in ("max", "min", "amax", "amin"):  # these set a quantiser's scale
            self.statistic = Crossing(op, read)
        return True


def _with_its_reshape(readers: list[Crossing]) -> Crossing:
    """Several readers may each take another sample, and then none of their views is at fault."""
    reader = readers[-1]
    reshapes = [view for view in reader.operand.views if "view" in view.name]
    if len(readers) == 1 and reshapes and reader.operand.covers_value:
        return reader._replace(view=reshapes[0])
    return reader


def _axes_of(op: TapeOp, read: Read) -> list[int]:
    """Return the axes of an operand that an op reduces or normalises along."""
    given = op.arguments.get("dim")
    axes = [given] if isinstance(given, int) else given or range(len(read.shape))
    return [axis % len(read.shape) for axis in axes]


def _attends(op: TapeOp) -> bool:
    return is_attention(op) or applies_softmax(op)


def _chooses(op: TapeOp) -> bool:
    return op.namespace == "collective" or any(part in op.name for part in _CHOOSING_OPS)
