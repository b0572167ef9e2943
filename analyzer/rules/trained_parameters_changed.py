"""Compares which weights and buffers change in training with those that do in a good run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.check.baseline.trained_tensors import TrainedTensors, trained_tensors
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind

# A tensor whose training stops must go without a gradient in at least this many last updates.
_MIN_IDLE_STEPS = 2


class _IdleReason(StrEnum):
    """Why a tensor does not change. The values are used in messages."""

    FROZEN = "frozen"
    NO_OPTIMIZER = "in no optimizer"
    NO_GRADIENT = "given no gradient"
    ZERO_GRADIENTS = "given only zero gradients"
    NEVER_CHANGED = "never changed"  # for what the program updates by hand


_REMEDIES = {
    _IdleReason.FROZEN: "See that only what should stay fixed has requires_grad=False.",
    _IdleReason.NO_OPTIMIZER: "Build the optimizer from all that should train, after the model.",
    _IdleReason.NO_GRADIENT: "Look for a detach(), a no_grad(), or an output that misses the loss.",
    _IdleReason.ZERO_GRADIENTS: "Look for a factor of zero or a mask between them and the loss.",
    _IdleReason.NEVER_CHANGED: "See that the code which should update them runs, and writes in "
    "place.",
}


class _IdleSince(NamedTuple):
    reason: _IdleReason
    step: int


@baseline_rule(
    "trained-parameters-changed",
    Category.UPDATE,
    explained_by=[
        "update",
        "sync",
        "numerics",
        "updates-round-away",
        "gather-cuts-gradient",
        "training-in-eval-mode",
        "evaluation-in-train-mode",
        "ties-changed",
        "mode-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Parameters that learn in the good run stay as they are, or fixed ones change.

    This covers what an optimizer trains, and what the program updates by hand: an averaged copy, a
    target network, a buffer.

    **Why it matters.** The rest of the model makes up for a part that does not learn, so the loss
    falls all the same. A teacher or a backbone that should be fixed loses what it knew.

    **Fix.** The finding says whether they are frozen, in no optimizer, or given no gradient.

    **Not reported.** Experts that the data happens not to reach, and a part that is unfrozen in a
    step that the other run never came to.
    """
    current = trained_tensors(pair.current)
    good = trained_tensors(pair.good)
    tensors = pair.current.weights | pair.current.buffers
    shared = [key for key in tensors if key in current.last_read and key in good.last_read]
    is_routed = current.has_sporadic_gradients or good.has_sporadic_gradients

    idle_now = _IdleFinder(pair.runs, subject=current, reference=good, is_routed=is_routed)
    idle: dict[_IdleSince, list[TensorKey]] = defaultdict(list)
    for key in shared:
        if since := idle_now.never_trained(key) or idle_now.no_longer_trained(key):
            idle[since].append(key)
    for since, keys in idle.items():
        yield _report_idle(pair, keys, since)

    idle_before = _IdleFinder(pair.runs, subject=good, reference=current, is_routed=is_routed)
    if newly_trained := [key for key in shared if idle_before.never_trained(key)]:
        yield _report_newly_trained(pair, newly_trained)


@dataclass(frozen=True)
class _IdleFinder:
    """Finds tensors that change in the `reference` run, and stay as they are in the `subject`."""

    runs: RunPair
    subject: TrainedTensors
    reference: TrainedTensors
    is_routed: bool  # the data decides which tensors get gradients, as in a mixture of experts

    def never_trained(self, key: TensorKey) -> _IdleSince | None:
        """Return why a tensor never learns, and the step from which it should have."""
        subject = self.subject
        reference = self.reference
        if key in subject.trained_in or not self._is_due(key):
            return None
        start = reference.first_step_of(key)
        changes_anyway = key in subject.first_change

        if key not in reference.trained_in:  # the reference updates it by hand
            if changes_anyway:
                return None
            is_newly_frozen = key in subject.frozen_by and key not in reference.frozen_by
            reason = _IdleReason.FROZEN if is_newly_frozen else _IdleReason.NEVER_CHANGED
            return _IdleSince(reason, start)

        # It may be trained on another rank, which has that share of the optimizer or that slice.
        if changes_anyway and (key not in subject.in_optimizer or not self.runs.same_layout):
            return None
        reason = self._reason(key)
        if reason in (_IdleReason.FROZEN, _IdleReason.NO_OPTIMIZER) or self._is_always_due(key):
            return _IdleSince(reason, start)
        return None

    def no_longer_trained(self, key: TensorKey) -> _IdleSince | None:
        """Return why a tensor stops learning in mid-run, and the first step without it."""
        if key not in self.subject.trained_in or not self._is_due(key):
            return None
        idle_steps = self.subject.steps_after_training(key)
        if len(idle_steps) < _MIN_IDLE_STEPS or not self._is_always_due(key):
            return None
        return _IdleSince(self._reason(key), idle_steps[0])

    def _is_due(self, key: TensorKey) -> bool:
        """Return whether the reference changes a tensor at a point that the subject reaches."""
        start = self.reference.first_step_of(key)
        if key not in self.reference.first_change or start > self.subject.last_read[key]:
            return False
        if start > 1 and not (self.runs.same_data_size and self.runs.same_start):
            return False  # a stage of training that begins with an epoch, and so in another step
        return key not in self.subject.empty_shards or key in self.subject.frozen_by

    def _is_always_due(self, key: TensorKey) -> bool:
        """Return whether a tensor should get a gradient in every step, whatever the data."""
        return not self.is_routed and self.reference.is_trained_in_every_step(key)

    def _reason(self, key: TensorKey) -> _IdleReason:
        if key in self.subject.frozen_by:
            return _IdleReason.FROZEN
        if key not in self.subject.in_optimizer:
            return _IdleReason.NO_OPTIMIZER
        if key in self.subject.with_gradient and key not in self.subject.trained_in:
            return _IdleReason.ZERO_GRADIENTS
        return _IdleReason.NO_GRADIENT


def _report_idle(pair: RankPair, keys: list[TensorKey], since: _IdleSince) -> Change:
    names = names_of(keys)
    model, _ = keys[0]
    are, they_change = ("are", "they change") if len(keys) > 1 else ("is", "it changes")
    return Change(
        topic=since.reason,
        step=since.step,
        tensors=names,
        message=f"{some_of(names)} of {model} {are} {since.reason}. In the good run {they_change}.",
        sites=_idle_sites(pair, keys[0], since),
        remedy=_REMEDIES[since.reason],
    )


def _report_newly_trained(pair: RankPair, keys: list[TensorKey]) -> Change:
    current = trained_tensors(pair.current)
    names = names_of(keys)
    model, _ = keys[0]
    step = min(current.first_step_of(key) for key in keys)
    if keys[0] in current.trained_in:
        sites = _optimizer_sites(pair, step)
    else:
        sites = _update_by_hand_sites(pair, model, step)
    change, they_stay = ("change", "they stay") if len(names) > 1 else ("changes", "it stays")
    return Change(
        topic="not fixed",
        step=step,
        tensors=names,
        message=f"{some_of(names)} of {model} {change} in training. In the good run {they_stay} "
        "fixed.",
        sites=sites,
        remedy="Freeze what should stay fixed and leave it out of the optimizer, or detach it.",
    )


def _idle_sites(pair: RankPair, key: TensorKey, since: _IdleSince) -> list[Site]:
    if since.reason in (_IdleReason.NO_GRADIENT, _IdleReason.ZERO_GRADIENTS):
        return pair.call_sites(since.step, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
    if since.reason == _IdleReason.NEVER_CHANGED:
        model, _ = key
        return _update_by_hand_sites(pair, model, since.step)
    sites = _optimizer_sites(pair, since.step)
    if since.reason == _IdleReason.FROZEN:
        freezing = trained_tensors(pair.current).frozen_by[key]
        if freezing.kind != Kind.MODEL:  # which only says that it was frozen from the start
            return site(freezing, "freezes") + sites
    return sites


def _optimizer_sites(pair: RankPair, step: int) -> list[Site]:
    construction = pair.first_site(Kind.OPTIMIZER)
    return construction + pair.call_sites(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD)


def _update_by_hand_sites(pair: RankPair, model: str, step: int) -> list[Site]:
    """Return the lines near which the program probably updates a model by hand.

    An update by hand leaves no event. It usually follows the optimizer's, so show that first.
    """
    uses = [call for call in pair.current.forwards if pair.current.model(call.subject) == model]
    return (
        pair.call_sites(step, Kind.OPTIMIZER_STEP)
        + site_of_first(uses)
        + pair.call_sites(step, Kind.BACKWARD)
    )
