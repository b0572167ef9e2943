"""Lists the batches that an optimizer was trained on, in order, with or without a DataLoader.

A loader's batch is not trained on merely because it was fetched: a resumed job discards batches to
get to its place, and frameworks fetch ahead. So this starts from the model's inputs.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, ForwardEvent, is_kind
from ranktrace._analyzer.training.data_loading import LoadedBatch, LoaderPass, content_hashes
from ranktrace._analyzer.training.resumes import Training
from ranktrace._tracer.format.vocabulary import Kind, Role

# Trainer fetches all batches of an update before it uses the first.
_MAX_FETCHED_AHEAD = 256


class FetchedBatch(NamedTuple):
    """A batch with its place in a pass over a loader."""

    loader_pass: LoaderPass
    position: int

    @property
    def batch(self) -> LoadedBatch:
        return self.loader_pass.batches[self.position]


class TrainedBatch(NamedTuple):
    """The data behind one backward pass."""

    forward: ForwardEvent
    content: tuple[int, ...]  # hashes of the loader's batch, or else of the model's inputs
    source: FetchedBatch | None  # None without a loader
    is_exact: bool  # the model got the batch's own tensors; if not, it is the last one fetched

    def has_samples_of(self, other: "TrainedBatch") -> bool:
        """Return whether both are the same samples, though they may be augmented differently."""
        if self.source and other.source:
            return have_same_samples(self.source.batch, other.source.batch)
        return bool(self.content) and self.content == other.content


def have_same_samples(batch: LoadedBatch, other: LoadedBatch) -> bool:
    """Return whether two batches are equal, or have the same indices and one tensor in common."""
    content = content_hashes(batch.event)
    if content and content == content_hashes(other.event):
        return True
    if not batch.has_same_indices(other):
        return False
    return not _hashes(batch.event, Role.BATCH).isdisjoint(_hashes(other.event, Role.BATCH))


def trained_batches(training: Training) -> list[TrainedBatch]:
    """Return the batches of a training. One that several backward passes use is listed once."""
    by_seq = {}
    for loader_pass in training.passes:
        for position, loaded in enumerate(loader_pass.batches):
            by_seq[loaded.event.seq] = FetchedBatch(loader_pass, position)
    batches: list[TrainedBatch] = []
    fetched: deque[FetchedBatch] = deque(maxlen=_MAX_FETCHED_AHEAD)
    awaits_forward = True
    first_step, last_step = training.updates[0].step, training.updates[-1].step
    for number in range(first_step, last_step + 1):
        for event in training.rank.steps[number].events:
            if event.seq in by_seq:
                fetched.append(by_seq[event.seq])
            elif event.kind == Kind.BACKWARD:
                awaits_forward = True
            elif awaits_forward and is_kind(event, Kind.FORWARD) and _is_training(event):
                awaits_forward = False
                batch = _batch_of(event, fetched)
                if not batches or not _is_same_use(batches[-1], batch):
                    batches.append(batch)
    return batches


def _is_training(forward: ForwardEvent) -> bool:
    return bool(forward.subject) and forward.details["grad"] and not forward.inside(Kind.BACKWARD)


def _is_same_use(earlier: TrainedBatch, later: TrainedBatch) -> bool:
    if earlier.source or later.source:
        return earlier.source == later.source
    return earlier.content == later.content


def _batch_of(forward: ForwardEvent, fetched: deque[FetchedBatch]) -> TrainedBatch:
    """Find the batch that a forward pass was given, and drop those that were fetched before it."""
    if not fetched:
        return TrainedBatch(forward, content_hashes(forward), None, is_exact=True)
    index = _index_of_input(forward, fetched)
    for _ in range(len(fetched) - 1 if index is None else index):
        fetched.popleft()
    source = fetched[0]
    return TrainedBatch(forward, content_hashes(source.batch.event), source, index is not None)


def _index_of_input(forward: ForwardEvent, fetched: Sequence[FetchedBatch]) -> int | None:
    """Return the latest batch that has the most of the inputs. Masks may be equal in all."""
    inputs = _hashes(forward, Role.INPUT)
    best_index, best_count = None, 1
    for index, each in enumerate(fetched):
        count = len(inputs & _hashes(each.batch.event, Role.BATCH))
        if count >= best_count:
            best_index, best_count = index, count
    return best_index


def _hashes(event: Event, role: Role) -> set[int]:
    return set(event.hashes(role).values())
