"""How many passes over its data an optimizer has trained, with or without a DataLoader."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.data_loading import LoaderPass, training_passes
from ranktrace._analyzer.training.sample_overlap import all_hashes, read_samples
from ranktrace._analyzer.training.sample_uses import samples_of
from ranktrace._tracer.format.vocabulary import Role

# A second epoch brings all samples back, but for a dropped last batch. Random draws take two passes
# over the data to bring back this share.
_MIN_SHARE_OF_RETURNING_SAMPLES = 0.85


def finished_epochs(rank: Rank, updates: Sequence[Update]) -> int | None:
    """Return how many epochs ended among some updates, or None if the trace does not show epochs.

    Of several datasets, the one with the fewest counts, since a small one may be cycled.
    """
    steps = range(updates[0].step, updates[-1].step + 1)
    by_dataset: Counter[object] = Counter()
    for loader_pass in training_passes(rank):
        details = loader_pass.start.details
        is_endless = details["length"] is None and not loader_pass.is_exhausted
        if loader_pass.batches[0].event.step in steps and not is_endless:
            by_dataset[details["dataset"], details["length"]] += _is_finished(loader_pass)
    if by_dataset:
        return min(by_dataset.values())
    return _returns_of_first_input(rank, steps) or None


def has_reused_its_samples(rank: Rank, updates: Sequence[Update]) -> bool:
    """Return whether the first batch's samples came back, as when data is shuffled by hand."""
    forwards = []
    for number in range(updates[0].step, updates[-1].step + 1):
        forwards += rank.steps[number].training_forwards[:1]
    reads = read_samples(samples_of(forwards))
    if not reads:
        return False
    first = reads[0].hashes
    if len(np.unique(first)) < len(first):  # so few samples are possible that they recur by chance
        return False
    return bool(np.isin(first, all_hashes(reads[1:])).mean() >= _MIN_SHARE_OF_RETURNING_SAMPLES)


def _is_finished(loader_pass: LoaderPass) -> bool:
    """A loop that knows the loader's length may never ask it for one batch more."""
    details = loader_pass.start.details
    length = details["sampler_length"] or details["length"]
    return loader_pass.is_exhausted or (length is not None and loader_pass.samples >= length)


def _returns_of_first_input(rank: Rank, steps: range) -> int:
    """Count the later steps that begin with the first step's input, as in full-batch training."""
    inputs = []
    for number in steps:
        if forwards := rank.steps[number].training_forwards:
            inputs.append(forwards[0].rollups(Role.INPUT))
    if not inputs or not inputs[0]:
        return 0
    return inputs.count(inputs[0]) - 1
