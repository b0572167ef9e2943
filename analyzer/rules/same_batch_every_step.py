"""Finds training on one batch: a loader repeats it, or the loop does not use its new batches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import BatchEvent, Event, ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_and_caller, site_of_first
from ranktrace._analyzer.training.data_loading import (
    LoadedBatch,
    LoaderPass,
    content_hashes,
    loader_passes,
)
from ranktrace._analyzer.training.forward_passes import ForwardPass
from ranktrace._analyzer.training.unchanging_inputs import unchanging_input
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role

# The same batch in two steps may be the end of one epoch and the start of the next.
_MIN_STEPS = 3
# A sampler may repeat a batch on purpose for up to this many steps, as in GRPO.
_MAX_REPEATS_ON_PURPOSE = 16
# A stale variable shows at once, so only the first steps are searched for one.
_STEPS_SEARCHED = 100
# Full-batch training may take its samples from a tensor that holds those for validation too, but
# then takes a larger part than one in this many.
_MIN_PARTS_OF_DATASET = 6

_DATA_ROLES = (Role.BATCH, Role.PLAIN_BATCH, Role.INPUT, Role.PLAIN_INPUT)


def _needs_batches_or_their_source(run: Run) -> str | None:
    if any(rank.of_kind(Kind.INPUT_SOURCE) for rank in run.ranks.values()):
        return needs.input_values(run)
    if needs.loader(run):
        return "no DataLoader was used, and the source of the model's inputs is unknown"
    return needs.training_loader(run) or needs.batch_values(run) or needs.whole_batches(run)


@rule(
    "same-batch-every-step",
    Category.DATA,
    Severity.WARNING,
    silence_needs=[_needs_batches_or_their_source, needs.whole_inputs],
    explained_by=["reseeded-every-step"],
    also_reads=[Probe.INPUT_SOURCES],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The program has several batches, and step after step trains on the same one.

    **Why it matters.** The model sees one batch, and the loss falls beautifully.

    ```python
    x, y = next(iter(loader))  # inside the loop
    ```

    Without a DataLoader, the model's input never changes although another variable gets a new
    batch in every step, or although the loop takes it anew from a much larger tensor.

    **Fix.** Make the iterator once, outside the loop, and use what it gives. Advance the position
    in the data.

    **Not reported.** Full-batch training, a batch that the program reuses on purpose without
    loading it again, a sampler that repeats each batch a few times, as in GRPO, a batch that is
    only watched, and several passes within one step. Nor are new tensors that the loss may use,
    such as noise or negative edges. The same slice in a few steps is `info`.
    """
    fault = (
        _same_batch_loaded(rank)
        or _new_batches_ignored(rank)
        or _new_targets_ignored(rank)
        or _same_batch_without_loader(rank)
    )
    if fault:
        yield fault


def _same_batch_loaded(rank: Rank) -> Fault | None:
    # For each dataset and line, the latest equal batches, by step.
    streaks: dict[object, dict[int, LoadedBatch]] = {}
    for loader_pass in filter(_has_several_batches, loader_passes(rank)):
        if _repeats_on_purpose(loader_pass):
            streaks.clear()
            continue
        dataset = loader_pass.start.details["dataset"]
        for batch in loader_pass.batches:
            if not batch.is_trained_on or not _is_identifiable(batch):
                continue
            streak = streaks.setdefault((dataset, _line(batch.event)), {})
            if streak and not _are_the_same(next(iter(streak.values())), batch):
                streak.clear()
            streak.setdefault(batch.event.step, batch)
            if len(streak) == _MIN_STEPS and _is_what_trains(rank, batch.event):
                return _same_batch_fault(rank, loader_pass, batch, first_repeat=list(streak)[1])
    return None


def _same_batch_fault(
    rank: Rank, loader_pass: LoaderPass, batch: LoadedBatch, first_repeat: int
) -> Fault:
    remedy = "Make the dataset return the sample that it is asked for."
    if len(loader_pass.batches) == 1:
        remedy = "Make the iterator once, outside the loop."
    return Fault(
        step=first_repeat,
        ranks=[rank.number],
        message="The loader has several batches, but gives the same one in every step.",
        sites=site(batch.event) + site(loader_pass.start, "starts from the beginning"),
        remedy=remedy,
    )


def _has_several_batches(loader_pass: LoaderPass) -> bool:
    """Return whether the loader could give at least two batches, even if it gave only one."""
    batches = loader_pass.batches
    if not batches or (loader_pass.is_exhausted and len(batches) == 1):
        return False
    details = loader_pass.start.details
    length = details["sampler_length"] or details["length"] or math.inf
    return length >= 2 * (batches[0].samples or 1)


def _repeats_on_purpose(loader_pass: LoaderPass) -> bool:
    """Return whether a pass gives its first batch again, and then moves on or still may."""
    first, *later = loader_pass.batches
    if not later or not _are_the_same(first, later[0]):
        return False
    for batch in later:
        is_full = batch.samples == first.samples
        if is_full and _is_identifiable(batch) and not _are_the_same(first, batch):
            return True
    is_short = later[-1].event.step - first.event.step < _MAX_REPEATS_ON_PURPOSE
    return first.has_same_indices(later[0]) and is_short and not loader_pass.is_exhausted


def _is_identifiable(batch: LoadedBatch) -> bool:
    return bool(content_hashes(batch.event)) or batch.indices is not None


def _are_the_same(batch: LoadedBatch, other: LoadedBatch) -> bool:
    contents = content_hashes(batch.event)
    if contents and contents == content_hashes(other.event):
        return True
    # The sampler's indices stand in for a part that is unread, or is a time or an id.
    same_tensors = batch.event.rollups(Role.BATCH) == other.event.rollups(Role.BATCH)
    return same_tensors and batch.has_same_indices(other)


def _is_what_trains(rank: Rank, batch: BatchEvent) -> bool:
    """Return False if the model is given other batches, and this one is only looked at."""
    step = rank.steps[batch.step]
    others = [other for other in step.of_kind(Kind.BATCH) if _line(other) != _line(batch)]
    inputs = _field_hashes(step.training_forwards)
    return bool(inputs & _field_hashes([batch])) or inputs.isdisjoint(_field_hashes(others))


def _new_batches_ignored(rank: Rank) -> Fault | None:
    """Find steps in a row that load new batches, and give the model one that was loaded before."""
    loaded_before: dict[str, set[int]] = defaultdict(set)  # hashes of fields, by loader
    ignored: list[Event] = []  # the last batch of each step of the current streak
    previous_inputs: list[tuple[int, ...]] = []
    for step in rank.steps[:_STEPS_SEARCHED]:
        forwards = step.training_forwards
        batches = [batch for batch in step.of_kind(Kind.BATCH) if batch.succeeded]
        inputs = [_inputs(forward, batches) for forward in forwards]
        if inputs == previous_inputs and _gets_an_old_batch(forwards, batches, loaded_before):
            ignored.append(batches[-1])
        else:
            ignored = []
        if len(ignored) == _MIN_STEPS:
            return Fault(
                step=ignored[0].step,
                ranks=[rank.number],
                message="The loader gives a new batch in every step, but the model gets the same "
                "old one.",
                sites=site(forwards[0]) + site(ignored[0], "is not used"),
                remedy="Give the model the batch that was just loaded.",
            )
        previous_inputs = inputs
        for batch in batches:
            loaded_before[batch.subject] |= _field_hashes([batch])
    return None


def _new_targets_ignored(rank: Rank) -> Fault | None:
    """Find steps in a row whose loss module gets an old batch's field, and not the new one."""
    fields_by_hash: dict[int, tuple[str, str]] = {}  # the loader and name of each loaded field
    streaks: dict[int, dict[int, BatchEvent]] = {}  # by an old field: the unused new ones
    for step in rank.steps[:_STEPS_SEARCHED]:
        batches = [batch for batch in step.of_kind(Kind.BATCH) if batch.succeeded]
        forwards = [forward for forward in step.of_kind(Kind.FORWARD) if forward.details["grad"]]
        new_fields: dict[tuple[str, str], tuple[int, BatchEvent]] = {}
        for batch in batches:
            for (_, name), value in batch.hashes(Role.BATCH).items():
                new_fields[batch.subject, name] = (value, batch)
                fields_by_hash[value] = (batch.subject, name)
        given = _digest_hashes(forwards, Role.INPUT)
        losses = [forward for forward in forwards if not forward.subject]
        continued = {}
        for old in _digest_hashes(losses, Role.INPUT) - _digest_hashes(batches, Role.BATCH):
            if fields_by_hash.get(old) not in new_fields:
                continue
            new, batch = new_fields[fields_by_hash[old]]
            if new not in given:
                continued[old] = streaks.get(old, {}) | {new: batch}
            if len(continued.get(old, ())) == _MIN_STEPS:
                first = next(iter(continued[old].values()))
                loss = next(each for each in losses if old in each.hashes(Role.INPUT).values())
                return Fault(
                    step=first.step,
                    ranks=[rank.number],
                    message="The loader gives new targets in every step, but the loss gets those "
                    "of an old batch.",
                    sites=site(loss) + site(first, "is used only in part"),
                    remedy="Give the loss the targets that were just loaded.",
                )
        streaks = continued
    return None


def _digest_hashes(calls: Sequence[Event], role: Role) -> set[int]:
    hashes: set[int] = set()
    for call in calls:
        hashes.update(call.hashes(role).values())
    return hashes


def _same_batch_without_loader(rank: Rank) -> Fault | None:
    unchanging = unchanging_input(rank)
    if unchanging is None:
        return None
    severity = None
    if unchanging.unused_variable:
        cause = f"`{unchanging.unused_variable}` gets a new batch in each"
        remedy = "Give the model the batch that was just fetched."
    elif unchanging.parts_of_source >= _MIN_PARTS_OF_DATASET:
        cause = f"each takes it anew from a tensor {unchanging.parts_of_source:,} times as large"
        remedy = "Advance the position in the data, and make any iterator or generator only once."
        if unchanging.steps <= _MAX_REPEATS_ON_PURPOSE:
            severity = Severity.INFO
    else:
        return None
    forward = unchanging.first_repeat
    backwards = rank.steps[forward.step].of_kind(Kind.BACKWARD)
    return Fault(
        step=forward.step,
        ranks=[rank.number],
        message=f"The model gets the same input in all {counted(unchanging.steps, 'step')}, "
        f"although {cause}.",
        sites=site_and_caller(forward) + site_of_first(backwards),
        remedy=remedy,
        severity=severity,
    )


def _gets_an_old_batch(
    forwards: list[ForwardEvent], batches: list[BatchEvent], loaded_before: dict[str, set[int]]
) -> bool:
    if not batches or any(ForwardPass(forward).has_unread_inputs for forward in forwards):
        return False
    not_just_loaded = _field_hashes(forwards) - _field_hashes(batches)
    return not not_just_loaded.isdisjoint(loaded_before[batches[-1].subject])


def _inputs(forward: ForwardEvent, batches: list[BatchEvent]) -> tuple[int, ...]:
    """Return hashes of a forward pass's inputs.

    Plain values count only if the batch has some, so that a step number hides nothing.
    """
    if any(batch.readings_of(Role.PLAIN_BATCH) for batch in batches):
        return content_hashes(forward)
    return forward.rollups(Role.INPUT)


def _field_hashes(calls: list[Event]) -> set[int]:
    """Return the hash of each field of some batches, or of each input of some forward passes."""
    hashes: set[int] = set()
    for call in calls:
        for role in _DATA_ROLES:
            hashes.update(call.column(role, "hash").values())
    return hashes


def _line(call: Event) -> object:
    """Return a value that is equal for calls from the same line."""
    return call.stack[:1]
