import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    optimizer_declaration,
    update_effects,
)
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "parameter-not-optimized",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.update_values, needs.gradient_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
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
    history = update_effects(rank)
    held = set().union(*{effect.update.optimizers: effect.held for effect in history}.values())
    since = _learning(rank, history, held)
    left_out = _never_changed(rank, since)
    if not left_out:
        return
    first = min((since[key] for key in left_out), key=lambda effect: effect.update.step)
    if _has_master_copies(rank, first):
        return
    update, models = first.update, {owner for owner, _ in held}
    was_held = any(not effect.held.isdisjoint(left_out) for effect in history)
    is_choice = (
        bool(first.with_nonzero_gradient) and not was_held and _seem_fixed(rank, left_out, models)
    )
    changes = rank.of_kind(Kind.PARAMETERS_CHANGED)
    change = next((e for e in changes[::-1] if left_out[0][1] in e.details["names"]), None)
    names = [name if owner in models else f"{owner}.{name}" for owner, name in left_out]
    count = sum(effect.update.step >= update.step for effect in history)
    yield Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=names_of(left_out),
        message=f"{some_of(names)} {'gets' if len(names) == 1 else 'get'} gradients, but no "
        f"optimizer holds {'it' if len(names) == 1 else 'them'}.",
        sites=site(optimizer_declaration(rank, update), "leaves them out")
        + site(change, "makes them trainable")
        + site(update.call),
        consequence=f"As a result they did not change in {counted(count, 'update')}.",
        remedy="Register them as submodules, and make the optimizer after the model is "
        "final. If they are meant to stay fixed, freeze them.",
        severity=Severity.INFO if is_choice else None,
    )


def _learning(
    rank: Rank, history: list[UpdateEffect], held: set[TensorKey]
) -> dict[TensorKey, UpdateEffect]:
    """The other parameters with a gradient in several steps, from when they were last held."""
    first: dict[TensorKey, UpdateEffect] = {}
    again: set[TensorKey] = set()
    for number, group in groupby(history, key=lambda effect: effect.update.step):
        together, backwards = list(group), rank.steps[number].of_kind(Kind.BACKWARD)
        keys = {key for backward in backwards for key in backward.nonzero(Role.GRADIENT)} - held
        again |= keys & first.keys()
        first |= dict.fromkeys(sorted(keys - first.keys()), together[0])
        for key in {key for effect in together for key in effect.held & first.keys()}:
            del first[key]
            again.discard(key)
    return {key: effect for key, effect in first.items() if key in again}


def _seem_fixed(rank: Rank, keys: list[TensorKey], trained_models: set[str]) -> bool:
    """As a pretrained backbone does, or a teacher, or the network of a perceptual loss."""
    forwards = rank.of_kind(Kind.FORWARD)
    training = {each.subject: each.details["training"] for each in forwards if each.details["grad"]}
    in_eval = {model for model, flag in training.items() if not flag} - trained_models
    loaded = {
        value
        for load in state_loads(rank, "module")
        for (_, name), value in load.column(Role.LOADED, "hash").items()
        if name not in load.details["missing"]
    }
    weights = {k: h for each in forwards[-16:] for k, h in each.column(Role.WEIGHT, "hash").items()}
    return all(key[0] in in_eval or weights.get(key) in loaded for key in keys)


def _never_changed(rank: Rank, since: dict[TensorKey, UpdateEffect]) -> list[TensorKey]:
    start = min((effect.update.step for effect in since.values()), default=math.inf)
    readers = [
        event for event in rank.events if event.step >= start and event.readings_of(Role.WEIGHT)
    ]
    variants: dict[tuple[TensorKey, str], set[int]] = defaultdict(set)
    steps: dict[TensorKey, set[int]] = defaultdict(set)
    for event in readers[:16] + readers[-16:]:
        for key, tensor in event.tensors(Role.WEIGHT).items():
            if key in since and event.step >= since[key].update.step:
                # FSDP shows a weight both gathered and as a shard.
                variants[key, str(tensor.layout)].add(tensor.hash)
                steps[key].add(event.step)
    moved = {key for (key, _), hashes in variants.items() if len(hashes) > 1}
    return [key for key in since if key not in moved and len(steps[key]) > 1]


def _has_master_copies(rank: Rank, effect: UpdateEffect) -> bool:
    models = {model.subject for model in rank.of_kind(Kind.MODEL)}
    return bool(effect.with_nonzero_gradient) and all(
        owner not in models for owner, _ in effect.with_nonzero_gradient
    )
