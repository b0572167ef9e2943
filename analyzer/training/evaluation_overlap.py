"""Compares each evaluation of a training with the training's samples on all of its ranks.

A sample is known in up to two ways: as its dataset stores it, which no augmentation changes, and as
the model gets it, which needs no dataset. This file chooses between them, and allows for the part
of the training set that was not recorded.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.evaluation_data import (
    EvaluationData,
    TrainingData,
    trained_samples,
)
from ranktrace._analyzer.training.resumes import resumes
from ranktrace._analyzer.training.sample_overlap import (
    Overlap,
    ReadSamples,
    TrainedSamples,
    all_hashes,
    is_surely_partial,
)

_NEARLY_ALL = 0.9
# If fewer matches are expected than this, their absence says nothing.
_MIN_EXPECTED_MATCHES = 16


class ComparedEvaluation(NamedTuple):
    """An evaluation, and what it shares with the training."""

    evaluation: EvaluationData
    overlap: Overlap
    overlaps: bool = False
    is_partial: bool = False  # some of its samples are surely not in the training set
    is_training_known: bool = False  # nearly all of the training set was recorded
    is_trained_only_by_peers: bool = False
    share_of_training_set: float = 0  # that it contains
    share_trained_before: float = 0  # of the known training samples, before its step


class _OtherReads(NamedTuple):
    """Samples of the same training, from other ranks and from before a restart of the job."""

    stored: list[ReadSamples]
    inputs: list[ReadSamples]


def compare_evaluations(
    run: Run, rank: Rank, training: TrainingData, group: Sequence[Rank]
) -> list[ComparedEvaluation]:
    """Compare a training's evaluations, in order. The ranks of `group` train one model."""
    others = _OtherReads([], [])
    for peer in group:
        if peer is rank:
            continue
        for reads in trained_samples(peer):
            is_concurrent = training.first_step <= reads.first_step <= training.last_step
            if is_concurrent and reads.module == training.module:
                others.stored.extend(reads.stored)
                others.inputs.extend(reads.inputs)
    earlier = _before_restart(run, training)
    stored = _Comparison(training, others.stored, earlier.stored, is_stored=True)
    inputs = _Comparison(training, others.inputs, earlier.inputs, is_stored=False)

    compared = []
    for evaluation in training.evaluations:
        result = stored.of(evaluation)
        # Datasets of one class store samples alike. If these differ, then so do the targets.
        is_decided = result and evaluation.loader and evaluation.loader.has_training_class
        if not result or not (result.overlaps or (is_decided and training.stored_are_data)):
            by_inputs = inputs.of(evaluation)
            if by_inputs and (by_inputs.overlaps or not result):
                result = by_inputs
        compared.append(result or ComparedEvaluation(evaluation, Overlap(0, 0, 0, 0, 0, False)))
    return compared


def _before_restart(run: Run, training: TrainingData) -> _OtherReads:
    """Return what earlier attempts trained on, up to the checkpoint that a training resumes."""
    earlier = _OtherReads([], [])
    if not any(attempt < run.attempt for attempt in run.attempts):
        return earlier
    for resume in resumes(run):
        if resume.before.run is run or resume.step != training.first_step:
            continue
        last_step = resume.before.updates[-1].step
        begun = []
        for reads in trained_samples(resume.before.rank):
            if reads.module == training.module and reads.first_step <= last_step:
                begun.append(reads)
        if begun:
            earlier.stored.extend(_as_earlier(begun[-1].stored, last_step))
            earlier.inputs.extend(_as_earlier(begun[-1].inputs, last_step))
    return earlier


def _as_earlier(reads: list[ReadSamples], last_step: int) -> list[ReadSamples]:
    return [ReadSamples(-1, read.hashes) for read in reads if read.step <= last_step]


class _Comparison:
    """A comparison by one of the two kinds of hash."""

    def __init__(
        self,
        training: TrainingData,
        of_peers: list[ReadSamples],
        earlier: list[ReadSamples],
        *,
        is_stored: bool,
    ) -> None:
        self._training = training
        self._is_stored = is_stored
        own = training.stored if is_stored else training.inputs
        self._has_samples = bool(own)
        evaluated = []
        for evaluation in training.evaluations:
            evaluated += self._reads_of(evaluation)
        are_measurements = training.inputs_are_measurements
        if is_stored:
            are_measurements = training.stored_are_measurements
        self._trained = TrainedSamples(
            [*earlier, *own],
            of_peers,
            evaluated,
            has_labels=is_stored,
            are_measurements=are_measurements,
        )

    def of(self, evaluation: EvaluationData) -> ComparedEvaluation | None:
        """Return None if either side has no hashes of this kind."""
        hashes = all_hashes(self._reads_of(evaluation))
        if not self._has_samples or not len(hashes):
            return None
        trained = self._trained
        coverage = self._coverage(evaluation.step)
        overlap = trained.overlap(hashes, evaluation.step, coverage or 1)
        is_known = coverage >= _NEARLY_ALL

        # Of a large dataset too little is recorded, but the object is the training's own.
        is_same_object = bool(evaluation.loader and evaluation.loader.has_training_dataset)
        is_too_large = self._is_stored and coverage * len(hashes) < _MIN_EXPECTED_MATCHES
        can_be_partial = is_known or (self._is_stored and self._training.is_shuffled)
        if not self._is_stored and self._training.input_widths_vary:
            can_be_partial = False
        is_partial = can_be_partial and not is_same_object and is_surely_partial(overlap, coverage)
        share_trained = overlap.trained / overlap.examined if is_partial else coverage or 1
        contained = evaluation.size * min(share_trained / (coverage or 1), 1)
        return ComparedEvaluation(
            evaluation,
            overlap,
            overlaps=overlap.is_significant or (is_same_object and is_too_large),
            is_partial=is_partial,
            is_training_known=is_known,
            is_trained_only_by_peers=not overlap.trained_by_this_rank,
            share_of_training_set=contained / self._size_for(evaluation),
            share_trained_before=trained.count_before(evaluation.step) / trained.count,
        )

    def _reads_of(self, evaluation: EvaluationData) -> list[ReadSamples]:
        return evaluation.stored if self._is_stored else evaluation.inputs

    def _size_for(self, evaluation: EvaluationData) -> float:
        """Return the size of the training set, or of one rank's share if the evaluation is one."""
        size = self._training.size or self._trained.count
        return size / (evaluation.loader.shards if evaluation.loader else 1)

    def _coverage(self, step: int) -> float:
        """Return the share of the training set that was recorded, or 0 if that is not known."""
        training = self._training
        # Real-valued inputs may be augmented, and then their number says nothing.
        if training.size and (self._is_stored or training.inputs_are_whole_numbers):
            count = self._trained.count if training.is_sharded else self._trained.own_count
            if self._is_stored:
                count = max(count, training.recorded_of_one_epoch)
            return min(count / training.size, 1.0)
        repeats = self._trained.share_of_repeats(step)
        return repeats if repeats >= _NEARLY_ALL else 0.0
