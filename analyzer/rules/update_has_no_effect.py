"""Finds parameters that stay unchanged to the end, although their updates should move them."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.optimizers import (
    learning_rate_for,
    optimizer_declaration,
    param_group_of,
)
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey

# The spacing of numbers next to 1. `updates-round-away` covers the 16-bit dtypes.
_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}
# The size of an update is only estimated, so it must be this many spacings to count.
_MIN_SPACINGS = 100
# Stands in for the size of a weight that is all zeros.
_TINY = 1e-20
# Some optimizers only gather statistics in their first updates.
_MIN_UPDATES = 3
# Reading an update's tensors is slow, so only the first ones without an effect are read.
_MAX_UPDATES_READ = 20


@rule(
    "update-has-no-effect",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
    also_reads=[Probe.MODULES],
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
    first_failures: dict[TensorKey, Update] = {}
    for key, updates in _stuck_parameters(rank).items():
        failures = [each for each in updates[:_MAX_UPDATES_READ] if _should_move(rank, each, key)]
        if len(failures) >= _MIN_UPDATES:
            first_failures[key] = failures[0]
    if not first_failures:
        return
    update = min(first_failures.values(), key=lambda update: update.step)
    names = names_of(sorted(first_failures))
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


def _stuck_parameters(rank: Rank) -> dict[TensorKey, list[Update]]:
    """Return the last updates that left each parameter unmoved, if they outlast its earlier pauses.

    An optimizer that accumulates by itself pauses again and again for the same length.
    """
    pauses: dict[TensorKey, list[Update]] = {}
    longest_pause: dict[TensorKey, int] = defaultdict(int)
    for effect in update_effects(rank):
        for key in (pauses.keys() & effect.with_nonzero_gradient) - effect.unmoved:
            longest_pause[key] = max(longest_pause[key], len(pauses.pop(key)))
        for key in effect.unmoved:
            pauses.setdefault(key, []).append(effect.update)
    return {key: updates for key, updates in pauses.items() if len(updates) > longest_pause[key]}


def _should_move(rank: Rank, update: Update, key: TensorKey) -> bool:
    """Return whether an update is far too large to be lost to a weight's rounding."""
    if "tolerance_grad" in param_group_of(rank, update, key):
        return False  # L-BFGS rests once it has converged
    weight = update.weight(key)
    epsilon = _EPSILON.get(weight.layout["dtype"], math.inf)
    # SGD moves by the rate times the gradient, and Adam by about the rate. Take the smaller.
    size = learning_rate_for(rank, update, key) * min(update.gradients("max_abs")[key], 1)
    return bool(size > _MIN_SPACINGS * epsilon * max(weight.fingerprint["max_abs"], _TINY))
