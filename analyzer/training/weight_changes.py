"""How each of an optimizer's first updates moved a few of its weights, as sketches show it.

A sketch is linear, so the sketch of a change is the difference of the sketches. That of a tensor of
up to 32 numbers holds those very numbers, with other signs and in another order.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import OptimizerEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._tracer.format.fingerprint import SKETCH_BUCKETS
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Reading tensors is slow. torch's own optimizers are right, so their first updates only show if the
# program adds to them. Any other is followed until a schedule is likely to have changed the rate.
_STEPS_OF_TORCH_OPTIMIZERS = 6
_STEPS_OF_CUSTOM_OPTIMIZERS = 160
_MAX_OPTIMIZERS = 4
_WEIGHTS_OF_EACH_GROUP = 8  # half are its smallest, and half its largest
# In 16 bits, rounding hides most of an update.
_DTYPES = ("float32", "float64")
# A sketch is summed in float32, so it is known to this share of the weight's norm.
_SKETCH_ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class WeightChange:
    """What one update did to one weight."""

    update: Update
    group: Mapping[str, Any]  # the hyperparameters that were applied to it
    gradient: RecordedTensor
    before: RecordedTensor | None  # None if unknown, or if the program changed the weight too
    after: RecordedTensor

    @property
    def elements(self) -> int:
        return int(math.prod(self.after.layout["shape"]))

    @property
    def is_exact(self) -> bool:
        """Whether the sketches hold the tensors' own numbers."""
        return self.elements <= SKETCH_BUCKETS and "whole_shape" not in self.after.layout

    @property
    def rounding(self) -> float:
        """The norm of a change that the sketches cannot tell from none."""
        return _SKETCH_ROUNDING * self.after.norm

    @property
    def sketch(self) -> np.ndarray:
        """The sketch of the new weight minus the old one, which must be known."""
        assert self.before is not None
        return np.asarray(self.after.sketch - self.before.sketch)

    @property
    def norm(self) -> float:
        """An estimate of the norm of the change."""
        return float(np.linalg.norm(self.sketch))


@dataclass(frozen=True)
class OptimizerChanges:
    """An optimizer, and for some of its weights every update that had a gradient for them."""

    declaration: OptimizerEvent
    by_weight: dict[TensorKey, list[WeightChange]]

    @property
    def is_custom(self) -> bool:
        """Whether the optimizer is known not to be one of torch's."""
        return bool(self.declaration.details.get("custom"))

    @property
    def starts_afresh(self) -> bool:
        """Whether it had no state before its first update, so that its state can be worked out."""
        return not self.declaration.details["states"]


@cached
def weight_changes(rank: Rank) -> list[OptimizerChanges]:
    """Return the changes that a rank's first optimizers made."""
    by_optimizer: dict[str, list[Update]] = {}
    for update in rank.updates:
        if len(update.inner_steps) == 1:
            by_optimizer.setdefault(update.inner_steps[0].subject, []).append(update)
    found = []
    for updates in list(by_optimizer.values())[:_MAX_OPTIMIZERS]:
        if declaration := optimizer_declaration(rank, updates[0]):
            is_custom = declaration.details.get("custom")
            count = _STEPS_OF_CUSTOM_OPTIMIZERS if is_custom else _STEPS_OF_TORCH_OPTIMIZERS
            found.append(OptimizerChanges(declaration, _follow(rank, declaration, updates[:count])))
    return found


def _follow(
    rank: Rank, declaration: OptimizerEvent, updates: list[Update]
) -> dict[TensorKey, list[WeightChange]]:
    group_numbers = _choose_weights(declaration, updates[0])
    changes: dict[TensorKey, list[WeightChange]] = {key: [] for key in group_numbers}
    previous: dict[TensorKey, RecordedTensor] = {}
    start = rank.steps[updates[0].step].events[0].seq - 1
    for update in updates:
        weights = update.outermost_step.tensors(Role.UPDATED_WEIGHT)
        gradients = update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
        groups = update.hyperparameters
        if not weights or not _shows_what_it_applied(update):
            break
        seen = _weights_seen(rank, start, update)
        for key, number in group_numbers.items():
            if key not in weights or key not in gradients or number >= len(groups):
                continue
            after, gradient = weights[key], gradients[key]
            if gradient.layout == after.layout and gradient.is_finite and after.is_finite:
                readings = [each[key] for each in (previous, *seen) if key in each]
                before = _undisputed([each for each in readings if each.layout == after.layout])
                changes[key].append(WeightChange(update, groups[number], gradient, before, after))
        previous = weights
        start = update.call.last_seq
    return changes


def _shows_what_it_applied(update: Update) -> bool:
    """Return whether the recorded gradients and rates are those that the optimizer worked with."""
    groups = update.hyperparameters
    if update.uses_grad_scaler and any(group.get("fused") for group in groups):
        return False  # it is given the gradients while they still carry the loss scale
    groups_after = update.inner_steps[0].outcome.get("groups_after", groups)
    return [group.get("lr") for group in groups] == [group.get("lr") for group in groups_after]


def _choose_weights(declaration: OptimizerEvent, update: Update) -> dict[TensorKey, int]:
    """Return the weights to follow, each with the number of its parameter group."""
    gradients = update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
    chosen: dict[TensorKey, int] = {}
    for number, members in enumerate(declaration.details["parameters"]):
        sizes = {}
        for owner, name in members:
            gradient = gradients.get((owner, name))
            if (
                gradient
                and gradient.layout["dtype"] in _DTYPES
                and 0 not in gradient.layout["shape"]
            ):
                sizes[owner, name] = math.prod(gradient.layout["shape"])
        by_size = sorted(sizes, key=sizes.__getitem__)
        half = _WEIGHTS_OF_EACH_GROUP // 2
        chosen |= dict.fromkeys(by_size[:half] + by_size[-half:], number)
    return chosen


def _weights_seen(rank: Rank, start: int, update: Update) -> list[dict[TensorKey, RecordedTensor]]:
    """Return the weights as each training pass since a sequence number saw them."""
    end = update.call.last_seq
    forwards = between(rank.of_kind(Kind.FORWARD), start, end)
    passes = [forward for forward in forwards if forward.details["grad"]]
    seen = {}  # by the hashes of all weights, which the passes of an accumulation share
    for call in [*passes, *between(rank.of_kind(Kind.BACKWARD), start, end)]:
        rollups = call.rollups(Role.WEIGHT)
        if rollups and rollups not in seen:
            seen[rollups] = call.tensors(Role.WEIGHT)
    return list(seen.values())


def _undisputed(readings: list[RecordedTensor]) -> RecordedTensor | None:
    """Return a weight if all readings agree. They do not under SAM, weight noise or a clamp."""
    is_one_value = len({reading.hash for reading in readings}) == 1
    return readings[0] if is_one_value and readings[0].is_finite else None
