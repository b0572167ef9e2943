"""Finds a hyperparameter that changes between an update inside backward and an empty `step()`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.compare.hyperparameters import (
    HyperparameterChange,
    ParamGroups,
    hyperparameter_changes,
)
from ranktrace._analyzer.trace.events import Event, OptimizerStepEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update, is_empty_step
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind


class _LateChange(NamedTuple):
    backward: Event  # runs the update; torch's own call or a framework's
    empty_step: OptimizerStepEvent
    change: HyperparameterChange


@rule("hyperparameter-set-after-update", Category.UPDATE, Severity.ERROR, needs=[needs.optimizer])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A hyperparameter is set for `optimizer.step()`, but the update has already run in backward.

    **Why it matters.** With DeepSpeed, `accelerator.backward()` also runs the update, and
    `optimizer.step()` does nothing. Whatever is set between the two applies one update late, and
    the first update uses the value that the optimizer was constructed with.

    ```python
    accelerator.backward(loss)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()
    ```

    **Fix.** Set it before the backward call.

    **Not reported.** An update inside backward as such, and changes after `step()`.
    """
    late_changes = list(_late_changes(rank))
    if not late_changes:
        return
    backward, empty_step, change = late_changes[0]
    call = f"{backward.subject or 'backward'}()"
    yield Fault(
        step=backward.step,
        ranks=[rank.number],
        message=f"The update ran inside {call} with {change.name} = {change.old}. It was "
        f"set to {change.new} only afterwards, for a step() that does nothing.",
        sites=site(backward, "updates the weights") + site(empty_step, "does nothing"),
        consequence=f"As a result {len(late_changes)} of {counted(rank.step_count, 'update')} "
        "used a value that was not meant for them.",
        remedy=f"Set {change.name} before {call}.",
    )


def _late_changes(rank: Rank) -> Iterator[_LateChange]:
    for step, following in pairwise(rank.steps):
        for update in step.updates:
            backward = update.call.inside(Kind.FRAMEWORK_BACKWARD, Kind.BACKWARD)
            if backward is None or update.skipped:
                continue
            next_calls = following.of_kind(Kind.OPTIMIZER_STEP, Kind.BACKWARD)
            if not next_calls or not is_empty_step(next_calls[0]):
                continue
            empty_step: OptimizerStepEvent = next_calls[0]
            changes = hyperparameter_changes(_groups_after(update), empty_step.details["groups"])
            if changes:
                yield _LateChange(backward, empty_step, changes[0])


def _groups_after(update: Update) -> ParamGroups:
    """Return the hyperparameters as an update left them. An engine's scheduler moves on inside."""
    if update.call.kind != Kind.OPTIMIZER_STEP:
        return []
    call: OptimizerStepEvent = update.call
    return call.outcome.get("groups_after", call.details["groups"])
