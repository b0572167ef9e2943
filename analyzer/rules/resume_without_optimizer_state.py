"""Finds an optimizer that starts empty on loaded weights, where the same training goes on."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.trace.events import (
    Event,
    LoadStateEvent,
    OptimizerEvent,
    keys_of,
    names_of,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import (
    WeightLoad,
    has_stateful_optimizer,
    weight_loads,
)
from ranktrace._analyzer.training.data_loading import LoaderPass, training_passes
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.resumes import earlier_attempts
from ranktrace._tracer.format.vocabulary import Role

_SAVE_IT_TOO = "Save the optimizer's state_dict() too, and load it."


class _EmptyStart(NamedTuple):
    """An optimizer that keeps state begins with none, on weights that were all loaded."""

    load: WeightLoad
    optimizer: OptimizerEvent  # its declaration
    update: Update  # its first


@rule(
    "resume-without-optimizer-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.optimizer],
    silence_needs=[needs.loaded_values, needs.update_values],
    explained_by=["saved-state-aliases-weights"],
    also_reads=[Probe.DATA],
)
def check(run: Run) -> Iterator[Fault]:
    """Training is resumed from saved weights with an empty optimizer.

    **Why it matters.** Adam starts again without its moments, takes a full-sized step in every
    weight, and the loss jumps.

    ```python
    model.load_state_dict(checkpoint["model"])  # and not checkpoint["optimizer"]
    ```

    **Fix.** Save the optimizer's `state_dict()` too, and load it.

    **Not reported.** Pretrained weights; a new stage with other settings, other data, a new head
    or more layers; several trainings from the same weights; rounds that hand weights from model to
    model, as in federated learning; a target network; and a load after training. Across two
    separate runs it shows only if the file holds optimizer state with the same learning rate.
    """
    faults = list(_within_the_attempt(run))
    yield from faults or _after_an_earlier_attempt(run)


@per_rank
def _within_the_attempt(rank: Rank) -> Iterator[Fault]:
    starts = _empty_starts(rank)
    if not starts:
        return
    handed_on = _weights_handed_on(rank)
    for start in starts:
        if _file_has_optimizer_state(start):
            reason = "the file holds optimizer state"
            remedy = "Load the optimizer's state from that file too."
        elif frozenset(start.load.weight_hashes) in handed_on:
            continue
        elif source := _same_training_before_the_save(rank, start):
            reason = (
                f"they were saved after step {source.step}, when the same kind of optimizer had "
                "state"
            )
            remedy = _SAVE_IT_TOO
        else:
            continue
        if _trains_on_other_data_after(rank, start.load.event):
            continue
        yield _fault(start, reason, remedy)
        return


def _after_an_earlier_attempt(run: Run) -> Iterator[Fault]:
    if run.attempt == min(run.attempts):
        return
    rank, *_ = run.ranks.values()
    for start in _empty_starts(rank):
        for attempt in earlier_attempts(run):
            earlier, *_ = attempt.ranks.values()
            source = _same_training_before_the_save(earlier, start)
            if source is None:
                continue
            if not _is_other_data(training_passes(earlier), training_passes(rank)):
                reason = (
                    f"they were saved after step {source.step} of attempt {attempt.attempt}, when "
                    "the same kind of optimizer had state"
                )
                yield _fault(start, reason, _SAVE_IT_TOO)
            return


def _fault(start: _EmptyStart, reason: str, remedy: str) -> Fault:
    sites = site(start.load.event) + site(start.optimizer, "starts empty")
    return Fault(
        step=start.update.step,
        ranks=[start.load.rank.number],
        message="Training goes on from these weights with an empty "
        f"{start.optimizer.details['class']}, although {reason}.",
        sites=sites + site(start.update.call),
        remedy=remedy,
    )


def _empty_starts(rank: Rank) -> list[_EmptyStart]:
    starts: dict[Event, _EmptyStart] = {}  # by optimizer
    for load in weight_loads(rank):
        effect = load.next_update
        if effect is None:
            continue
        # The step may have several optimizers, of which only some are restored.
        for update in rank.steps[effect.update.step].updates:
            optimizer = load.new_optimizer_of(update)
            if optimizer and optimizer not in starts and _starts_empty(load, optimizer, update):
                starts[optimizer] = _EmptyStart(load, optimizer, update)
    # Several trainings from the same weights are no resumes.
    loads = {start.load.event for start in starts.values()}
    uses = Counter(load.rollups(Role.LOADED) for load in loads)
    return [each for each in starts.values() if uses[each.load.event.rollups(Role.LOADED)] == 1]


def _weights_handed_on(rank: Rank) -> set[frozenset[int]]:
    """Return the weights' hashes after each load by a line that loads from memory repeatedly.

    Such loads are the rounds of an algorithm. A resume happens once, or reads a file.
    """
    from_memory = [load for load in weight_loads(rank) if load.file is None]
    calls = Counter(load.event.stack for load in from_memory)
    return {frozenset(load.weight_hashes) for load in from_memory if calls[load.event.stack] > 1}


def _starts_empty(load: WeightLoad, optimizer: OptimizerEvent, update: Update) -> bool:
    if optimizer.details["states"] or not has_stateful_optimizer(update):
        return False
    trained = names_of(keys_of(update.applied, "nonzero"))
    trains_new_head = not set(load.missing).isdisjoint(trained)
    return not trains_new_head and load.covers(update)


def _file_has_optimizer_state(start: _EmptyStart) -> bool:
    """Return whether the file holds optimizer state, and is not known to have another rate."""
    file = start.load.file
    if file is None or not file.details["optimizer_state"]:
        return False
    rates = []
    for group in start.update.hyperparameters:
        rates += [group.get("lr"), group.get("initial_lr")]
    saved_rates = file.details.get("rates")
    return not saved_rates or any(rate in rates for rate in saved_rates)


def _same_training_before_the_save(rank: Rank, start: _EmptyStart) -> Update | None:
    """Return the update after which `rank` saved the weights, if it trained them the same way."""
    source = start.load.saved_by(rank)
    if source is None or not start.load.weight_hashes.issuperset(
        source.update.weights("hash").values()
    ):
        return None
    if len(start.update.gradients("norm")) > len(source.with_gradient):  # more has been unfrozen
        return None
    old_optimizer = optimizer_declaration(rank, source.update)
    if old_optimizer is None or old_optimizer.details["class"] != start.optimizer.details["class"]:
        return None
    # A schedule may start again, or go on from where it was.
    updates_at_start = rank.steps[old_optimizer.step].updates
    own_at_start = [each for each in updates_at_start if old_optimizer.subject in each.optimizers]
    for earlier in [*own_at_start[:1], source.update]:
        if not hyperparameter_changes(earlier.hyperparameters, start.update.hyperparameters):
            return source.update
    return None


def _trains_on_other_data_after(rank: Rank, load: LoadStateEvent) -> bool:
    passes = training_passes(rank)
    before = [each for each in passes if each.start.seq < load.seq]
    after = [each for each in passes if each.start.seq > load.seq]
    return _is_other_data(before, after)


def _is_other_data(before: list[LoaderPass], after: list[LoaderPass]) -> bool:
    last_before = {each.loader: each for each in before}
    if not last_before or not after:
        return False
    return all(_have_other_datasets(earlier, after[0]) for earlier in last_before.values())


def _have_other_datasets(one: LoaderPass, other: LoaderPass) -> bool:
    if not one.has_similar_dataset(other):
        return True
    # Datasets of one class and size differ if the same indices give other tensors.
    if not one.batches[0].has_same_indices(other.batches[0]):
        return False
    ours = set(one.batches[0].event.column(Role.BATCH, "hash").values())
    theirs = set(other.batches[0].event.column(Role.BATCH, "hash").values())
    # Augmentation changes some tensors of a batch, and another dataset changes all.
    return len(ours) > 1 and ours.isdisjoint(theirs)
