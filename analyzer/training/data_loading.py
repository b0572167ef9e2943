"""A rank's passes over its DataLoaders, and whether each batch was used for training.

The data rules start from `loader_passes(rank)`.
"""

from dataclasses import dataclass, field

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import BatchEvent, Event, ForwardEvent, LoaderPassEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(eq=False)
class LoadedBatch:
    """One batch that a DataLoader returned, and what the program did with it."""

    event: BatchEvent
    forwards: list[ForwardEvent] = field(default_factory=list)  # until the next batch of any loader
    is_trained_on: bool = False  # a backward came before its loader's next pass

    @property
    def samples(self) -> int | None:
        """The number of samples that the sampler picked, if that is known."""
        return self.event.outcome.get("samples")

    @property
    def indices(self) -> list[int] | None:
        """The sampler's indices, which are recorded only for the first batches of a pass."""
        return self.event.outcome.get("indices")

    def has_same_indices(self, other: "LoadedBatch") -> bool:
        """Return whether both batches' indices are known, and equal."""
        return self.indices is not None and self.indices == other.indices


@dataclass(eq=False)
class LoaderPass:
    """One iteration over a DataLoader, which is usually an epoch."""

    start: LoaderPassEvent  # its details describe the dataset and the sampler
    batches: list[LoadedBatch] = field(default_factory=list)
    is_exhausted: bool = False  # it ended with StopIteration

    @property
    def loader(self) -> str:
        """The DataLoader's label."""
        return self.start.subject

    @property
    def is_training(self) -> bool:
        """Whether most of the batches were trained on."""
        return 2 * sum(batch.is_trained_on for batch in self.batches) > len(self.batches)

    @property
    def samples(self) -> int:
        """The number of samples in all batches whose size is known."""
        return sum(batch.samples or 0 for batch in self.batches)

    @property
    def known_indices(self) -> list[int]:
        """The sampler's indices in order, as far as they were recorded."""
        indices = []
        for batch in self.batches:
            indices += batch.indices or []
        return indices

    @property
    def dataset_number(self) -> int | None:
        """A number that identifies the dataset object, if the trace has one."""
        return self.start.details.get("dataset_number")

    def has_similar_dataset(self, other: "LoaderPass") -> bool:
        """Return whether both datasets have the same class and the same length, or no length."""
        ours = self.start.details
        theirs = other.start.details
        return ours["dataset"] == theirs["dataset"] and ours["length"] == theirs["length"]


@cached
def loader_passes(rank: Rank) -> list[LoaderPass]:
    """Return all passes over DataLoaders, in the order in which they began."""
    passes = []
    current: dict[str, LoaderPass] = {}  # by loader
    waiting: list[LoadedBatch] = []  # for a backward; loops fetch ahead, so there may be several
    latest: LoadedBatch | None = None
    for event in rank.events:
        if event.kind == Kind.LOADER_PASS:
            current[event.subject] = LoaderPass(event)
            passes.append(current[event.subject])
        elif event.kind == Kind.BATCH and event.subject in current:
            loader_pass = current[event.subject]
            if not event.succeeded:
                loader_pass.is_exhausted = _ends_the_pass(event)
                if latest in loader_pass.batches[-1:] and _ran_without_gradients(loader_pass):
                    latest = None  # a loop without a loader trains next, and not on this batch
                continue
            if latest:
                _stop_waiting_if_validation(current[latest.event.subject], waiting)
            latest = LoadedBatch(event)
            loader_pass.batches.append(latest)
            waiting.append(latest)
        elif event.kind == Kind.FORWARD and latest and not event.inside(Kind.BACKWARD):
            latest.forwards.append(event)
        elif event.kind == Kind.BACKWARD:
            for batch in waiting:
                batch.is_trained_on = _may_have_gradients(batch)
            waiting = []
            latest = None
    return passes


@cached
def training_passes(rank: Rank) -> list[LoaderPass]:
    """Return the passes most of whose batches were trained on."""
    return [loader_pass for loader_pass in loader_passes(rank) if loader_pass.is_training]


def _ends_the_pass(batch: BatchEvent) -> bool:
    return batch.outcome.get("raised") == "StopIteration"


def _may_have_gradients(batch: LoadedBatch) -> bool:
    """Return False only if all forward passes on a batch are known to have run under no_grad."""
    if not batch.forwards:
        return True
    return any(forward.details["grad"] for forward in batch.forwards)


def _ran_without_gradients(loader_pass: LoaderPass) -> bool:
    return not any(map(_may_have_gradients, loader_pass.batches))


def _stop_waiting_if_validation(loader_pass: LoaderPass, waiting: list[LoadedBatch]) -> None:
    """Remove a pass's batches from `waiting` if it ran from start to end with no backward.

    Such a pass is a validation without `no_grad()`, and the next backward is not for it.
    """
    if not loader_pass.is_exhausted:
        return
    batches = loader_pass.batches
    if waiting[-len(batches) :] == batches and any(batch.forwards for batch in batches):
        del waiting[-len(batches) :]


def content_hashes(call: BatchEvent | ForwardEvent) -> tuple[int, ...]:
    """Return hashes of a whole batch, or of all inputs of a forward pass.

    The result is empty if a part is unread, since equal parts do not show that the wholes are.
    """
    if call.outcome.get("unread"):
        return ()
    if call.kind == Kind.BATCH:
        return call.rollups(Role.BATCH) + call.rollups(Role.PLAIN_BATCH)
    return call.rollups(Role.INPUT) + call.rollups(Role.PLAIN_INPUT)


def sampler_declaration(rank: Rank, loader: str) -> Event | None:
    """Return the event whose line constructs a loader's sampler, or else the loader itself."""
    for declaration in rank.of_kind(Kind.SAMPLER):
        if declaration.subject == loader:
            return declaration
    return None
