"""Finds parameters that get gradients in several steps, while no optimizer holds or moves them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import Event, gradient_role, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import weight_loads
from ranktrace._analyzer.training.forward_passes import forward_passes
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# Reading all weights of every step would be slow. A weight that is the same in this many readings
# at the start and at the end is taken not to change.
_READINGS_AT_EACH_END = 16


@rule(
    "parameter-not-optimized",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.update_values, needs.gradient_values],
    also_reads=[Probe.MODULES, Probe.PARAMETERS, Probe.CHECKPOINTS],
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
    effects = update_effects(rank)
    held = _held_at_the_end(effects)
    unheld_since = _unheld_with_gradients(rank, effects, held)
    left_out = _never_changed(rank, unheld_since)
    if not left_out:
        return
    first = min((unheld_since[key] for key in left_out), key=lambda effect: effect.update.step)
    if not _trains_master_copies(rank, first):
        yield _fault(rank, left_out, first, optimized_models={owner for owner, _ in held})


def _held_at_the_end(effects: list[UpdateEffect]) -> set[TensorKey]:
    """Return the parameters that each optimizer held in its last update."""
    held_by_optimizer = {effect.update.optimizers: effect.held for effect in effects}
    return set().union(*held_by_optimizer.values())


def _unheld_with_gradients(
    rank: Rank, effects: list[UpdateEffect], held: set[TensorKey]
) -> dict[TensorKey, UpdateEffect]:
    """Return the parameters outside `held` that get a gradient in several steps.

    Each comes with the first update that misses it, counted from when an optimizer last held it.
    """
    first_missed: dict[TensorKey, UpdateEffect] = {}
    missed_again: set[TensorKey] = set()
    for number, group in groupby(effects, key=lambda effect: effect.update.step):
        effects_of_step = list(group)
        missed: set[TensorKey] = set()
        for backward in rank.steps[number].of_kind(Kind.BACKWARD):
            missed |= backward.nonzero(gradient_role(backward)) - held
        missed_again |= missed & first_missed.keys()
        for key in sorted(missed - first_missed.keys()):
            first_missed[key] = effects_of_step[0]
        for effect in effects_of_step:
            for key in effect.held.intersection(first_missed):
                del first_missed[key]
                missed_again.discard(key)
    return {key: effect for key, effect in first_missed.items() if key in missed_again}


def _never_changed(rank: Rank, since: dict[TensorKey, UpdateEffect]) -> list[TensorKey]:
    """Return the parameters that have one value in several steps, each from its update on."""
    if not since:
        return []
    start = min(effect.update.step for effect in since.values())
    events = [e for e in rank.events if e.step >= start and e.readings_of(Role.WEIGHT)]
    first_hashes: dict[tuple[TensorKey, str], int] = {}
    steps_seen: dict[TensorKey, set[int]] = defaultdict(set)
    changed = set()
    for event in events[:_READINGS_AT_EACH_END] + events[-_READINGS_AT_EACH_END:]:
        for key, tensor in event.tensors(Role.WEIGHT).items():
            if key not in since or event.step < since[key].update.step:
                continue
            steps_seen[key].add(event.step)
            # FSDP shows a weight both gathered and as a shard, so each layout is compared apart.
            if first_hashes.setdefault((key, str(tensor.layout)), tensor.hash) != tensor.hash:
                changed.add(key)
    return [key for key in since if key not in changed and len(steps_seen[key]) > 1]


def _trains_master_copies(rank: Rank, effect: UpdateEffect) -> bool:
    """Return whether an optimizer trains only tensors that belong to no model."""
    owners = effect.trained_models
    return bool(owners) and owners.isdisjoint(model.subject for model in rank.of_kind(Kind.MODEL))


def _seem_meant_to_stay_fixed(
    rank: Rank, keys: list[TensorKey], optimized_models: set[str]
) -> bool:
    """Return whether each parameter is pretrained, or in an untrained model in eval mode.

    That is how a backbone, a teacher, or the network of a perceptual loss looks.
    """
    if any(not effect.held.isdisjoint(keys) for effect in update_effects(rank)):
        return False
    forwards = forward_passes(rank)
    last_mode = {f.model: f.in_train_mode for f in forwards if f.grad_enabled}
    in_eval_mode = {model for model, in_train_mode in last_mode.items() if not in_train_mode}
    fixed_models = in_eval_mode - optimized_models
    loaded: set[int] = set()
    for load in weight_loads(rank):
        loaded.update(load.restored.values())
    last_hashes: dict[TensorKey, int] = {}
    for forward in forwards[-_READINGS_AT_EACH_END:]:
        last_hashes |= forward.event.column(Role.WEIGHT, "hash")
    return all(owner in fixed_models or last_hashes.get((owner, n)) in loaded for owner, n in keys)


def _last_change_of(rank: Rank, name: str) -> Event | None:
    """Return the last call that added, froze or unfroze the parameter with this name."""
    for change in reversed(rank.of_kind(Kind.PARAMETERS_CHANGED)):
        if name in change.details["names"]:
            return change
    return None


def _fault(
    rank: Rank, left_out: list[TensorKey], first: UpdateEffect, optimized_models: set[str]
) -> Fault:
    update = first.update
    shown = [name if owner in optimized_models else f"{owner}.{name}" for owner, name in left_out]
    if len(shown) == 1:
        message = f"{some_of(shown)} gets gradients, but no optimizer holds it."
    else:
        message = f"{some_of(shown)} get gradients, but no optimizer holds them."
    names = names_of(left_out)
    updates_since = sum(effect.update.step >= update.step for effect in update_effects(rank))
    trains_others = bool(first.with_nonzero_gradient)
    may_be_meant = trains_others and _seem_meant_to_stay_fixed(rank, left_out, optimized_models)
    return Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=names,
        message=message,
        sites=site(optimizer_declaration(rank, update), "leaves them out")
        + site(_last_change_of(rank, names[0]), "makes them trainable")
        + site(update.call),
        consequence=f"As a result they did not change in {counted(updates_since, 'update')}.",
        remedy="Register them as submodules, and make the optimizer after the model is "
        "final. If they are meant to stay fixed, freeze them.",
        severity=Severity.INFO if may_be_meant else None,
    )
