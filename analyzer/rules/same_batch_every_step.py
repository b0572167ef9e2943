import math
from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..loading import LoaderPass, loader_passes
from ..rank import Rank
from ..rule import rank_by_rank, rule

_LEAST_STEPS = 3
_FIRST_STEPS = 100  # a stale variable shows at once


@rule(
    "same-batch-every-step",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    explained_by=["reseeded-every-step"],
)
@rank_by_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A loader has several batches, and step after step trains on the same one.

    **Why it matters.** The model sees one batch, and the loss falls beautifully.

    ```python
    x, y = next(iter(loader))  # inside the loop
    ```

    **Fix.** Make the iterator once, outside the loop, and use what it gives.

    **Not reported.** Full-batch training, a batch that the program reuses on purpose without
    loading it again, one that is only watched, and several passes within one step.
    """
    if fault := next(_loaded_again(rank), None) or next(_left_unused(rank), None):
        yield fault


def _loaded_again(rank: Rank) -> Iterator[Fault]:
    streaks: dict[object, dict[int, Event]] = {}  # by step
    for loader_pass in filter(_has_several_batches, loader_passes(rank)):
        for batch in (each.event for each in loader_pass.batches if each.is_trained_on):
            if not (data := batch.rollups(Role.BATCH)):
                continue
            streak = streaks.setdefault((loader_pass.start.details["dataset"], batch.stack[:1]), {})
            if streak and next(iter(streak.values())).rollups(Role.BATCH) != data:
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
    inputs = _hashes(step.training_forwards, Role.INPUT)
    others = [each for each in step.of_kind(Kind.BATCH) if each.stack[:1] != batch.stack[:1]]
    return (
        is_alone
        or bool(inputs & _hashes([batch], Role.BATCH))
        or not inputs & _hashes(others, Role.BATCH)
    )


def _left_unused(rank: Rank) -> Iterator[Fault]:
    """New batches are loaded, and the model is given one that the loader gave before."""
    given: dict[str, set[int]] = {}
    streak: list[Event] = []
    last: list[tuple[int, ...]] = []
    for step in rank.steps[:_FIRST_STEPS]:
        forwards = step.training_forwards
        batches = [each for each in step.of_kind(Kind.BATCH) if each.succeeded]
        inputs = [forward.rollups(Role.INPUT) for forward in forwards]
        if inputs and inputs == last and batches:
            stale = _hashes(forwards, Role.INPUT) - _hashes(batches, Role.BATCH)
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
            given.setdefault(batch.subject, set()).update(_hashes([batch], Role.BATCH))


def _hashes(events: list[Event], role: Role) -> set[int]:
    return {value for event in events for value in event.column(role, "hash").values()}
