"""Computes each step's loss, learning rate, gradient norm and duration on one rank.

`trace show`, the report's curves, the exported tables and the rules about spikes all take their
numbers from here, so that they agree. docs/figures.md defines them. The fields of `StepMetrics` and
`OptimizerMetrics` are the columns of the exported tables `steps` and `updates`, in that order.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.applied_backwards import applied_backwards
from ranktrace._analyzer.training.gradient_norms import applied_norm, norm_before_clipping
from ranktrace._analyzer.training.loss_scaling import loss_scale_after, summed_loss
from ranktrace._analyzer.training.update_ratios import update_ratios
from ranktrace._tracer.format.vocabulary import Kind, Role


class OptimizerMetrics(NamedTuple):
    """The numbers of one optimizer in one step."""

    step: int
    segment: int
    optimizer: str | None  # None in a step without an update
    loss: float | None  # the sum over the backward passes whose gradients it applies
    learning_rate: float | None
    gradient_norm: float | None  # of this rank's share, as applied
    gradient_norm_before_clipping: float | None


class MeasuredUpdate(NamedTuple):
    """One optimizer's numbers in one step, with the calls that they come from."""

    metrics: OptimizerMetrics
    updates: Sequence[Update]
    backwards: Sequence[Event]


class StepMetrics(NamedTuple):
    """The numbers of a whole step.

    The loss and the learning rate are those of its first optimizer. The norms cover all of them.
    """

    step: int
    ending: str
    loss: float | None
    learning_rate: float | None
    gradient_norm: float | None
    update_ratio: float | None
    loss_scale: float | None
    seconds: float | None
    gradient_norm_before_clipping: float | None
    optimizer: str | None
    segment: int


def all_step_metrics(run: Run, rank: Rank) -> Iterator[StepMetrics]:
    """Yield the metrics of each of the rank's steps, and lastly those of the tail."""
    ratios = update_ratios(run, rank)
    for step in rank.steps:
        yield quick_step_metrics(rank, step)._replace(
            update_ratio=ratios.get(step.number), loss_scale=loss_scale_after(step)
        )


def quick_step_metrics(rank: Rank, step: Step) -> StepMetrics:
    """Return a step's metrics without the loss scale and the costly update ratio."""
    measured = measure_updates(rank, step)
    first = measured[0].metrics
    return StepMetrics(
        step=step.number,
        ending=str(step.ending),
        loss=first.loss,
        learning_rate=first.learning_rate,
        gradient_norm=applied_norm(step.updates),
        update_ratio=None,
        loss_scale=None,
        seconds=_duration(rank, step),
        gradient_norm_before_clipping=_total_norm_before_clipping(rank, step, measured),
        optimizer=first.optimizer,
        segment=step.segment,
    )


def measure_updates(rank: Rank, step: Step) -> list[MeasuredUpdate]:
    """Return the metrics of each update of a step, in order. A step without any has one entry."""
    groups = _group_updates(step.updates)
    if not groups:
        return [_measure(rank, step, [])]
    return [_measure(rank, step, updates) for updates in groups]


def segment_starts(rank: Rank) -> list[int]:
    """Return the first step of each training segment.

    This is a binary search, since a long run's steps are read only on demand.
    """
    if not rank.step_count:
        return [0]

    def segment_of(number: int) -> int:
        return rank.steps[number].segment

    numbers = range(rank.step_count)
    segments = range(segment_of(numbers[-1]) + 1)
    return [bisect.bisect_left(numbers, segment, key=segment_of) for segment in segments]


def share_one_loss(measured: Sequence[MeasuredUpdate]) -> bool:
    """Return whether several optimizers apply the same backward passes, as Muon and AdamW do."""
    first = measured[0].backwards
    return len(measured) > 1 and bool(first) and all(each.backwards == first for each in measured)


def _measure(rank: Rank, step: Step, updates: Sequence[Update]) -> MeasuredUpdate:
    backwards = applied_backwards(rank, step, updates)
    last_backward = backwards[-1] if backwards else None
    metrics = OptimizerMetrics(
        step=step.number,
        segment=step.segment,
        optimizer=_optimizer_name(updates[0]) if updates else None,
        loss=summed_loss(rank, backwards),
        learning_rate=_learning_rate(updates),
        gradient_norm=applied_norm(updates),
        gradient_norm_before_clipping=norm_before_clipping(rank, step, updates, last_backward),
    )
    return MeasuredUpdate(metrics, updates, backwards)


def _duration(rank: Rank, step: Step) -> float | None:
    """Return the seconds from the end of the previous step to the end of this one."""
    previous_end = rank.steps[step.number - 1].last if step.number else None
    start_ns: int | None = None
    if previous_end:
        start_ns = previous_end.end_ns
    elif step.events:
        start_ns = step.events[0].start_ns
    if start_ns is None or not step.last or step.last.end_ns is None:
        return None
    return (step.last.end_ns - start_ns) / 1e9


def _group_updates(updates: Sequence[Update]) -> list[list[Update]]:
    """Optimizers that step inside one backward pass, one for each parameter, count as one."""
    groups: dict[Event, list[Update]] = {}
    for update in updates:
        groups.setdefault(update.call.inside(Kind.BACKWARD) or update.call, []).append(update)
    return list(groups.values())


def _optimizer_name(update: Update) -> str:
    """Return the name of the optimizer that does the work, not of a wrapper or scaler around it."""
    for call in (update.call, *update.call.descendants(Kind.SCALER_STEP)):
        if is_kind(call, Kind.SCALER_STEP):  # it names its optimizer in a skipped update too
            return call.details["optimizer"]
    outermost = update.call
    is_wrapper = is_kind(outermost, Kind.OPTIMIZER_STEP) and outermost.details["wrapper"]
    if is_wrapper and "skipped" not in outermost.outcome and update.inner_steps:
        return update.inner_steps[0].subject
    return outermost.subject


def _learning_rate(updates: Sequence[Update]) -> float | None:
    """Return the applied learning rate of the first parameter group that has one."""
    for update in updates:
        for group in update.hyperparameters:
            rate = group.get("lr")
            if isinstance(rate, int | float):
                return float(rate)
        for step in update.inner_steps:  # a capturable optimizer has its rate on the device
            for (_, name), tensor in step.tensors(Role.HYPERPARAMETER).items():
                if name.endswith(".lr"):
                    return tensor.value
    return None


def _total_norm_before_clipping(
    rank: Rank, step: Step, measured: Sequence[MeasuredUpdate]
) -> float | None:
    if share_one_loss(measured):
        return norm_before_clipping(rank, step, step.updates, measured[0].backwards[-1])
    norms = [each.metrics.gradient_norm_before_clipping for each in measured]
    known = [norm for norm in norms if norm is not None]
    return math.hypot(*known) if known else None
