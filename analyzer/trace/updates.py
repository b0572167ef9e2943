"""Tells what each call of an optimizer came to: an update, a skipped update, or nothing."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_STEP_KINDS = (Kind.OPTIMIZER_STEP, Kind.SCALER_STEP)


@dataclass(frozen=True, slots=True)
class Update:
    """One outermost call that changed weights, or that a loss scaler kept from doing so."""

    call: Event
    inner_steps: tuple[Event, ...]  # of the optimizers that do the work inside any wrappers
    optimizers: frozenset[str]

    @property
    def skipped(self) -> bool:
        return not self.inner_steps

    @property
    def step(self) -> int:
        return self.call.step

    def gradients(self, field: str) -> dict[TensorKey, Any]:
        """One field of the fingerprints of the gradients, as applied."""
        steps = (step for step in self.inner_steps if not _closure_only_clears(step))
        columns = (step.column(Role.APPLIED_GRADIENT, field) for step in steps)
        return {key: value for column in columns for key, value in column.items()}

    def weights(self, field: str) -> dict[TensorKey, Any]:
        """The same for the weights afterwards."""
        return self.outermost_step.column(Role.UPDATED_WEIGHT, field)

    @property
    def applied(self) -> list[Digest]:
        """Of the gradients."""
        steps = [step for step in self.inner_steps if not _closure_only_clears(step)]
        return [digest for step in steps for digest in step.digests(Role.APPLIED_GRADIENT)]

    @property
    def gradient_norm(self) -> float | None:
        """NaN if one is not finite, and None if the trace holds none."""
        applied = self.applied
        if keys_of(applied, "nonfinite"):
            return math.nan
        count = len(keys_of(applied, "keys"))
        if count < sum(len(digest.marks) for digest in applied):  # optimizers share a parameter
            return math.hypot(*self.gradients("norm").values())
        return math.hypot(*[digest.norm for digest in applied]) if count else None

    @property
    def uses_grad_scaler(self) -> bool:
        return self.call.kind == Kind.SCALER_STEP or any(self.call.descendants(Kind.SCALER_STEP))

    @property
    def outermost_step(self) -> Event:
        """Below any loss scaler."""
        if _is_step(self.call):
            return self.call
        return next(self.call.descendants(Kind.OPTIMIZER_STEP), self.call)

    @property
    def hyperparameters(self) -> list[dict[str, Any]]:
        """As applied: one dictionary for each parameter group."""
        return list(self.inner_steps[0].details["groups"]) if self.inner_steps else []


def find_updates(events: Iterable[Event]) -> Iterator[Update]:
    for call in events:
        if _is_outermost_step(call) and call.succeeded:
            steps = [e for e in (call, *call.descendants(Kind.OPTIMIZER_STEP)) if _is_step(e)]
            scalers = [e for e in (call, *call.descendants(Kind.SCALER_STEP)) if not _is_step(e)]
            real = tuple(step for step in steps if _does_the_work(step))
            if real or scalers or any("skipped" in step.outcome for step in steps):
                names = [step.subject for step in steps] + [e.details["optimizer"] for e in scalers]
                yield Update(call, real, frozenset(names))


def is_empty_step(call: Event) -> bool:
    """A wrapper's `step()` that did nothing, as it accumulates or its framework has stepped."""
    return _is_step(call) and _is_outermost_step(call) and not any(find_updates([call]))


def _closure_only_clears(step: Event) -> bool:
    """Then the gradients that were read before the closure are gone, as when it skips a batch."""
    clears = step.details.get("closure") and any(step.descendants(Kind.ZERO_GRAD))
    return bool(clears) and not any(step.descendants(Kind.BACKWARD))


def _is_step(event: Event) -> bool:
    return event.kind == Kind.OPTIMIZER_STEP


def _is_outermost_step(event: Event) -> bool:
    return event.kind in _STEP_KINDS and not event.inside(*_STEP_KINDS)


def _does_the_work(step: Event) -> bool:
    if not step.details["wrapper"]:
        return True
    # An engine says that it stepped, with an optimizer that is not torch's.
    return step.outcome.get("skipped") is False and not any(step.descendants(Kind.OPTIMIZER_STEP))
