"""Tells what each call of an optimizer came to: an update, a skipped update, or nothing.

One update can be several nested calls: `GradScaler.step()` around a framework's wrapper around
torch's optimizer. `steps.py` builds training steps from the updates that are found here.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ranktrace._analyzer.trace.events import (
    Event,
    KindDetails,
    KindOutcome,
    OptimizerStepEvent,
    keys_of,
)
from ranktrace._tracer.format.reading.digests import Digest, TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEP_KINDS = (Kind.OPTIMIZER_STEP, Kind.SCALER_STEP)


@dataclass(frozen=True, slots=True)
class Update:
    """One outermost call that changed weights, or that a loss scaler kept from doing so."""

    call: Event
    inner_steps: tuple[
        OptimizerStepEvent, ...
    ]  # of the optimizers that do the work inside any wrappers
    optimizers: frozenset[str]  # the labels of these optimizers and of their wrappers

    @property
    def skipped(self) -> bool:
        """Whether no optimizer ran, as after an overflow."""
        return not self.inner_steps

    @property
    def step(self) -> int:
        """The number of the training step that the update belongs to."""
        return self.call.step

    def gradients(self, field: str) -> dict[TensorKey, Any]:
        """Return one field, such as `norm`, of the fingerprint of each applied gradient."""
        values: dict[TensorKey, Any] = {}
        for step in self.inner_steps:
            if not _closure_only_clears(step):
                values |= step.column(Role.APPLIED_GRADIENT, field)
        return values

    def weights(self, field: str) -> dict[TensorKey, Any]:
        """Return one field of the fingerprint of each weight after the update."""
        return self.outermost_step.column(Role.UPDATED_WEIGHT, field)

    def weight(self, key: TensorKey) -> RecordedTensor:
        """Return one of the optimizer's weights as the update left it."""
        owner, _ = key
        return self.outermost_step.tensors(Role.UPDATED_WEIGHT, owner)[key]

    @property
    def applied(self) -> list[Digest]:
        """The digests of the applied gradients."""
        digests = []
        for step in self.inner_steps:
            if not _closure_only_clears(step):
                digests += step.digests(Role.APPLIED_GRADIENT)
        return digests

    @property
    def gradient_norm(self) -> float | None:
        """The L2 norm of the applied gradients: NaN if one is not finite, None if none is known."""
        applied = self.applied
        if keys_of(applied, "nonfinite"):
            return math.nan
        count = len(keys_of(applied, "keys"))
        if count < sum(digest.tensor_count for digest in applied):  # optimizers share a parameter
            return math.hypot(*self.gradients("norm").values())
        return math.hypot(*[digest.norm for digest in applied]) if count else None

    @property
    def uses_grad_scaler(self) -> bool:
        """Whether the update goes through `GradScaler.step()`."""
        return self.call.kind == Kind.SCALER_STEP or any(self.call.descendants(Kind.SCALER_STEP))

    @property
    def outermost_step(self) -> Event:
        """The outermost `optimizer.step()`, or the scaler's call if that skipped the update."""
        if self.call.kind == Kind.OPTIMIZER_STEP:
            return self.call
        return next(self.call.descendants(Kind.OPTIMIZER_STEP), self.call)

    @property
    def hyperparameters(self) -> list[dict[str, Any]]:
        """The hyperparameters as applied: one dictionary for each parameter group."""
        return list(self.inner_steps[0].details["groups"]) if self.inner_steps else []


def find_updates(events: Iterable[Event]) -> Iterator[Update]:
    """Yield the updates among some events, in order. Skipped updates are included."""
    for call in events:
        if not _is_outermost_step(call) or not call.succeeded:
            continue
        optimizer_steps = _calls_of_kind(call, Kind.OPTIMIZER_STEP)
        scaler_steps = _calls_of_kind(call, Kind.SCALER_STEP)
        inner_steps = tuple(step for step in optimizer_steps if _does_the_work(step))
        if inner_steps or scaler_steps or any("skipped" in s.outcome for s in optimizer_steps):
            labels = [step.subject for step in optimizer_steps]
            labels += [step.details["optimizer"] for step in scaler_steps]
            yield Update(call, inner_steps, frozenset(labels))


def is_empty_step(call: Event) -> bool:
    """Return whether a call is a wrapper's `step()` that did nothing.

    A wrapper does nothing while it accumulates gradients, or if its framework has already stepped.
    """
    if call.kind != Kind.OPTIMIZER_STEP or not _is_outermost_step(call):
        return False
    return not any(find_updates([call]))


def _calls_of_kind(
    call: Event, kind: Kind[KindDetails, KindOutcome]
) -> list[Event[KindDetails, KindOutcome]]:
    """Return the calls of one kind among a call and all that it encloses."""
    inner = list(call.descendants(kind))
    return [call, *inner] if call.kind == kind else inner


def _closure_only_clears(step: OptimizerStepEvent) -> bool:
    """Return whether a step's closure cleared the gradients and made none, as to skip a batch.

    The gradients that were read before the closure ran are then not applied.
    """
    if not step.details.get("closure"):
        return False
    return any(step.descendants(Kind.ZERO_GRAD)) and not any(step.descendants(Kind.BACKWARD))


def _is_outermost_step(event: Event) -> bool:
    return event.kind in _STEP_KINDS and not event.inside(*_STEP_KINDS)


def _does_the_work(step: OptimizerStepEvent) -> bool:
    if not step.details["wrapper"]:
        return True
    # An engine says that it stepped, with an optimizer that is not torch's.
    return step.outcome.get("skipped") is False and not any(step.descendants(Kind.OPTIMIZER_STEP))
