from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import declaration_of, effects
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..hyperparameters import changes
from ..rank import Rank
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..updates import Update


@rule(
    "resume-without-optimizer-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs.optimizer],
)
def check(run: Run) -> Iterator[Fault]:
    """Training is resumed from saved weights with an empty optimizer.

    **Why it matters.** Adam starts again without its moments, takes a full-sized step in every
    weight, and the loss jumps.

    ```python
    model.load_state_dict(checkpoint["model"])  # and not checkpoint["optimizer"]
    ```

    **Fix.** Save the optimizer's `state_dict()` too, and load it.

    **Not reported.** Pretrained weights, a new stage with other settings, a target network, and a
    load after training. Across two jobs it shows only if the file holds optimizer state.
    """
    for rank in run.ranks.values():
        for load in loads(rank, "module"):
            update = next(
                (u for u in rank.updates if u.call.seq > load.seq and not u.skipped), None
            )
            declaration = declaration_of(rank, update) if update else None
            if (
                not update
                or not declaration
                or declaration.seq < load.seq
                or declaration.details["states"]
            ):
                continue
            if (
                _is_stateful(update)
                and _trains_it(rank, load, update)
                and (reason := _had_state(rank, load, update))
            ):
                yield Fault(
                    step=update.step,
                    ranks=[rank.number],
                    message="Training goes on from these weights with an empty "
                    f"{declaration.details['class']}, although {reason}.",
                    sites=site(load) + site(declaration, "starts empty") + site(update.call),
                    remedy="Save the optimizer's state_dict() too, and load it.",
                )
                break


def _is_stateful(update: Update) -> bool:
    return any(
        group.get("betas") or group.get("momentum") or "eps" in group
        for group in update.hyperparameters
    )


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


def _had_state(rank: Rank, load: Event, update: Update) -> str | None:
    files = [
        each
        for each in rank.of_kind(Kind.LOAD_FILE)
        if each.seq < load.seq and each.step == load.step
    ]
    if files and files[-1].details["optimizer_state"]:
        return "the file holds optimizer state"
    loaded = set(load.column(Role.LOADED, "hash").values())
    new = declaration_of(rank, update)
    for effect in effects(rank):
        hashes = effect.update.weights("hash")
        if effect.update.call.seq < load.seq and effect.pushed and set(hashes.values()) <= loaded:
            old = declaration_of(rank, effect.update)
            first = next(
                u
                for u in rank.updates
                if u.optimizers == effect.update.optimizers and not u.skipped
            )
            is_alike = old and new and old.details["class"] == new.details["class"]
            if is_alike and not all(
                changes(each.hyperparameters, update.hyperparameters)
                for each in (first, effect.update)
            ):
                return (
                    f"they were saved after step {effect.update.step}, when the same kind of "
                    "optimizer had state"
                )
    return None
