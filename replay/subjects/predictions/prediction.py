"""`Prediction`: the rows of one term of the loss, with their targets and their places."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.tape import Read, ops_leading_to
from ranktrace._replay.subjects.predictions.grids import Grid, trace_grids
from ranktrace._replay.subjects.predictions.heads import Head
from ranktrace._replay.subjects.predictions.influence import InfluenceProbe
from ranktrace._replay.subjects.predictions.inputs import ModelInput
from ranktrace._replay.subjects.predictions.lineage import Lineage
from ranktrace._tracer.runtime.process.stacks import Stack

# A row's target is one class if that has this share of the row's slope. Label smoothing leaves 0.9.
# At raw logits the other classes balance the target, whose share is then a half.
_ONE_HOT_SHARE = 0.45
_MIN_STEPS = 3  # fewer heads from one line are rather two views or mixup's labels than a loop


class Layout(NamedTuple):
    """For each row of a prediction, its sample and its step in a sequence of `length` steps."""

    samples: torch.Tensor
    steps: torch.Tensor
    length: int


@dataclass(eq=False)
class Prediction:
    """The rows of one head, or of several that are the chunks or the steps of one loss."""

    heads: list[Head]
    scored: torch.Tensor  # for each row, whether the loss depends on it
    classes: torch.Tensor | None  # for each row of scores, the class that the loss depends on most
    targets: torch.Tensor | None  # for each row its class or its real value, if it has one
    grids: list[Grid]
    inputs: list[ModelInput]  # that it is computed from

    @property
    def stack(self) -> Stack:
        """Where it is scored."""
        return self.heads[0].stack

    @property
    def is_real(self) -> bool:
        """Whether each row is one real value, and not a vector of scores."""
        return self.classes is None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its rows."""
        if len(self.heads) == 1:
            return self.heads[0].row_shape
        return (len(self.scored),)

    def seeds(self, rows: torch.Tensor) -> dict[Read, torch.Tensor]:
        """Return gradients for the rows in a mask. They are random, so that none cancels."""
        seeds: dict[Read, torch.Tensor] = {}
        start = 0
        for head in self.heads:
            part = slice(start, start + math.prod(head.row_shape))
            start = part.stop
            if rows[part].any():
                classes = None if self.classes is None else self.classes[part]
                seeds[head.read] = _seed(head, rows[part], classes)
        return seeds

    def layouts(self, samples: int, length: int) -> list[Layout]:
        """Return the ways in which the rows may lie in a batch of sequences, likeliest first."""
        found = []
        for grid in self.grids:
            for axis in (0, 1):
                if grid.shape[axis] == samples:
                    steps = grid.cells[:, 1 - axis]
                    found.append(Layout(grid.cells[:, axis], steps, grid.shape[1 - axis]))
        rows = torch.arange(len(self.scored))
        if self.is_real:
            found += self._layouts_of_elements(samples, length)
        elif len(rows) % samples == 0:
            steps_each = len(rows) // samples
            found.append(Layout(rows // steps_each, rows % steps_each, steps_each))
            found.append(Layout(rows % samples, rows // samples, steps_each))
        found = [layout for layout in found if layout.length > 1]
        return sorted(found, key=lambda layout: layout.length != length)

    def _layouts_of_elements(self, samples: int, length: int) -> list[Layout]:
        shape = self.shape
        if samples not in shape[:2] and shape[0] == samples * length:
            shape = (samples, length, *shape[1:])
        if samples not in shape[:2]:
            return []
        batch_axis = shape.index(samples)
        indices = torch.unravel_index(torch.arange(len(self.scored)), shape)
        found = []
        for axis, size in enumerate(shape):
            if axis != batch_axis and size in (length, length - 1):
                found.append(Layout(indices[batch_axis], indices[axis], size))
        return found


def _seed(head: Head, rows: torch.Tensor, classes: torch.Tensor | None) -> torch.Tensor:
    dtype, device = head.read.value.dtype, head.read.value.device
    weights = (rows * (1 + torch.rand(len(rows)))).to(device, dtype)
    if head.class_axis is None or classes is None:
        return weights.view(head.row_shape)
    width = head.read.shape[head.class_axis]
    if head.is_fused:
        seed = weights[:, None] * torch.randn(width).to(device, dtype)
    else:
        seed = weights.new_zeros(len(rows), width)
        seed.scatter_(1, classes.clamp(0, width - 1).to(device)[:, None], weights[:, None])
    return seed.view(*head.row_shape, width).movedim(-1, head.class_axis)


def find_predictions(
    heads: list[Head], inputs: list[ModelInput], lineage: Lineage, probe: InfluenceProbe
) -> list[Prediction]:
    """Return the predictions on which the loss depends."""
    slopes = probe.slopes([head.row_losses or head.read for head in heads])
    by_line: dict[tuple[Stack, bool], list[Prediction]] = {}
    for head, slope in zip(heads, slopes, strict=True):
        part = _of_head(head, slope.nan_to_num(0.0), probe)
        if head.class_axis is not None:
            part.grids = trace_grids(head, lineage)
        by_line.setdefault((head.stack, part.is_real), []).append(part)
    predictions = []
    for parts in by_line.values():
        grids = _shared_grids(parts) or _grid_of_steps(parts)
        predictions += [_joined(parts, grids)] if grids else parts
    for prediction in predictions:
        prediction.grids = [grid for grid in prediction.grids if not _has_one_row_each(grid)]
        ops = ops_leading_to(head.read.value for head in prediction.heads)
        values = {read.value for op in ops for read in op.reads}
        prediction.inputs = [each for each in inputs if each.reads[0].value in values]
    return [each for each in predictions if each.scored.any() and each.inputs]


def _of_head(head: Head, slope: torch.Tensor, probe: InfluenceProbe) -> Prediction:
    targets = None if head.target is None else probe.tensor(head.target).flatten().cpu()
    if head.class_axis is None:
        return Prediction([head], slope.flatten().cpu() != 0, None, targets, [], [])
    if head.row_losses is None:
        sizes = slope.abs().movedim(head.class_axis, -1).reshape(math.prod(head.row_shape), -1)
        scored = sizes.any(1).cpu()
    else:
        scored = slope.flatten().cpu() != 0
    if targets is not None:
        scored = scored & (targets >= 0) & (targets != head.ignored_class)
        class_weights = head.ops[0].arguments.get("weight")
        if head.ignored_class is not None and class_weights is not None:
            weights = probe.tensor(class_weights).cpu()
            scored &= weights[targets.clamp(0, len(weights) - 1)] != 0
        return Prediction([head], scored, targets, targets, [], [])
    largest, classes = sizes.max(1)
    is_one_hot = bool((largest >= _ONE_HOT_SHARE * sizes.sum(1)).all())
    return Prediction([head], scored, classes.cpu(), classes.cpu() if is_one_hot else None, [], [])


def _shared_grids(parts: list[Prediction]) -> list[Grid]:
    """Return the grids of which the parts are chunks."""
    shared = []
    for grid in parts[0].grids:
        cells = []
        for part in parts:
            cells += [
                each.cells
                for each in part.grids
                if each.value is grid.value and each.shape == grid.shape
            ]
        joined = torch.cat(cells)
        if len(cells) == len(parts) and len(joined.unique(dim=0)) == len(joined):
            shared.append(grid._replace(cells=joined))
    return shared


def _has_one_row_each(grid: Grid) -> bool:
    """Return whether one position was taken to stand for each sample, as a classifier does."""
    for axis in (0, 1):
        is_each = len(grid.cells) == len(grid.cells[:, axis].unique()) == grid.shape[axis]
        if is_each and grid.shape[1 - axis] > 1:
            return True
    return False


def _grid_of_steps(parts: list[Prediction]) -> list[Grid]:
    """Return the grid of a loop that scores one position of each sample at a time."""
    samples = len(parts[0].scored)
    if len(parts) < _MIN_STEPS or parts[0].is_real:
        return []
    for part in parts:
        if len(part.scored) != samples or any(min(grid.shape) > 1 for grid in part.grids):
            return []
    rows = torch.arange(samples * len(parts))
    cells = torch.stack([rows % samples, rows // samples], dim=1)
    return [Grid(None, (samples, len(parts)), cells)]


def _joined(parts: list[Prediction], grids: list[Grid]) -> Prediction:
    classes = [part.classes for part in parts if part.classes is not None]
    targets = [part.targets for part in parts if part.targets is not None]
    return Prediction(
        heads=[head for part in parts for head in part.heads],
        scored=torch.cat([part.scored for part in parts]),
        classes=torch.cat(classes),
        targets=torch.cat(targets) if len(targets) == len(parts) else None,
        grids=grids,
        inputs=[],
    )
