"""Compares the batches after a resume with those that were trained on before its checkpoint."""

from collections.abc import Sequence
from itertools import groupby

from ranktrace._analyzer.training.data_loading import LoadedBatch, LoaderPass
from ranktrace._analyzer.training.resumes import Resume
from ranktrace._analyzer.training.trained_batches import (
    TrainedBatch,
    have_same_samples,
    trained_batches,
)

# So many batches in a row do not come again by chance, even from a small dataset.
_MATCHED_BATCHES = 3

Epoch = list[TrainedBatch]  # those of one pass over a loader; without a loader, all


class ResumedData:
    """The trained batches on both sides of a resume. `is_known` says whether there are enough."""

    def __init__(self, resume: Resume) -> None:
        self.before = trained_batches(resume.before)
        self.after = trained_batches(resume.after)
        self.epochs_before = _epochs(self.before)
        self.epochs_after = _epochs(self.after)

    @property
    def is_known(self) -> bool:
        return len(self.before) > 1 and bool(self.after)

    @property
    def last_pass(self) -> LoaderPass | None:
        """The pass during or after which the checkpoint was taken."""
        return _pass_of(self.before[-1])

    @property
    def first_pass(self) -> LoaderPass | None:
        """The pass with which training goes on."""
        return _pass_of(self.after[0])

    @property
    def was_between_epochs(self) -> bool:
        """Whether the checkpoint came after the last batch of an epoch."""
        last = self.epochs_before[-1]
        if is_complete(last):
            return True
        # A program may end every epoch after a fixed number of batches.
        full_epochs = self.epochs_before[:-1] + self.epochs_after[1:-1]
        if len(self.epochs_after) > 1 and len(self.epochs_after[0]) == len(self.epochs_after[1]):
            full_epochs.append(self.epochs_after[0])
        return any(_end_of(epoch) == _end_of(last) for epoch in full_epochs)

    @property
    def discarded(self) -> int:
        """How many batches the resumed job fetched without training on them."""
        first = self.after[0]
        if first.source is None:
            return 0
        if first.is_exact:
            return first.source.position
        # The last batch fetched is ahead of the one in use, as it was before the checkpoint.
        earliest = self.epochs_before[-1][0].source
        return max(0, first.source.position - (earliest.position if earliest else 0))

    def repeated_from(self) -> int | None:
        """Return the index of the earlier batch from which the same sequence comes out of turn."""
        starts = [index for index in range(len(self.before)) if self._repeats_at(index)]
        for index in starts:
            if index and self.before[index - 1].has_samples_of(self.before[-1]):
                return None  # every epoch has this order
        return starts[-1] if starts else None

    def _repeats_at(self, index: int) -> bool:
        earlier = self.before[index : index + _MATCHED_BATCHES]
        pairs = list(zip(earlier, self.after, strict=False))
        if not all(old.has_samples_of(new) for old, new in pairs):
            return False
        if len(pairs) == _MATCHED_BATCHES:
            return True
        # Fewer count only where batches do not recur within an epoch anyway.
        last = self.epochs_before[-1]
        return len({batch.content for batch in last}) == len(last)

    def skipped_batches(self) -> int:
        """Return how many batches lie between the last one before and the first one after."""
        last, first = self.before[-1].source, self.after[0].source
        if last is None or first is None:
            return 0
        if self.was_between_epochs:
            return self.discarded if self.after[0].is_exact else 0
        # Any pass that has both batches shows the order: the new one, the old one, or an earlier.
        passes = [first.loader_pass, last.loader_pass]
        if len(self.epochs_before) > 1 and (earlier := _pass_of(self.epochs_before[-2][0])):
            passes.append(earlier)
        for loader_pass in passes:
            start = _position_in(loader_pass, last.batch, near=last.position)
            end = _position_in(loader_pass, first.batch, near=first.position)
            if start is not None and end is not None and last.position == start:
                is_in_turn = loader_pass is first.loader_pass or first.position in (0, end)
                if is_in_turn and self._has_order_of(loader_pass):
                    return max(0, end - start - 1)
        return self._skipped_by_indices()

    def _has_order_of(self, loader_pass: LoaderPass) -> bool:
        """Return whether a pass has the interrupted one's last batches in the same places."""
        for trained in self.epochs_before[-1][-_MATCHED_BATCHES:]:
            source = trained.source
            if source is None or not have_same_samples(
                source.batch, loader_pass.batches[source.position]
            ):
                return False
        return True

    def _skipped_by_indices(self) -> int:
        """Count the gap where a sampler goes through a dataset in order, and skips by itself."""
        old = _indices_of(self.epochs_before[-1][-2:])
        new = _indices_of(self.epochs_after[0][:2])
        if not self._has_same_dataset() or min(len(old), len(new)) < _MATCHED_BATCHES:
            return 0
        stride = old[1] - old[0]
        for indices in (old, new):
            if stride <= 0 or indices != list(range(indices[0], indices[-1] + 1, stride)):
                return 0
        batch_size = len(_indices_of(self.before[-1:]))
        return max(0, (new[0] - old[-1] - stride) // stride) // max(batch_size, 1)

    def samples_seen_again(self) -> int:
        """Count the samples of the interrupted epoch that the resumed part of it has again.

        It is 0 unless the job tries to go on within the epoch, by leaving out its first batches.
        """
        if self.was_between_epochs or not self._has_same_dataset():
            return 0
        if not self.discarded and not self._is_first_epoch_shortened():
            return 0
        old = _indices_of(self.epochs_before[-1])
        new = _indices_of(self.epochs_after[0])
        is_drawn_anew = self.first_pass and self.first_pass.start.details.get("replacement")
        if is_drawn_anew or len(set(old)) < len(old) or len(set(new)) < len(new):
            return 0
        count = len(set(old) & set(new))
        # A DistributedSampler pads the epoch with a few samples from its beginning.
        return count if count >= len(_indices_of(self.after[:1])) else 0

    def _is_first_epoch_shortened(self) -> bool:
        first = self.epochs_after[0]
        others = self.epochs_before[:-1] + self.epochs_after[1:]
        lengths = [len(epoch) for epoch in others if is_complete(epoch)]
        return is_complete(first) and len(first) + len(self.epochs_before[-1]) in lengths

    def _has_same_dataset(self) -> bool:
        last, first = self.last_pass, self.first_pass
        return last is not None and first is not None and last.has_similar_dataset(first)


def is_complete(epoch: Epoch) -> bool:
    """Return whether an epoch's last batch was its loader's last, not counting a partial one."""
    source = epoch[-1].source
    if source is None:
        return False
    loader_pass, position = source
    if loader_pass.is_exhausted:
        return position == len(loader_pass.batches) - 1
    samples = loader_pass.start.details["sampler_length"]
    batch_size = loader_pass.batches[0].samples
    return bool(samples and batch_size and position + 1 >= samples // batch_size)


def _epochs(batches: Sequence[TrainedBatch]) -> list[Epoch]:
    return [list(epoch) for _, epoch in groupby(batches, key=_pass_of)]


def _pass_of(batch: TrainedBatch) -> LoaderPass | None:
    return batch.source.loader_pass if batch.source else None


def _end_of(epoch: Epoch) -> int | None:
    source = epoch[-1].source
    return source.position if source else None


def _position_in(loader_pass: LoaderPass, batch: LoadedBatch, near: int) -> int | None:
    positions = []
    for position, other in enumerate(loader_pass.batches):
        if have_same_samples(batch, other):
            positions.append(position)
    return min(positions, key=lambda position: abs(position - near), default=None)


def _indices_of(batches: Sequence[TrainedBatch]) -> list[int]:
    """Return the sampler's indices, as far as they were recorded."""
    indices: list[int] = []
    for trained in batches:
        if trained.source:
            indices += trained.source.batch.indices or []
    return indices
