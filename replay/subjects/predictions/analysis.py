"""`PredictionAnalysis`: all that experiments know of a loss's predictions and inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.companions import find_companions
from ranktrace._replay.subjects.predictions.crossing import Crossing, PositionWatcher
from ranktrace._replay.subjects.predictions.heads import find_heads
from ranktrace._replay.subjects.predictions.influence import (
    GradientWatcher,
    InfluenceProbe,
    Influences,
    significant,
)
from ranktrace._replay.subjects.predictions.inputs import ModelInput, find_inputs
from ranktrace._replay.subjects.predictions.lineage import Lineage
from ranktrace._replay.subjects.predictions.prediction import Prediction, find_predictions
from ranktrace._replay.subjects.predictions.sequences import InputSequence, as_sequence
from ranktrace._replay.verify.experiment import CannotRun, Unexamined

_MAX_PREDICTIONS = 4  # each takes about five backward passes


class BatchAxis(NamedTuple):
    """The axis of an input along which its samples lie."""

    axis: int
    is_certain: bool  # the loader's batch size or the targets show it


class PredictionAnalysis:
    """Get it by `backward.shared(PredictionAnalysis)`."""

    def __init__(self, backward: TapedBackward) -> None:
        self.inputs = find_inputs(backward)
        if not self.inputs:
            raise CannotRun("no input of a model was found on the way to the loss")
        self.lineage = Lineage(backward.ops, [r.value for each in self.inputs for r in each.reads])
        heads = find_heads(backward, self.lineage)
        if not heads:
            raise CannotRun("no prediction was found on the way to the loss")
        self.probe = InfluenceProbe(backward, self.inputs, heads)
        found = find_predictions(heads, self.inputs, self.lineage, self.probe)
        if not found:
            raise CannotRun("the loss does not change with any prediction in this step")
        # Terms with targets say more than regularisers do.
        self.all_predictions = sorted(found, key=lambda each: each.targets is None)
        self.predictions = self.all_predictions[:_MAX_PREDICTIONS]
        self.companions = find_companions(backward, self.lineage)
        self._influences: dict[tuple[Prediction, bytes], Influences] = {}
        self.batch_axes: dict[ModelInput, BatchAxis] = {}
        self.sequences: list[InputSequence] = []
        for given in self.inputs:
            self._add_input(given, backward.batch_size)

    def unexamined(self) -> Iterator[Unexamined]:
        """Yield notes on terms of the loss that are left out, or from which nothing arrives."""
        for prediction in self.predictions:
            influences = self.influences(prediction, self.rows_at_real_positions(prediction))
            if not any((influences[given] > 0).any() for given in prediction.inputs):
                yield Unexamined("No derivative leads from one term of the loss to any input.")
        if len(self.all_predictions) > len(self.predictions):
            total = len(self.all_predictions)
            yield Unexamined(
                f"Only {len(self.predictions)} of the loss's {total} terms were probed."
            )

    def require_targets(self) -> None:
        """Raise `CannotRun` unless some prediction is compared with targets from the data."""
        if all(each.targets is None for each in self.all_predictions):
            raise CannotRun("no term of the loss compares predictions with targets from the data")

    def influences(
        self, prediction: Prediction, rows: torch.Tensor, watcher: GradientWatcher | None = None
    ) -> Influences:
        """Return the influence of each input on the rows in a mask, in one backward pass."""
        if watcher is not None:
            return self.probe.influences(prediction.seeds(rows), watcher)
        key = (prediction, rows.numpy().tobytes())
        if key not in self._influences:
            self._influences[key] = self.probe.influences(prediction.seeds(rows))
        return self._influences[key]

    def find_crossing(
        self, prediction: Prediction, rows: torch.Tensor, sample: int, forbidden: torch.Tensor
    ) -> Crossing | None:
        """Return the op through which rows of one sample read the positions in a mask.

        The mask has an element for each position of each sample.
        """
        watcher = PositionWatcher(len(forbidden), sample, forbidden[sample])
        self.influences(prediction, rows, watcher)
        return watcher.crossing

    def find_crossing_into_padding(
        self, prediction: Prediction, sequence: InputSequence, sample: int
    ) -> Crossing | None:
        """Return the op through which the real rows of one sample read its padding."""
        assert sequence.padding is not None
        rows = self.rows_at_real_positions(prediction)
        layouts = [sequence.layout_of(prediction), *prediction.layouts(*sequence.tokens.shape)]
        layout = next(filter(None, layouts), None)
        if layout is None:
            samples = torch.arange(len(rows)) * len(sequence.tokens) // len(rows)
        else:
            samples = layout.samples
        return self.find_crossing(
            prediction, rows & (samples == sample), sample, sequence.padding.mask
        )

    def rows_at_real_positions(self, prediction: Prediction) -> torch.Tensor:
        """Return the scored rows that are not computed at a position of padding.

        With padding on the left, the last pad predicts the first token, and may read anything.
        """
        rows = prediction.scored
        for sequence in self.sequences:
            if sequence.padding is not None and sequence.input in prediction.inputs:
                layout = sequence.layout_of(prediction)
                if layout is not None:
                    rows = rows & ~sequence.padding.runs[layout.samples, layout.steps]
        return rows

    def _add_input(self, given: ModelInput, batch_size: int | None) -> None:
        shape = given.values.shape
        # The last axis of real values is that of their features.
        axes = list(range(len(shape) if given.is_tokens else max(len(shape) - 1, 1)))[:2]
        loaded = [axis for axis in axes if shape[axis] == batch_size]
        sequences = {}
        # A batch that was split or doubled may have as many positions as the loader's has samples.
        for axis in loaded if 0 in loaded else dict.fromkeys(loaded + axes):
            sequences[axis] = as_sequence(given, axis, self.all_predictions, self.companions)
        shifted = [axis for axis, each in sequences.items() if each and each.is_shifted]
        if len(shifted) == 1 and len(shape) == 2:
            chosen = BatchAxis(shifted[0], is_certain=True)
        else:
            axis = self._likeliest_axis(given, list(sequences))
            chosen = BatchAxis(axis, is_certain=axis in loaded)
        self.batch_axes[given] = chosen
        if sequence := sequences[chosen.axis]:
            self.sequences.append(sequence)

    def _likeliest_axis(self, given: ModelInput, axes: list[int]) -> int:
        """Return an axis along which there are predictions, if possible one that each keeps to."""
        shape = given.values.shape
        prediction = next((each for each in self.predictions if given in each.inputs), None)
        if prediction is None:
            return axes[0]
        axes = [axis for axis in axes if has_rows_for(prediction, shape[axis])] or axes
        if len(axes) > 1:
            influence = self.influences(prediction, last_of(prediction.scored))[given]
            for axis in axes:
                if len(indices_reached(significant(influence), axis)) <= 1:
                    return axis
        return axes[0]


def has_rows_for(prediction: Prediction, samples: int) -> bool:
    """Return whether each row of a prediction can belong to one of so many samples."""
    if any(samples in grid.shape for grid in prediction.grids):
        return True
    shape = prediction.shape
    return bool(shape) and (shape[0] % samples == 0 or samples in shape[1:2])


def indices_reached(reached: torch.Tensor, axis: int) -> list[int]:
    """Return the indices along an axis at which a mask has any element."""
    indices = reached.movedim(axis, 0).reshape(reached.shape[axis], -1).any(1).nonzero()
    return [int(index) for index in indices]


def only(row: int, like: torch.Tensor) -> torch.Tensor:
    """Return a mask of one row."""
    mask = torch.zeros_like(like, dtype=torch.bool)
    mask[row] = True
    return mask


def last_of(rows: torch.Tensor) -> torch.Tensor:
    """Return a mask of the last row in a mask."""
    return only(int(rows.nonzero()[-1]), rows)


def any_of(rows: torch.Tensor) -> int:
    """Return a random row in a mask."""
    indices = rows.nonzero().flatten()
    return int(indices[torch.randint(len(indices), ())])
