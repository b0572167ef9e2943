"""The history of the gradients that one update applies, from backward to `zero_grad()`.

Gradients are made by a backward pass and accumulated by more. They may then be reduced over the
ranks, unscaled and clipped, before an update applies them and they are cleared. A rule that asks
in which order these things happened starts from `gradient_history(rank, update)`.

Histories that go wrong across updates are in `gradient_reuse.py` and `gradient_discards.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    ClipEvent,
    CollectiveEvent,
    Event,
    KindDetails,
    KindOutcome,
    between,
    hashes_of,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.applied_backwards import applied_backwards
from ranktrace._tracer.format.event_details import CallOutcome, ScalerOptimizerDetails
from ranktrace._tracer.format.vocabulary import Kind, Role

_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
# A call with a limit this high, or an infinite one, is there only to measure the norm.
_MEASURING_LIMIT = 1e6


class GradientStage(StrEnum):
    """Something that happens to a gradient, in the order of a correct training step."""

    MADE = "made"
    ACCUMULATED = "accumulated"  # a further backward pass added to it
    REDUCED = "reduced"
    UNSCALED = "unscaled"  # by `GradScaler.unscale_()`
    CLIPPED = "clipped"
    APPLIED = "applied"
    CLEARED = "cleared"  # by `zero_grad()`, after the update
    DISCARDED = "discarded"  # by `zero_grad()` before the update, or by a skipped update


class GradientChange(NamedTuple):
    """One entry of a gradient's timeline."""

    stage: GradientStage
    call: Event


@dataclass(frozen=True, slots=True)
class GradientHistory:
    """What happened to one update's gradients. Each property is worked out when it is asked for.

    The trace does not say which parameters a clip or a collective was given. So those that lie
    between the backward pass and the update are listed, even if they are for another optimizer.
    """

    rank: Rank
    update: Update
    last_backward: BackwardEvent  # before the update, in its step

    @property
    def step(self) -> Step:
        """The training step of the update."""
        return self.rank.steps[self.update.step]

    @property
    def backwards(self) -> list[BackwardEvent]:
        """The backward passes whose gradients the update applies, in order."""
        return applied_backwards(self.rank, self.step, [self.update])

    @property
    def reductions(self) -> list[CollectiveEvent]:
        """The reducing collectives from the start of the last backward pass to the update."""
        collectives = self.step.of_kind(Kind.COLLECTIVE)
        in_range = between(collectives, self.last_backward.seq, self.update.call.last_seq)
        return [call for call in in_range if call.subject in _REDUCTIONS]

    @property
    def unscale_calls(self) -> list[Event[ScalerOptimizerDetails, CallOutcome]]:
        """The calls of `unscale_()`, for any optimizer, between backward and the update."""
        return self._since_backward(Kind.UNSCALE)

    @property
    def clips(self) -> list[ClipEvent]:
        """The calls of torch's clipping functions between backward and the update."""
        return self._since_backward(Kind.CLIP)

    @property
    def early_zero_grads(self) -> list[Event]:
        """The calls of `zero_grad()`, of any optimizer, between backward and the update."""
        return self._since_backward(Kind.ZERO_GRAD)

    @property
    def clearing_call(self) -> Event | None:
        """The optimizer's first `zero_grad()` after the update, in this step or the next.

        Gradients that are cleared in another way, as by `model.zero_grad()`, show no call.
        """
        for step in self.rank.steps[self.update.step : self.update.step + 2]:
            for call in between(step.of_kind(Kind.ZERO_GRAD), self.update.call.last_seq):
                if call.subject in self.update.optimizers:
                    return call
        return None

    @property
    def norm_after_backward(self) -> float:
        """The norm of the optimizer's gradients as backward left them.

        If the optimizer holds master copies, it is the norm of all gradients.
        """
        norms = self.last_backward.column(Role.GRADIENT, "norm")
        own = [norms[key] for key in self.update.gradients("norm") if key in norms]
        return math.hypot(*(own or norms.values()))

    @property
    def applied_norm(self) -> float:
        """The norm of the gradients as the update applied them, or 0 if it applied none."""
        return math.hypot(*self.update.gradients("norm").values())

    @property
    def is_applied_as_made(self) -> bool:
        """Whether each applied gradient has the very bits that backward left."""
        made = self.last_backward.hashes(Role.GRADIENT)
        return all(made.get(key) == value for key, value in hashes_of(self.update.applied).items())

    def is_unscaled_before(self, event: Event) -> bool:
        """Return whether `unscale_()` was called for this update's optimizer before an event."""
        return any(call.seq < event.seq for call in self._own_unscale_calls())

    def timeline(self) -> list[GradientChange]:
        """Return all that happened to the gradients, in the order in which the calls began."""
        backwards = self.backwards
        optimizers = self.update.optimizers
        discards = [call for call in self.early_zero_grads if call.subject in optimizers]
        calls_by_stage: dict[GradientStage, Sequence[Event]] = {
            GradientStage.MADE: backwards[:1],
            GradientStage.ACCUMULATED: backwards[1:],
            GradientStage.REDUCED: self.reductions,
            GradientStage.UNSCALED: self._own_unscale_calls(),
            GradientStage.CLIPPED: [clip for clip in self.clips if limits_gradients(clip)],
            GradientStage.DISCARDED: discards,
        }
        changes = []
        for stage, calls in calls_by_stage.items():
            changes += [GradientChange(stage, call) for call in calls]
        if self.update.skipped:
            changes.append(GradientChange(GradientStage.DISCARDED, self.update.call))
        elif not discards:
            changes.append(GradientChange(GradientStage.APPLIED, self.update.inner_steps[0]))
        if clearing_call := self.clearing_call:
            changes.append(GradientChange(GradientStage.CLEARED, clearing_call))
        # A closure's backward runs inside the update, so the update counts when it returns.
        return sorted(changes, key=_time_of)

    def _since_backward(
        self, kind: Kind[KindDetails, KindOutcome]
    ) -> list[Event[KindDetails, KindOutcome]]:
        return self.step.between(self.last_backward, self.update.call, kind)

    def _own_unscale_calls(self) -> list[Event]:
        optimizers = self.update.optimizers
        return [call for call in self.unscale_calls if call.details["optimizer"] in optimizers]


def gradient_history(rank: Rank, update: Update) -> GradientHistory | None:
    """Return the history of an update's gradients, or None if its step has no backward before."""
    backward = rank.steps[update.step].last_before(update.call, Kind.BACKWARD)
    return GradientHistory(rank, update, backward) if backward else None


def limits_gradients(clip: ClipEvent) -> bool:
    """Return whether a clipping call is meant to clip, and not only to measure the norm.

    A call whose limit is unknown is taken to clip.
    """
    return (clip.details["limit"] or 0) < _MEASURING_LIMIT


def _time_of(change: GradientChange) -> int:
    if change.stage in (GradientStage.APPLIED, GradientStage.DISCARDED):
        return change.call.last_seq
    return change.call.seq
