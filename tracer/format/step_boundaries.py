"""What counts as a training step. docs/steps.md gives the definition.

The recorder predicts step numbers while it records, and the analyzer settles them afterwards. Both
decide by this file, so that they agree.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ranktrace._tracer.format.event_details import GraphNode

# Further updates within one step, by optimizers that have been updated in it. With more than
# this, the step's first optimizer is taken to have stopped.
_MOST_REPEATS = 16
# One change of the weights before there is an optimizer is initialisation, such as pruning.
FEWEST_STEPS_BY_HAND = 2


class UpdateFacts(NamedTuple):
    """One update of the weights, and what has happened since the update before it."""

    optimizers: frozenset[str]  # their labels
    follows_backward: bool
    follows_batch: bool  # from a DataLoader
    is_new_optimizer: bool  # it was constructed since then


_Step = list[UpdateFacts]


class StepGrouper:
    """Groups updates into steps as they come, for programs with one optimizer or several.

    A step lasts until its first optimizer is updated again. Other optimizers may be updated several
    times in it, as the critic is between two updates of a delayed actor, but not on a new batch.
    """

    def __init__(self) -> None:
        self.open: _Step = []  # the updates whose step may yet go on
        self._open_optimizers: set[str] = set()
        self._repeats = 0  # open updates by an optimizer that had an open update already
        self._last_step_optimizers: frozenset[str] = frozenset()  # of the last closed step
        self._closed_optimizers: set[str] = set()  # of all closed steps
        self._sets_with_repeats: set[frozenset[str]] = set()  # of each closed step that had repeats

    def add(self, update: UpdateFacts) -> list[int]:
        """Take the next update. Return the number of updates in each step that it closes."""
        if self.open and update.optimizers & self.open[0].optimizers:
            if self._repeats:
                self._sets_with_repeats.add(frozenset(self._open_optimizers))
            return self._close([self.open], still_open=[update])
        if update.is_new_optimizer:
            return self._close(self.steps_if_ended(), still_open=[update])
        is_repeat = bool(update.optimizers & self._open_optimizers)
        self._append(update)
        if is_repeat and (update.follows_batch or self._repeats > _MOST_REPEATS):
            *closed, last = self._split_open_updates(has_ended=False)
            return self._close(closed, still_open=last)
        return []

    def steps_if_ended(self) -> list[_Step]:
        """Return the steps that the open updates form if no optimizer of them is updated again."""
        if frozenset(self._open_optimizers) in self._sets_with_repeats:
            return [self.open]
        return self._split_open_updates(has_ended=True)

    def _append(self, update: UpdateFacts) -> None:
        if update.optimizers & self._open_optimizers:
            self._repeats += 1
        self._open_optimizers |= update.optimizers
        self.open.append(update)

    def _close(self, steps: Sequence[_Step], still_open: _Step) -> list[int]:
        for step in steps:
            self._last_step_optimizers = _optimizers_of(step)
            self._closed_optimizers |= self._last_step_optimizers
        self.open = []
        self._open_optimizers = set()
        self._repeats = 0
        for update in still_open:
            self._append(update)
        return [len(step) for step in steps]

    def _split_open_updates(self, *, has_ended: bool) -> list[_Step]:
        """Begin a step wherever an optimizer is repeated, or takes over from the ones before."""
        last_use: dict[str, int] = {}
        for index, update in enumerate(self.open):
            last_use.update(dict.fromkeys(update.optimizers, index))

        steps: list[_Step] = []
        previous = self._last_step_optimizers
        current: set[str] = set()
        for index, update in enumerate(self.open):
            is_used_again = any(last_use[name] > index for name in update.optimizers)
            is_last_phase = has_ended and not update.optimizers & self._closed_optimizers
            is_newcomer = bool(previous) and not update.optimizers & previous
            others_stop = current <= previous and all(last_use[name] < index for name in current)
            takes_over = (
                update.follows_backward
                and is_newcomer
                and others_stop
                and (is_used_again or is_last_phase)
            )
            if not steps or update.optimizers & current or takes_over:
                previous = frozenset(current) or previous
                current = set()
                steps.append([])
            steps[-1].append(update)
            current |= update.optimizers
        return steps


def _optimizers_of(step: _Step) -> frozenset[str]:
    return frozenset[str]().union(*(update.optimizers for update in step))


class UnappliedBackward(NamedTuple):
    """A backward pass whose gradients were cleared before any update."""

    # It was called from the same line as the next update's backward pass. None without an update.
    is_like_applied: bool | None
    reaches_inputs: bool | None  # it gives more than parameters a gradient; None if not known
    stays_on_batch: bool  # a DataLoader gave the step a batch, and gives the next backward none
    is_before_training: bool  # no update precedes it

    def may_end_a_step(self) -> bool:
        """Return False if the pass serves another purpose, such as calibration or an attack."""
        if self.is_like_applied is False and (self.is_before_training or self.reaches_inputs):
            return False
        is_plain_training = self.is_like_applied and self.reaches_inputs is False
        return bool(is_plain_training) or not self.stays_on_batch


def reaches_inputs(nodes: Iterable[GraphNode]) -> bool:
    """Return whether an autograd graph has a leaf that is no model's parameter."""
    return any("edges" not in node and "parameter" not in node for node in nodes)
