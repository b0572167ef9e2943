"""Finds an optimizer that moves the weights along their gradients, and so raises the loss."""

from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.weight_changes import (
    OptimizerChanges,
    WeightChange,
    weight_changes,
)

# Momentum can point uphill for a few updates, but not for the first ones, in which it is built up.
_FIRST_UPDATES = 4
# The cosine between an update and its gradient is about 0.7 for Adam, and 1 for SGD. Between the
# sketches of unrelated tensors it is 0, give or take 0.18.
_MIN_COSINE = 0.3


def _needs_first_updates(run: Run) -> str | None:
    if any(_has_first_updates(rank) for rank in run.ranks.values()):
        return None
    return f"no float32 weight was seen in an optimizer's first {_FIRST_UPDATES} updates"


@rank_summary
def _has_first_updates(rank: Rank) -> bool:
    return any(len(_first_cosines(each)) == _FIRST_UPDATES for each in weight_changes(rank))


@rule(
    "update-goes-uphill",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values, _needs_first_updates],
    explained_by=["schedule-spent"],
    also_reads=[Probe.MODULES],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An optimizer moves the weights along their gradients, and not against them.

    **Why it matters.** Each update raises the loss. A sign is wrong in the optimizer, or the
    learning rate is negative.

    ```python
    parameter.add_(parameter.grad, alpha=group["lr"])
    ```

    **Fix.** Subtract the update. If the loss is meant to rise, negate it or pass `maximize=True`.

    **Not reported.** Groups with `maximize=True`, and momentum that overshoots. It is `info` if
    other weights descend, as in a minimax game or with a Lagrange multiplier.
    """
    optimizers = weight_changes(rank)
    cosines = [_first_cosines(optimizer) for optimizer in optimizers]
    for optimizer, by_update in zip(optimizers, cosines, strict=True):
        means = [np.mean(values) for values in by_update.values()]
        if len(means) < _FIRST_UPDATES or min(means) < _MIN_COSINE:
            continue
        first = next(iter(by_update))
        has_adversary = any(
            min(next(iter(each.values()))) < -_MIN_COSINE for each in cosines if each
        )
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"{optimizer.declaration.subject} moves the weights along their gradients, "
            "which raises the loss.",
            sites=site(first.call) + site(optimizer.declaration, "the optimizer"),
            remedy="Subtract the update, with a positive rate. If the loss is meant to rise, "
            "negate it or pass maximize=True.",
            severity=Severity.INFO if has_adversary else None,
        )
        return


def _first_cosines(optimizer: OptimizerChanges) -> dict[Update, list[float]]:
    """Return, for the first updates that move weights, each one's cosine with its gradient."""
    if not optimizer.starts_afresh:
        return {}
    by_update: dict[Update, list[float]] = {}
    for history in optimizer.by_weight.values():
        for change in history[: 2 * _FIRST_UPDATES]:  # a warm-up begins at a rate of 0
            cosine = _cosine(change)
            if cosine is not None:
                by_update.setdefault(change.update, []).append(cosine)
    in_order = sorted(by_update, key=lambda update: update.call.seq)
    return {update: by_update[update] for update in in_order[:_FIRST_UPDATES]}


def _cosine(change: WeightChange) -> float | None:
    """Return a positive number if a change goes the other way than its group asks for."""
    if change.before is None or change.norm <= change.rounding:
        return None
    gradient = change.gradient.sketch
    lengths = change.norm * float(np.linalg.norm(gradient))
    if not 0 < lengths < np.inf:
        return None
    cosine = float(change.sketch @ gradient) / lengths
    return -cosine if change.group.get("maximize") else cosine
