"""The history of the gradients that one update applies, from its last backward pass on.

Gradients may be unscaled, clipped or cleared before an update applies them. A rule that asks in
which order these things happened starts from `gradient_history(rank, update)`.

What happens between the passes that accumulate them is in `accumulation.py`. Histories that go
wrong across updates are in `gradient_reuse.py` and `gradient_discards.py`.
"""

import math
from dataclasses import dataclass

from ranktrace._analyzer.trace.events import (
    BackwardEvent,
    ClipEvent,
    Event,
    KindDetails,
    KindOutcome,
    hashes_of,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.event_details import CallOutcome, ScalerOptimizerDetails
from ranktrace._tracer.format.vocabulary import Kind, Role

# A call with a limit this high, or an infinite one, is there only to measure the norm.
_MEASURING_LIMIT = 1e6


@dataclass(frozen=True, slots=True)
class GradientHistory:
    """What happened to one update's gradients. Each property is worked out when it is asked for.

    The trace does not say which parameters a clip was given. So those that lie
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
