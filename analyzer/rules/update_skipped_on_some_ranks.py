"""Finds a step in which only some ranks update, or in which their loss scales differ."""

from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import minority_ranks, steps_that_differ
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "update-skipped-on-some-ranks",
    Category.REPLICA,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.optimizer],
    explained_by=["ddp-wrapper-bypassed", "update-after-no-sync", "parameter-added-after-wrap"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks that share a backward pass disagree on whether to update, or on the loss scale.

    **Why it matters.** Replicas stay apart from then on. Shards and stages no longer make one
    model's update, and gradients of different scales are mixed.

    ```python
    if loss < limit:  # this rank's loss
        optimizer.step()
    ```

    **Fix.** Decide from a value that all ranks share, such as the all-reduced loss. With sharded
    gradients use a scaler that all-reduces its overflow flag.

    **Not reported.** All ranks skipping together, and ranks that have run out of data under Join.
    """
    for steps in steps_that_differ(run, _step_outcomes):
        if fault := _skipped_by_some(run, steps) or _scaled_differently(steps):
            yield fault
            return


@cross_rank_summary
def _step_outcomes(rank: Rank) -> np.ndarray:
    """Return, for each step, whether it made an update, and its loss scale or 0."""
    outcomes = ((step.ending == StepEnding.UPDATE, _loss_scale(step) or 0) for step in rank.steps)
    return np.fromiter(outcomes, np.dtype([("updated", "?"), ("loss_scale", "f8")]))


def _loss_scale(step: Step) -> float | None:
    calls = step.of_kind(Kind.SCALE_LOSS)
    return calls[0].value(Role.LOSS_SCALE) if calls else None


def _skipped_by_some(run: Run, steps: dict[int, Step]) -> Fault | None:
    involved = []
    updating = []
    skipping = []
    for number, step in steps.items():
        rank = run.ranks[number]
        if step.ending == StepEnding.TAIL and not rank.ended_well:
            continue  # a rank that crashed or was killed in this step did not choose to skip
        involved.append(number)
        if step.ending == StepEnding.UPDATE:
            updating.append(number)
        elif step.ending in (StepEnding.SKIPPED, StepEnding.TAIL) and rank.updates:
            skipping.append(number)
    if not updating or not skipping:
        return None
    step = steps[updating[0]]
    return Fault(
        step=step.number,
        ranks=involved,
        blame=skipping,
        message=f"The update ran on {span_of_ranks(updating)} and was skipped on "
        f"{span_of_ranks(skipping)}, after a backward pass that they share.",
        sites=site(step.updates[0].call),
        remedy="Decide whether to skip from a value that all ranks share.",
    )


def _scaled_differently(steps: dict[int, Step]) -> Fault | None:
    scales = {}
    for number, step in steps.items():
        if scale := _loss_scale(step):
            scales[number] = scale
    if len(set(scales.values())) <= 1:
        return None
    low, *_, high = sorted(scales, key=lambda number: scales[number])
    return Fault(
        step=steps[low].number,
        ranks=list(steps),
        blame=minority_ranks(scales),
        message=f"The loss is scaled by {scales[low]:g} on rank {low} and by {scales[high]:g} "
        f"on rank {high}, whose gradients are combined.",
        sites=site_of_first(steps[low].of_kind(Kind.SCALE_LOSS)),
        remedy="Give the scaler the same state on every rank.",
    )
