"""Finds gradients that are erased before an update has applied them.

One discard is often a guard against a bad batch. The rule `gradients-discarded` decides how many
make a fault.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.trace.events import BackwardEvent, Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.gradient_history import GradientHistory, gradient_history
from ranktrace._analyzer.training.update_effects import UpdateEffect, weight_hashes_in
from ranktrace._tracer.format.vocabulary import Kind, Role


class DiscardedBackward(NamedTuple):
    """A backward pass whose finite gradients were erased with no update. It ends a skipped step."""

    step: int
    backward: BackwardEvent

    def erased_by(self, rank: Rank) -> Event | None:
        """Return the next step's first `zero_grad()`, if it has one."""
        calls = rank.steps[self.step + 1].of_kind(Kind.ZERO_GRAD)
        return calls[0] if calls else None


def discarded_backwards(steps: Iterable[Step]) -> list[DiscardedBackward]:
    """Return the discarded backward passes of some steps. An overflow is not counted."""
    discarded = []
    for step in steps:
        if step.ending != StepEnding.SKIPPED or step.updates or step.last is None:
            continue
        if not step.last.nonfinite(Role.GRADIENT):
            discarded.append(DiscardedBackward(step.number, step.last))
    return discarded


def emptied_updates(rank: Rank, effects: Iterable[UpdateEffect]) -> list[GradientHistory]:
    """Return the histories of the updates whose gradients were erased after backward made them."""
    emptied = []
    for effect in effects:
        if effect.with_nonzero_gradient or keys_of(effect.update.applied, "nonfinite"):
            continue
        history = gradient_history(rank, effect.update)
        if history is None or history.last_backward.nonzero(Role.GRADIENT).isdisjoint(effect.held):
            continue
        # An optimizer that shows no gradient and yet moves weights took them to a master copy.
        if effect.with_gradient or not _moves_weights(history.step, effect.update):
            emptied.append(history)
    return emptied


def _moves_weights(step: Step, update: Update) -> bool:
    before = weight_hashes_in(step)
    after = update.weights("hash")
    return any(key in before and before[key] != value for key, value in after.items())
