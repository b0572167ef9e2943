"""Compares the first batch of each evaluation with that of the evaluation before."""

import math
from collections.abc import Hashable, Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import BatchEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.sample_uses import (
    Evaluation,
    evaluation_sites,
    recorded_evaluations,
    samples_of,
)
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

# Relative to the input. Less is what a sample is generated from, and more a recording for clips.
_MIN_STORED_SIZE = 0.25
_MAX_STORED_SIZE = 4
_MAX_SIZE_OF_LABELS = 0.25  # of the input; a larger target makes it a task of reconstruction


@rule(
    "evaluation-augmented",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader, needs.samples],
    silence_needs=[needs.sample_hashes, needs.batch_values],
    also_reads=[Probe.EVALUATION],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A validation loader gives other inputs for the same stored samples and labels each time.

    **Why it matters.** Training's random augmentation is still on, so the result is worse than the
    model, and changes by chance. Both parts of a `random_split` share their dataset's transform.

    ```python
    train_set, val_set = random_split(ImageFolder(root, train_transform), [0.9, 0.1])
    ```

    **Fix.** Give the validation a dataset object of its own, with a transform that draws nothing.

    **Not reported.** Test-time augmentation, which runs several passes or stacks its views, random
    masks and noise that are the task itself, generated data, clips from long recordings, passes
    over the training set, and a test under noise beside a validation without.
    """
    by_loader: dict[Hashable, list[Evaluation]] = {}
    for evaluation in recorded_evaluations(rank):
        if evaluation.loader_pass and not _has_training_dataset(evaluation):
            by_loader.setdefault(evaluation.series, []).append(evaluation)

    augmented = []
    for series in by_loader.values():
        changes = [_has_changed(*pair) for pair in pairwise(series)]
        if False in changes and True not in changes:
            return  # the random one is an extra
        if True in changes:
            augmented.append(series[changes.index(True) + 1])
    for evaluation in augmented:
        if not _is_test_time_augmentation(rank, evaluation):
            yield Fault(
                step=evaluation.step,
                ranks=[rank.number],
                message="The validation is augmented at random: its loader gives other inputs "
                "than last time, for the same stored samples and labels.",
                sites=evaluation_sites(rank, evaluation),
                remedy="Give the validation a dataset of its own, without the random transforms.",
            )
            return


def _has_training_dataset(evaluation: Evaluation) -> bool:
    ours = evaluation.loader_pass
    assert ours is not None
    for theirs in evaluation.training.distinct_passes:
        is_same = ours.dataset_number and ours.dataset_number == theirs.dataset_number
        same_size = ours.start.details["sampler_length"] == theirs.start.details["sampler_length"]
        if ours.loader == theirs.loader or (is_same and same_size):
            return True
    return False


def _first_batch(evaluation: Evaluation) -> BatchEvent:
    assert evaluation.loader_pass is not None
    return evaluation.loader_pass.batches[0].event


def _has_changed(earlier: Evaluation, later: Evaluation) -> bool | None:
    """Return whether the same stored samples gave another input, or None if that cannot be told."""
    batches = [_first_batch(earlier), _first_batch(later)]
    if batches[0].rollups(Role.BATCH) == batches[1].rollups(Role.BATCH):
        return False
    stored = samples_of(list(batches))
    if len(stored) < 2 or stored[0].rollups(Role.SAMPLE_HASH) != stored[1].rollups(
        Role.SAMPLE_HASH
    ):
        return None
    tensors = sorted(batches[1].tensors(Role.BATCH).values(), key=_size, reverse=True)
    if len(tensors) < 2 or "float" not in tensors[0].layout["dtype"]:
        return None
    if _size(tensors[1]) > _MAX_SIZE_OF_LABELS * _size(tensors[0]):
        return None
    details = stored[1].details
    stored_size = details["elements"] * details["count"] / _size(tensors[0])
    is_stored = details.get("has_text") or _MIN_STORED_SIZE <= stored_size <= _MAX_STORED_SIZE
    return True if is_stored else None


def _size(tensor: RecordedTensor) -> int:
    return math.prod(tensor.layout["shape"])


def _is_test_time_augmentation(rank: Rank, evaluation: Evaluation) -> bool:
    """Return whether the step runs the samples several times, or several views in one batch."""
    stored = samples_of([_first_batch(evaluation)])[0].rollups(Role.SAMPLE_HASH)
    for other in recorded_evaluations(rank):
        is_beside = other is not evaluation and other.step == evaluation.step
        is_same_line = is_beside and other.first.stack == evaluation.first.stack
        if is_same_line and any(
            each.rollups(Role.SAMPLE_HASH) == stored for each in other.stored()
        ):
            return True
    trained = evaluation.training.passes
    if not trained:
        return False
    return _sample_size(_first_batch(evaluation)) > _sample_size(trained[0].batches[0].event)


def _sample_size(batch: BatchEvent) -> float:
    """Return the elements of a batch's largest tensor for each sample."""
    largest = max(batch.tensors(Role.BATCH).values(), key=_size, default=None)
    return _size(largest) / (batch.outcome.get("samples") or 1) if largest else 0
