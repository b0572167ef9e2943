"""Measures which positions are read by predictions whose targets are tokens of their input."""

from dataclasses import dataclass

import torch

from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.alignment import Alignment
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis, any_of, only
from ranktrace._replay.subjects.predictions.influence import significant
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.subjects.predictions.sequences import InputSequence

_SCREENING_PASSES = 2  # each probes one row of every sample
_SINGLE_ROWS = 3  # are then probed alone, if anything is unusual


@dataclass(frozen=True)
class TokenReading:
    """What one row of a prediction reads of the sample in which its target is."""

    row: int
    sample: int
    position: int
    target_position: int
    reads: torch.Tensor  # for each position
    samples_read: list[int]  # known only if the row was probed alone

    @property
    def gap(self) -> int | None:
        """How far the target is from the nearest token that is read, if any is."""
        if not self.reads.any():
            return None
        return int((self.reads.nonzero() - self.target_position).abs().min())

    @property
    def reads_earlier(self) -> bool:
        """Whether it reads anything before its target."""
        return bool(self.reads[: self.target_position].any())

    @property
    def reads_later(self) -> bool:
        """Whether it reads anything after its target."""
        return bool(self.reads[self.target_position + 1 :].any())


@dataclass(frozen=True)
class AlignedTargets:
    """A prediction whose targets are the tokens of a sequence, and what its rows read of that."""

    prediction: Prediction
    sequence: InputSequence
    alignment: Alignment
    screened: list[TokenReading]  # many in one pass, which is right only if samples keep apart
    confirmed: list[TokenReading]  # one in each pass; none if all the screened ones have a gap of 1

    @property
    def is_next_token(self) -> bool:
        """Whether each row reads up to its target and not the target, as in a language model."""
        return all(reading.gap == 1 for reading in self.confirmed)


def read_aligned_targets(backward: TapedBackward) -> list[AlignedTargets]:
    """Probe each prediction whose targets line up with an input. Use it with `backward.shared`."""
    analysis = backward.shared(PredictionAnalysis)
    found = []
    for prediction in analysis.predictions:
        for sequence in analysis.sequences:
            alignment = sequence.alignments.get(prediction)
            if alignment is None:
                continue
            rows = _telling_rows(alignment, analysis.rows_at_real_positions(prediction))
            screened = []
            for _ in range(_SCREENING_PASSES):
                screened += _read(analysis, prediction, sequence, _one_of_each(alignment, rows))
            unusual = [reading for reading in screened if reading.gap != 1]
            unusual.sort(key=lambda reading: reading.gap != 0)
            confirmed = []
            for reading in unusual[:_SINGLE_ROWS]:
                confirmed += _read(analysis, prediction, sequence, only(reading.row, rows))
            if screened:
                found.append(AlignedTargets(prediction, sequence, alignment, screened, confirmed))
    return found


def _telling_rows(alignment: Alignment, real_rows: torch.Tensor) -> torch.Tensor:
    """Prefer rows whose target has tokens on both sides, so that reading either would show."""
    rows = alignment.matches & real_rows
    if not rows.any():
        return rows
    last = torch.zeros(int(alignment.samples.max()) + 1, dtype=torch.long)
    last.scatter_reduce_(0, alignment.samples[rows], alignment.target_positions[rows], "amax")
    inner = rows & (alignment.target_positions > 1)
    inner &= alignment.target_positions < last[alignment.samples]
    return inner if inner.any() else rows


def _one_of_each(alignment: Alignment, rows: torch.Tensor) -> torch.Tensor:
    chosen = torch.zeros_like(rows)
    for sample in alignment.samples[rows].unique():
        chosen[any_of(rows & (alignment.samples == sample))] = True
    return chosen


def _read(
    analysis: PredictionAnalysis,
    prediction: Prediction,
    sequence: InputSequence,
    rows: torch.Tensor,
) -> list[TokenReading]:
    alignment = sequence.alignments[prediction]
    influence = sequence.by_position(analysis.influences(prediction, rows)[sequence.input])
    is_alone = rows.sum() == 1
    reached = significant(influence)
    samples_read = reached.any(1).nonzero().flatten().tolist() if is_alone else []
    readings = []
    for row in rows.nonzero().flatten().tolist():
        sample = int(alignment.samples[row])
        reads = reached[sample] if is_alone else significant(influence[sample])
        positions = int(alignment.positions[row]), int(alignment.target_positions[row])
        readings.append(TokenReading(row, sample, *positions, reads, samples_read))
    return readings
