import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    hyperparameters_of,
    learning_rate,
    optimizer_declaration,
    update_effects,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Role

_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}
_LEAST_UPDATES = 3  # some optimizers only gather statistics at first


@rule(
    "update-has-no-effect",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An optimizer is given a gradient and a learning rate, and leaves the weight as it is.

    **Why it matters.** The parameter has stopped learning. The optimizer may work from a stale
    list of parameters, or write its result to a copy.

    ```python
    parameter = parameter - lr * parameter.grad  # binds a new tensor
    ```

    **Fix.** Update in place, and read `param_groups` anew in each step.

    **Not reported.** A learning rate of 0, skipped steps, updates too small for the dtype, and
    optimizers that have converged, begin by gathering statistics, or accumulate by themselves.
    """
    dead = {}
    for key, history in _stuck(rank).items():
        due = [effect for effect in history[:20] if _should_move(rank, effect.update, key)]
        if len(due) >= _LEAST_UPDATES:
            dead[key] = due
    if dead:
        update = min((due[0].update for due in dead.values()), key=lambda each: each.step)
        names = names_of(sorted(dead))
        yield Fault(
            step=update.step,
            ranks=[rank.number],
            tensors=names,
            message=f"From this update on, the optimizer leaves {some_of(names)} unchanged, "
            "although it has a gradient and a learning rate.",
            sites=site(update.call) + site(optimizer_declaration(rank, update), "the optimizer"),
            remedy="Make the optimizer update these parameters in place, from its current "
            "param_groups.",
        )


def _stuck(rank: Rank) -> dict[TensorKey, list[UpdateEffect]]:
    """The last updates that left a parameter unmoved, if they outlast all its earlier pauses."""
    stuck: dict[TensorKey, list[UpdateEffect]] = {}
    longest: dict[TensorKey, int] = {}
    for effect in update_effects(rank):
        for key in (stuck.keys() & effect.with_nonzero_gradient) - effect.unmoved:
            longest[key] = max(longest.get(key, 0), len(stuck.pop(key)))
        for key in effect.unmoved:
            stuck.setdefault(key, []).append(effect)
    return {key: history for key, history in stuck.items() if len(history) > longest.get(key, 0)}


def _should_move(rank: Rank, update: Update, key: TensorKey) -> bool:
    if "tolerance_grad" in hyperparameters_of(
        rank, update, key
    ):  # L-BFGS rests once it has converged
        return False
    weight = update.outermost_step.tensors(Role.UPDATED_WEIGHT, key[0])[key]
    epsilon = _EPSILON.get(weight.layout["dtype"], math.inf)
    push = learning_rate(rank, update, key) * min(update.gradients("max_abs")[key], 1)
    return bool(push > 100 * epsilon * max(weight.fingerprint["max_abs"], 1e-20))
