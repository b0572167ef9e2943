"""The figures that describe a step, as `show`, the curves and the exported tables give them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import hypot
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.applied_backwards import applied_backwards
from ranktrace._analyzer.training.gradient_norms import applied_norm, norm_before_clipping
from ranktrace._analyzer.training.loss_scaling import loss_scale_after, summed_loss
from ranktrace._analyzer.training.update_ratios import update_ratios
from ranktrace._tracer.format.vocabulary import Kind


class OptimizerMetrics(NamedTuple):
    """Of one optimizer in one step."""

    step: int
    segment: int
    optimizer: str | None  # None in a step without an update
    loss: float | None  # the sum over the backward passes whose gradients it applies
    learning_rate: float | None
    gradient_norm: float | None  # of this rank's share, as applied
    gradient_norm_before_clipping: float | None


class MeasuredUpdate(NamedTuple):
    """The figures, and the calls that they come from."""

    figures: OptimizerMetrics
    updates: Sequence[Update]
    backwards: Sequence[Event]


class StepMetrics(NamedTuple):
    """The loss and the learning rate are of the step's first optimizer, and the norms of all."""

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
    """The tail comes last."""
    ratios = update_ratios(run, rank)
    for step in rank.steps:
        yield quick_step_metrics(rank, step)._replace(
            update_ratio=ratios.get(step.number), loss_scale=loss_scale_after(step)
        )


def quick_step_metrics(rank: Rank, step: Step) -> StepMetrics:
    """Without the update ratio, which takes reading all weights, and the loss scale."""
    measured = measure_updates(rank, step)
    first = measured[0].figures
    before = rank.steps[step.number - 1].last if step.number else None
    start = before.end_ns if before else next((e.start_ns for e in step.events), None)
    end = step.last.end_ns if step.last else None
    return StepMetrics(
        step=step.number,
        ending=str(step.ending),
        loss=first.loss,
        learning_rate=first.learning_rate,
        gradient_norm=applied_norm(step.updates),
        update_ratio=None,
        loss_scale=None,
        seconds=None if start is None or end is None else (end - start) / 1e9,
        gradient_norm_before_clipping=_total_norm(rank, step, measured),
        optimizer=first.optimizer,
        segment=step.segment,
    )


def measure_updates(rank: Rank, step: Step) -> list[MeasuredUpdate]:
    """One for each update, in order. A step without any has one too."""
    measured = []
    for updates in _grouped(step.updates) or [[]]:
        backwards = applied_backwards(rank, step, updates)
        last = backwards[-1] if backwards else None
        own = OptimizerMetrics(
            step=step.number,
            segment=step.segment,
            optimizer=_optimizer_name(updates[0]) if updates else None,
            loss=summed_loss(rank, backwards),
            learning_rate=_learning_rate(updates),
            gradient_norm=applied_norm(updates),
            gradient_norm_before_clipping=norm_before_clipping(rank, step, updates, last),
        )
        measured.append(MeasuredUpdate(own, updates, backwards))
    return measured


def segment_starts(rank: Rank) -> list[int]:
    """The first step of each segment. A search, since a long run's steps are read on demand."""
    numbers = range(rank.step_count)
    last = rank.steps[numbers[-1]].segment if numbers else 0
    return [
        bisect_left(numbers, segment, key=lambda number: rank.steps[number].segment)
        for segment in range(last + 1)
    ]


def share_one_loss(measured: Sequence[MeasuredUpdate]) -> bool:
    """Whether several optimizers apply the same backward passes, as Muon and AdamW do."""
    first = measured[0].backwards
    return len(measured) > 1 and bool(first) and all(each.backwards == first for each in measured)


def _grouped(updates: Sequence[Update]) -> list[list[Update]]:
    """Optimizers that step inside one backward, one for each parameter, count as one."""
    groups: dict[Event, list[Update]] = {}
    for update in updates:
        groups.setdefault(update.call.inside(Kind.BACKWARD) or update.call, []).append(update)
    return list(groups.values())


def _optimizer_name(update: Update) -> str:
    """The optimizer that does the work, and not a wrapper or a scaler around it."""
    calls = [update.call, *update.call.descendants(Kind.SCALER_STEP)]
    for call in calls:
        if call.kind == Kind.SCALER_STEP:  # which names it in a skipped update too
            return str(call.details["optimizer"])
    if update.call.details["wrapper"] and "skipped" not in update.call.outcome:
        return update.inner_steps[0].subject if update.inner_steps else update.call.subject
    return update.call.subject


def _learning_rate(updates: Sequence[Update]) -> float | None:
    """As applied, of the first parameter group."""
    for update in updates:
        for group in update.hyperparameters:
            if isinstance(rate := group.get("lr"), int | float):
                return float(rate)
    return None


def _total_norm(rank: Rank, step: Step, measured: Sequence[MeasuredUpdate]) -> float | None:
    if share_one_loss(measured):
        return norm_before_clipping(rank, step, step.updates, measured[0].backwards[-1])
    norms = [each.figures.gradient_norm_before_clipping for each in measured]
    known = [norm for norm in norms if norm is not None]
    return hypot(*known) if known else None
