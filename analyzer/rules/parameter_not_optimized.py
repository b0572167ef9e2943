from collections import defaultdict
from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import Effect, declaration_of, effects, names_of
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..updates import Update
from ..words import counted, some_of


@rule(
    "parameter-not-optimized",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
)
def check(run: Run) -> Iterator[Fault]:
    """A parameter gets gradients, but is in no optimizer and never changes.

    **Why it matters.** It keeps its initial value. Layers in a plain list are not submodules, and
    an optimizer that was made before a layer was replaced, converted or sharded holds tensors
    that the model no longer uses.

    ```python
    self.layers = [nn.Linear(8, 8) for _ in range(3)]
    ```

    **Fix.** Use `nn.ModuleList`, and make the optimizer last. If it is meant to stay fixed, call
    `requires_grad_(False)`, which also saves computing its gradient.

    **Not reported.** Weights that change by other means, master copies, and models that get no
    gradient. Weights that were loaded, and whole models in eval mode, are likely meant to stay
    fixed and are `info`.
    """
    for rank in run.ranks.values():
        history = effects(rank)
        if len(history) < 2:
            continue
        held = {key for each in {effect.held for effect in history} for key in each}
        since = _learning(rank, history, held)
        left_out = _never_changed(rank, list(since))
        if not left_out or _has_master_copies(rank, history[0]):
            continue
        update = min((since[key] for key in left_out), key=lambda each: each.step)
        changes = [
            e for e in rank.of_kind(Kind.PARAMETERS_CHANGED) if left_out[0][1] in e.details["names"]
        ]
        is_choice = any(effect.pushed for effect in history) and _seem_fixed(rank, left_out, held)
        models = {key[0] for key in held}
        names = [name if owner in models else f"{owner}.{name}" for owner, name in left_out]
        yield Fault(
            step=update.step,
            ranks=[rank.number],
            tensors=names_of(left_out),
            message=f"{some_of(names)} {'gets' if len(names) == 1 else 'get'} gradients, but no "
            f"optimizer holds {'it' if len(names) == 1 else 'them'}.",
            sites=site(declaration_of(rank, update), "leaves them out")
            + site(next(reversed(changes), None), "makes them trainable")
            + site(update.call),
            severity=Severity.INFO if is_choice else None,
            consequence=f"As a result they did not change in {counted(len(history), 'update')}.",
            remedy="Register them as submodules, and make the optimizer after the model is "
            "final. If they are meant to stay fixed, freeze them.",
        )


def _learning(rank: Rank, history: list[Effect], held: set[Key]) -> dict[Key, Update]:
    """The other parameters that have a gradient in several steps, each with its first update."""
    first: dict[Key, Update] = {}
    again: set[Key] = set()
    for update in {effect.update.step: effect.update for effect in history}.values():
        backwards = rank.steps[update.step].of_kind(Kind.BACKWARD)
        keys = {key for backward in backwards for key in backward.nonzero(Role.GRADIENT)} - held
        again |= keys & first.keys()
        first |= dict.fromkeys(sorted(keys - first.keys()), update)
    return {key: update for key, update in first.items() if key in again}


def _seem_fixed(rank: Rank, keys: list[Key], held: set[Key]) -> bool:
    """As a pretrained backbone does, or a teacher, or the network of a perceptual loss."""
    training = {
        forward.subject: forward.details["training"]
        for forward in rank.of_kind(Kind.FORWARD)
        if forward.details["grad"]
    }
    in_eval = {model for model, flag in training.items() if not flag} - {key[0] for key in held}
    loaded = {
        value
        for load in loads(rank, "module")
        for (_, name), value in load.column(Role.LOADED, "hash").items()
        if name not in load.details["missing"]
    }
    readers = rank.of_kind(Kind.FORWARD)[-16:] if loaded else []
    weights = {k: h for each in readers for k, h in each.column(Role.WEIGHT, "hash").items()}
    return all(key[0] in in_eval or weights.get(key) in loaded for key in keys)


def _never_changed(rank: Rank, keys: list[Key]) -> list[Key]:
    readers = [event for event in rank.events if event.read_as(Role.WEIGHT)] if keys else []
    variants: dict[tuple[Key, str], set[int]] = defaultdict(set)
    steps: dict[Key, set[int]] = defaultdict(set)
    for event in readers[:16] + readers[-16:]:
        tensors = event.tensors(Role.WEIGHT)
        for key in keys:
            if tensor := tensors.get(key):  # FSDP shows a weight both gathered and as a shard
                variants[key, str(tensor.layout)].add(tensor.hash)
                steps[key].add(event.step)
    moved = {key for (key, _), hashes in variants.items() if len(hashes) > 1}
    return [key for key in keys if key not in moved and len(steps[key]) > 1]


def _has_master_copies(rank: Rank, effect: Effect) -> bool:
    models = {model.subject for model in rank.of_kind(Kind.MODEL)}
    return bool(effect.pushed) and all(owner not in models for owner, _ in effect.pushed)
