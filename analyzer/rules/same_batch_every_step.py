import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import LoaderPass, content_hashes, loader_passes
from ranktrace._tracer.format.vocabulary import Kind, Role

_LEAST_STEPS = 3
_MOST_REPEATS = 16  # steps for which a sampler may repeat a batch on purpose
_FIRST_STEPS = 100  # a stale variable shows at once


@rule(
    "same-batch-every-step",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    silence_needs=[
        needs.training_loader,
        needs.batch_values,
        needs.whole_batches,
        needs.whole_inputs,
    ],
    explained_by=["reseeded-every-step"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A loader has several batches, and step after step trains on the same one.

    **Why it matters.** The model sees one batch, and the loss falls beautifully.

    ```python
    x, y = next(iter(loader))  # inside the loop
    ```

    **Fix.** Make the iterator once, outside the loop, and use what it gives.

    **Not reported.** Full-batch training, a batch that the program reuses on purpose without
    loading it again, a sampler that repeats each batch a few times, as in GRPO, a batch that is
    only watched, and several passes within one step.
    """
    if fault := next(_loaded_again(rank), None) or next(_left_unused(rank), None):
        yield fault


def _loaded_again(rank: Rank) -> Iterator[Fault]:
    streaks: dict[object, dict[int, Event]] = {}  # by step
    for loader_pass in filter(_has_several_batches, loader_passes(rank)):
        if _repeats_on_purpose(loader_pass):
            streaks.clear()
            continue
        for batch in (each.event for each in loader_pass.batches if each.is_trained_on):
            if not (content_hashes(batch) or "indices" in batch.outcome):
                continue
            streak = streaks.setdefault((loader_pass.start.details["dataset"], batch.stack[:1]), {})
            if streak and not _are_the_same(next(iter(streak.values())), batch):
                streak.clear()
            streak.setdefault(batch.step, batch)
            if len(streak) == _LEAST_STEPS and _is_what_trains(rank, batch):
                yield Fault(
                    step=list(streak)[1],
                    ranks=[rank.number],
                    message="The loader has several batches, but gives the same one in every step.",
                    sites=site(batch) + site(loader_pass.start, "starts from the beginning"),
                    remedy="Make the iterator once, outside the loop."
                    if len(loader_pass.batches) == 1
                    else "Make the dataset return the sample that it is asked for.",
                )


def _are_the_same(batch: Event, other: Event) -> bool:
    """The sampler's indices stand in for a part that is unread, or is a time or an id."""
    if content_hashes(batch) and content_hashes(batch) == content_hashes(other):
        return True
    same_tensors = batch.rollups(Role.BATCH) == other.rollups(Role.BATCH)
    return same_tensors and _have_same_indices(batch, other)


def _have_same_indices(batch: Event, other: Event) -> bool:
    indices = batch.outcome.get("indices")
    return indices is not None and indices == other.outcome.get("indices")


def _repeats_on_purpose(loader_pass: LoaderPass) -> bool:
    """A pass gives its first batch again, and then moves on or still may."""
    first, *later = [each.event for each in loader_pass.batches]
    if not later or not _are_the_same(first, later[0]):
        return False
    for batch in later:
        is_full = batch.outcome.get("samples") == first.outcome.get("samples")
        is_known = content_hashes(batch) or "indices" in batch.outcome
        if is_full and is_known and not _are_the_same(first, batch):
            return True
    is_asked_for = _have_same_indices(first, later[0])
    is_short = later[-1].step - first.step < _MOST_REPEATS
    return is_asked_for and is_short and not loader_pass.is_exhausted


def _has_several_batches(loader_pass: LoaderPass) -> bool:
    facts, batches = loader_pass.start.details, loader_pass.batches
    if not batches or (loader_pass.is_exhausted and len(batches) == 1):
        return False
    length = facts["sampler_length"] or facts["length"] or math.inf
    return bool(length >= 2 * batches[0].event.outcome.get("samples", 1))


def _is_what_trains(rank: Rank, batch: Event) -> bool:
    """Beside other batches, it may be there only to be looked at."""
    step = rank.steps[batch.step]
    is_alone = all(each.stack[:1] == batch.stack[:1] for each in step.of_kind(Kind.BATCH))
    inputs = _hashes(step.training_forwards)
    others = [each for each in step.of_kind(Kind.BATCH) if each.stack[:1] != batch.stack[:1]]
    return is_alone or bool(inputs & _hashes([batch])) or not inputs & _hashes(others)


def _left_unused(rank: Rank) -> Iterator[Fault]:
    """New batches are loaded, and the model is given one that the loader gave before."""
    given: dict[str, set[int]] = {}
    streak: list[Event] = []
    last: list[tuple[int, ...]] = []
    for step in rank.steps[:_FIRST_STEPS]:
        forwards = step.training_forwards
        batches = [each for each in step.of_kind(Kind.BATCH) if each.succeeded]
        inputs = [_inputs(forward, batches) for forward in forwards]
        is_read = not any(call.outcome.get("unread") for call in forwards)
        if inputs and inputs == last and batches and is_read:
            stale = _hashes(forwards) - _hashes(batches)
            streak = [*streak, batches[-1]] if stale & given.get(batches[-1].subject, set()) else []
        else:
            streak = []
        if len(streak) == _LEAST_STEPS:
            yield Fault(
                step=streak[0].step,
                ranks=[rank.number],
                message="The loader gives a new batch in every step, but the model gets the same "
                "old one.",
                sites=site(forwards[0]) + site(streak[0], "is not used"),
                remedy="Give the model the batch that was just loaded.",
            )
        last = inputs
        for batch in batches:
            given.setdefault(batch.subject, set()).update(_hashes([batch]))


def _inputs(forward: Event, batches: list[Event]) -> tuple[int, ...]:
    """Other values than tensors count if the batch has some: a step number hides nothing."""
    if any(batch.readings_of(Role.PLAIN_BATCH) for batch in batches):
        return content_hashes(forward)
    return forward.rollups(Role.INPUT)


def _hashes(events: list[Event]) -> set[int]:
    """Of each field of batches, or of each input of forward passes."""
    hashes: set[int] = set()
    for event in events:
        for role in (Role.BATCH, Role.PLAIN_BATCH, Role.INPUT, Role.PLAIN_INPUT):
            hashes.update(event.column(role, "hash").values())
    return hashes
