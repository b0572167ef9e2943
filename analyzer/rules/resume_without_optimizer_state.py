from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.checkpoints import (
    has_stateful_optimizer,
    next_effect,
    source_of,
    state_loads,
)
from ranktrace._analyzer.training.data_loading import LoaderPass, loader_passes
from ranktrace._analyzer.training.update_effects import optimizer_declaration
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "resume-without-optimizer-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.optimizer],
    silence_needs=[needs.loaded_values, needs.update_values],
    explained_by=["saved-state-aliases-weights"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Training is resumed from saved weights with an empty optimizer.

    **Why it matters.** Adam starts again without its moments, takes a full-sized step in every
    weight, and the loss jumps.

    ```python
    model.load_state_dict(checkpoint["model"])  # and not checkpoint["optimizer"]
    ```

    **Fix.** Save the optimizer's `state_dict()` too, and load it.

    **Not reported.** Pretrained weights; a new stage with other settings, other data, a new head
    or more layers; several trainings from the same weights; a target network; and a load after
    training. Across two jobs it shows only if the file holds optimizer state with the same
    learning rate.
    """
    starts = list(_fresh_starts(rank))
    uses = Counter(load.rollups(Role.LOADED) for load, _, _ in starts)
    for load, update, optimizer in starts:
        if uses[load.rollups(Role.LOADED)] > 1:
            continue
        in_file = _file_had_state(rank, load, update)
        reason = in_file or _run_had_state(rank, load, update)
        if reason and not _has_other_data(rank, load):
            yield Fault(
                step=update.step,
                ranks=[rank.number],
                message="Training goes on from these weights with an empty "
                f"{optimizer.details['class']}, although {reason}.",
                sites=site(load) + site(optimizer, "starts empty") + site(update.call),
                remedy="Load the optimizer's state from that file too."
                if in_file
                else "Save the optimizer's state_dict() too, and load it.",
            )
            break


def _fresh_starts(rank: Rank) -> Iterator[tuple[Event, Update, Event]]:
    """Each optimizer that begins empty on loaded weights: the load, its first update, itself."""
    started: set[Event] = set()
    for load in state_loads(rank, "module"):
        effect = next_effect(rank, load)
        optimizer = optimizer_declaration(rank, effect.update) if effect else None
        if not effect or not optimizer or optimizer in started or optimizer.seq < load.seq:
            continue
        is_whole = set(load.details["missing"]).isdisjoint(names_of(effect.with_nonzero_gradient))
        is_empty = has_stateful_optimizer(effect.update) and not optimizer.details["states"]
        if is_whole and is_empty and _trains_it(rank, load, effect.update):
            started.add(optimizer)
            yield load, effect.update, optimizer


def _trains_it(rank: Rank, load: Event, update: Update) -> bool:
    """Whether the optimizer holds what was loaded, and nothing else."""
    loaded = set(load.column(Role.LOADED, "hash").values())
    before = {
        key: each
        for event in rank.steps[update.step].events
        if event.seq > load.seq
        for key, each in event.column(Role.WEIGHT, "hash").items()
    }
    held = update.weights("hash")
    return bool(held) and all(before.get(key) in loaded for key in held)


def _file_had_state(rank: Rank, load: Event, update: Update) -> str | None:
    file = rank.steps[load.step].last_before(load, Kind.LOAD_FILE)
    if file is None or not file.details["optimizer_state"]:
        return None
    rates = [group.get(name) for group in update.hyperparameters for name in ("lr", "initial_lr")]
    is_alike = any(rate in rates for rate in file.details.get("rates") or rates)
    return "the file holds optimizer state" if is_alike else None


def _run_had_state(rank: Rank, load: Event, update: Update) -> str | None:
    source = source_of(rank, load)
    loaded = set(load.column(Role.LOADED, "hash").values())
    if source is None or not set(source.update.weights("hash").values()) <= loaded:
        return None
    if len(update.gradients("norm")) > len(source.with_gradient):  # more has been unfrozen
        return None
    old, new = optimizer_declaration(rank, source.update), optimizer_declaration(rank, update)
    if not old or not new or old.details["class"] != new.details["class"]:
        return None
    # A schedule may start again, or go on from where it was.
    first = [each for each in rank.steps[old.step].updates if old.subject in each.optimizers]
    updates = [*first[:1], source.update]
    if all(
        hyperparameter_changes(each.hyperparameters, update.hyperparameters) for each in updates
    ):
        return None
    return (
        f"they were saved after step {source.update.step}, when the same kind of optimizer had "
        "state"
    )


def _has_other_data(rank: Rank, load: Event) -> bool:
    passes = [each for each in loader_passes(rank) if each.is_training]
    before = {each.start.subject: each for each in passes if each.start.seq < load.seq}
    after = next((each for each in passes if each.start.seq > load.seq), None)
    return bool(before and after and all(_differ(each, after) for each in before.values()))


def _differ(one: LoaderPass, other: LoaderPass) -> bool:
    """Datasets of one class and size differ if the same indices give other labels."""
    facts = [(each.start.details["dataset"], each.start.details["length"]) for each in (one, other)]
    a, b = one.batches[0].event, other.batches[0].event
    if facts[0] != facts[1] or a.outcome.get("indices", 0) != b.outcome.get("indices", 1):
        return facts[0] != facts[1]
    # Augmentation changes some tensors of a batch, and another dataset changes all.
    hashes = [set(batch.column(Role.BATCH, "hash").values()) for batch in (a, b)]
    return len(hashes[0]) > 1 and hashes[0].isdisjoint(hashes[1])
