"""Finds gradients that outlive the update that they were made for.

Values decide, and not calls of `zero_grad()`, since programs clear gradients in many ways. The
recorder reads each `.grad` as a backward pass begins (the *carried* gradient) and as it ends.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.trace.events import BackwardEvent, Event, hashes_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.optimizers import highest_rate
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    update_effects,
    weight_hashes_in,
)
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# How many earlier updates, with no backward between, an update is compared with. A bound keeps the
# search linear where each parameter has an optimizer of its own.
_MAX_UPDATES_COMPARED = 17


class StaleGradients(NamedTuple):
    """A backward pass added to gradients that had already been applied."""

    parameters: list[TensorKey]
    backward: BackwardEvent
    update: Update | None  # applies them again; None where the program updates by hand


class LeftoverGradients(NamedTuple):
    """A backward pass for one optimizer left gradients that another optimizer's update applied."""

    parameters: list[TensorKey]
    left_by: BackwardEvent  # the backward pass for the other optimizer
    backward: BackwardEvent  # adds to them
    update: Update


class ReappliedGradients(NamedTuple):
    """Two updates applied the very same gradients, with no backward pass between."""

    parameters: list[TensorKey]
    first: Update
    second: Update


def first_stale_gradients(rank: Rank) -> StaleGradients | None:
    """Return the first case of gradients that were applied, added to, and applied again."""
    return _first_stale_with_optimizer(rank) or _first_stale_by_hand(rank)


def _first_stale_with_optimizer(rank: Rank) -> StaleGradients | None:
    effects = {}
    for effect in update_effects(rank):
        if not _only_accumulates(effect):
            effects[effect.update.call] = effect
    calls = [*rank.of_kind(Kind.BACKWARD), *rank.of_kind(Kind.ZERO_GRAD), *effects]
    tracker = _AppliedGradients()
    for call in sorted(calls, key=lambda call: call.last_seq):
        if call.kind == Kind.ZERO_GRAD:
            tracker.note_zero_grad()
        elif call.kind == Kind.BACKWARD:
            tracker.note_backward(call)
        elif stale := tracker.note_update(effects[call]):
            return stale
    return None


def _only_accumulates(effect: UpdateEffect) -> bool:
    """Return whether an optimizer had gradients and a learning rate, and yet moved no weight."""
    nonzero = effect.with_nonzero_gradient
    return bool(nonzero) and effect.unmoved == nonzero and highest_rate(effect.update) > 0


class _AppliedGradients:
    """Follows each applied gradient until it is cleared, or a backward pass adds to it."""

    def __init__(self) -> None:
        # The hashes of applied gradients that no backward has added to since.
        self._applied: dict[TensorKey, int] = {}
        # Updates that are not yet in `_applied`. Their hashes are read only if a gradient survives.
        self._pending: list[UpdateEffect] = []
        # Applied gradients that were added to, each with the backward pass that did it.
        self._stale: dict[TensorKey, Event] = {}
        self._saw_zero_grad = False  # since the last update

    def note_zero_grad(self) -> None:
        self._saw_zero_grad = True

    def note_update(self, effect: UpdateEffect) -> StaleGradients | None:
        """Note an update, and return the stale gradients that it applies, if any."""
        reapplied = [key for key in self._stale if key in effect.with_nonzero_gradient]
        if reapplied:
            return StaleGradients(reapplied, self._stale[reapplied[0]], effect.update)
        self._pending.append(effect)
        self._saw_zero_grad = False
        return None

    def note_backward(self, backward: BackwardEvent) -> None:
        carried = backward.nonzero(Role.CARRIED_GRADIENT)
        if not carried:
            self._applied = {}
            self._pending = []
            self._stale = {}
            return
        self._read_pending()
        before = backward.hashes(Role.CARRIED_GRADIENT)
        after = backward.hashes(Role.GRADIENT)
        self._stale = {key: cause for key, cause in self._stale.items() if key in carried}
        still_applied = {}
        for key, applied_hash in self._applied.items():
            if key not in carried:
                continue
            # Some optimizers change a gradient as they apply it, so another hash alone does not
            # show that it was cleared.
            if self._saw_zero_grad and before[key] != applied_hash:
                continue
            if key in after and after[key] != before[key]:
                self._stale[key] = backward
            if key not in self._stale:
                still_applied[key] = before[key]
        self._applied = still_applied

    def _read_pending(self) -> None:
        for effect in self._pending:
            for key, value in hashes_of(effect.update.applied).items():
                if key in effect.with_nonzero_gradient:
                    self._applied[key] = value
        self._pending = []


def _first_stale_by_hand(rank: Rank) -> StaleGradients | None:
    """Look in steps without an optimizer, where a changed weight shows that a gradient was used."""
    for step, following in pairwise(rank.steps):
        if step.ending != StepEnding.BY_HAND or following.ending != StepEnding.BY_HAND:
            continue
        earlier = step.of_kind(Kind.BACKWARD)
        later = following.of_kind(Kind.BACKWARD)
        if not earlier or not later:
            continue
        accumulated = _accumulated_across(earlier[-1], later[0])
        if not accumulated:
            continue
        before = weight_hashes_in(step)
        after = weight_hashes_in(following)
        stale = [key for key in accumulated if key in after and before.get(key) != after[key]]
        if stale:
            return StaleGradients(stale, later[0], None)
    return None


def leftover_gradients(rank: Rank) -> Iterator[LeftoverGradients]:
    """Yield each update that applies what a backward pass for the previous optimizer left.

    In a GAN, the generator's backward pass leaves such gradients in the discriminator.
    """
    for previous, effect in pairwise(update_effects(rank)):
        other_call = previous.update.call
        update = effect.update
        left_by = rank.steps[other_call.step].last_before(other_call, Kind.BACKWARD)
        backwards = rank.steps[update.step].between(other_call, update.call, Kind.BACKWARD)
        if not left_by or not backwards or left_by.stack == backwards[0].stack:
            continue
        never_cleared = effect.with_nonzero_gradient - previous.held
        for backward in backwards:
            never_cleared &= backward.nonzero(Role.CARRIED_GRADIENT)
        accumulated = _accumulated_across(left_by, backwards[0])
        leftovers = [key for key in accumulated if key in never_cleared]
        if leftovers:
            yield LeftoverGradients(leftovers, left_by, backwards[0], update)


def _accumulated_across(earlier: Event, later: Event) -> list[TensorKey]:
    """Return the gradients that one backward pass left, and to which a later one added."""
    nonzero = later.nonzero(Role.CARRIED_GRADIENT)
    if not nonzero:
        return []
    left = earlier.hashes(Role.GRADIENT)
    after = later.hashes(Role.GRADIENT)
    accumulated = []
    for key, carried in later.hashes(Role.CARRIED_GRADIENT).items():
        was_added_to = key in after and after[key] != carried
        if key in nonzero and left.get(key) == carried and was_added_to:
            accumulated.append(key)
    return accumulated


def first_reapplied_gradients(rank: Rank) -> ReappliedGradients | None:
    """Return the first two updates that apply the same gradients with no backward pass between."""
    backward_starts = [backward.seq for backward in rank.of_kind(Kind.BACKWARD)]
    backwards_so_far = 0
    since_backward: list[UpdateEffect] = []
    for effect in update_effects(rank):
        count = bisect_left(backward_starts, effect.update.call.last_seq)
        if count > backwards_so_far:
            backwards_so_far = count
            since_backward = []
        for earlier in since_backward[-_MAX_UPDATES_COMPARED:]:
            shared = sorted(earlier.with_nonzero_gradient & effect.with_nonzero_gradient)
            if shared and _have_same_gradients(earlier.update, effect.update, shared):
                return ReappliedGradients(shared, earlier.update, effect.update)
        since_backward.append(effect)
    return None


def _have_same_gradients(first: Update, second: Update, parameters: list[TensorKey]) -> bool:
    first_hashes = first.gradients("hash")
    second_hashes = second.gradients("hash")
    return all(first_hashes[key] == second_hashes[key] for key in parameters)
