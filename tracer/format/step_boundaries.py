"""What counts as a step. The recorder and the analyzer both go by this, as docs/steps.md says."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# Further updates within one step, by optimizers that have been updated in it. With more than
# this, the step's first optimizer is taken to have stopped.
_MOST_REPEATS = 16
# One change of the weights before there is an optimizer is initialisation, such as pruning.
FEWEST_STEPS_BY_HAND = 2


class UpdateFacts(NamedTuple):
    """One update, and what has happened since the update before it."""

    optimizers: frozenset[str]
    follows_backward: bool
    follows_batch: bool  # from a DataLoader
    is_new_optimizer: bool  # it was constructed since then


class StepGrouper:
    """Groups updates into steps as they come.

    A step lasts until its first optimizer is updated again. Others may be updated several times
    in it, as a delayed actor is, but not on a new batch.
    """

    def __init__(self) -> None:
        self.open: list[UpdateFacts] = []  # the updates whose step may yet go on
        self._in_open: set[str] = set()
        self._repeats = 0
        self._previous: frozenset[str] = frozenset()  # the optimizers of the last closed step
        self._used: set[str] = set()  # and of all closed steps
        self._repeating: set[frozenset[str]] = set()  # and of those with repeats

    def add(self, turn: UpdateFacts) -> list[int]:
        """Return how many updates each step has that this one closes."""
        if self.open and turn.optimizers & self.open[0].optimizers:
            if self._repeats:
                self._repeating.add(frozenset(self._in_open))
            return self._close([self.open], [turn])
        if turn.is_new_optimizer:
            return self._close(self.as_if_ended(), [turn])
        is_repeat = bool(turn.optimizers & self._in_open)
        self._append(turn)
        if is_repeat and (turn.follows_batch or self._repeats > _MOST_REPEATS):
            *closed, last = self._without_repeats(has_ended=False)
            return self._close(closed, last)
        return []

    def as_if_ended(self) -> list[list[UpdateFacts]]:
        """The steps that the open updates are, if none of their optimizers is updated again."""
        if frozenset(self._in_open) in self._repeating:
            return [self.open]
        return self._without_repeats(has_ended=True)

    def _append(self, turn: UpdateFacts) -> None:
        self._repeats += bool(turn.optimizers & self._in_open)
        self._in_open |= turn.optimizers
        self.open.append(turn)

    def _close(self, steps: Sequence[list[UpdateFacts]], rest: list[UpdateFacts]) -> list[int]:
        for step in steps:
            self._previous = _optimizers_of(step)
            self._used |= self._previous
        self.open, self._in_open, self._repeats = [], set(), 0
        for turn in rest:
            self._append(turn)
        return [len(step) for step in steps]

    def _without_repeats(self, *, has_ended: bool) -> list[list[UpdateFacts]]:
        """Begin a step wherever an optimizer is repeated, or takes over from the ones before."""
        last_use = {name: index for index, turn in enumerate(self.open) for name in turn.optimizers}
        steps: list[list[UpdateFacts]] = []
        previous = self._previous
        current: set[str] = set()
        for index, turn in enumerate(self.open):
            goes_on = any(last_use[name] > index for name in turn.optimizers)
            is_last_phase = has_ended and not turn.optimizers & self._used
            takes_over = (
                turn.follows_backward
                and (goes_on or is_last_phase)
                and previous
                and not turn.optimizers & previous
                and current <= previous
                and all(last_use[name] < index for name in current)
            )
            if not steps or turn.optimizers & current or takes_over:
                previous = frozenset(current) or previous
                current = set()
                steps.append([])
            steps[-1].append(turn)
            current |= turn.optimizers
        return steps


def _optimizers_of(turns: Iterable[UpdateFacts]) -> frozenset[str]:
    return frozenset(name for turn in turns for name in turn.optimizers)


class DiscardedBackward(NamedTuple):
    """A backward pass whose gradients were cleared before any update."""

    is_like_applied: bool | None  # called from where the next update's is; None if there is none
    reaches_inputs: bool | None  # gives more than parameters a gradient; None if that is not known
    stays_on_batch: bool  # a DataLoader gave the step a batch, and gives the next backward none
    is_before_training: bool  # no update precedes it

    def may_end_a_step(self) -> bool:
        """False where it serves something else, such as a calibration or an adversarial input."""
        if self.is_like_applied is False and (self.is_before_training or self.reaches_inputs):
            return False
        is_plain_training = self.is_like_applied and self.reaches_inputs is False
        return bool(is_plain_training) or not self.stays_on_batch


def reaches_inputs(nodes: Iterable[dict[str, Any]]) -> bool:
    """Whether an autograd graph has a leaf that is no model's parameter."""
    return any("edges" not in node and "parameter" not in node for node in nodes)
