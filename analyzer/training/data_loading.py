"""A rank's passes over its data loaders, and what each batch was used for."""

from dataclasses import dataclass, field

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(eq=False)
class LoadedBatch:
    event: Event
    forwards: list[Event] = field(default_factory=list)  # until the next batch of any loader
    is_trained_on: bool = False  # a backward came before its loader's next pass


@dataclass(eq=False)
class LoaderPass:
    start: Event  # with the facts about the loader and its sampler
    batches: list[LoadedBatch] = field(default_factory=list)
    is_exhausted: bool = False

    @property
    def is_training(self) -> bool:
        return 2 * sum(batch.is_trained_on for batch in self.batches) > len(self.batches)

    @property
    def samples(self) -> int:
        return sum(batch.event.outcome.get("samples", 0) for batch in self.batches)


@cached
def loader_passes(rank: Rank) -> list[LoaderPass]:
    passes: list[LoaderPass] = []
    current: dict[str, LoaderPass] = {}
    waiting: list[LoadedBatch] = []  # fetched, and not yet used: loops fetch ahead
    latest: LoadedBatch | None = None
    for event in rank.events:
        if event.kind == Kind.LOADER_PASS:
            current[event.subject] = LoaderPass(event)
            passes.append(current[event.subject])
        elif event.kind == Kind.BATCH and event.subject in current:
            if event.succeeded:
                if latest and _is_over_unused(current[latest.event.subject], waiting):
                    del waiting[-len(current[latest.event.subject].batches) :]
                latest = LoadedBatch(event)
                current[event.subject].batches.append(latest)
                waiting.append(latest)
            else:
                current[event.subject].is_exhausted = event.outcome.get("raised") == "StopIteration"
        elif event.kind == Kind.FORWARD and latest and not event.inside(Kind.BACKWARD):
            latest.forwards.append(event)
        elif event.kind == Kind.BACKWARD:
            for batch in waiting:
                batch.is_trained_on = not batch.forwards or any(
                    f.details["grad"] for f in batch.forwards
                )
            waiting, latest = [], None
    return passes


def _is_over_unused(loader_pass: LoaderPass, waiting: list[LoadedBatch]) -> bool:
    """Whether it ran from start to end with no backward, as a validation without `no_grad` does."""
    batches = loader_pass.batches
    return (
        loader_pass.is_exhausted
        and waiting[-len(batches) :] == batches
        and any(batch.forwards for batch in batches)
    )


def content_hashes(call: Event) -> tuple[int, ...]:
    """Hashes of a whole batch, or of all inputs of a forward pass. Empty if a part is unknown.

    Parts that are equal do not show that the wholes are.
    """
    if call.outcome.get("unread"):
        return ()
    if call.kind == Kind.BATCH:
        return call.rollups(Role.BATCH) + call.rollups(Role.PLAIN_BATCH)
    return call.rollups(Role.INPUT) + call.rollups(Role.PLAIN_INPUT)


def sampler_declaration(rank: Rank, label: str) -> Event | None:
    """Its line is where the sampler, or else the loader, was constructed."""
    return next((event for event in rank.of_kind(Kind.SAMPLER) if event.subject == label), None)
