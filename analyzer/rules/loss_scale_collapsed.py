"""Finds a `GradScaler` whose scale falls below 1."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role

# Below this the scaler shrinks the gradients, and they overflow all the same.
_SMALLEST_USEFUL_SCALE = 1.0
# A scaler often skips a few steps in a row. With this many, and none after, training is stuck.
_MIN_STUCK_STEPS = 4


@rule(
    "loss-scale-collapsed",
    Category.PRECISION,
    Severity.INFO,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values],
    explained_by=["non-finite"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The loss scale falls below 1, so gradients overflow even without scaling.

    **Why it matters.** The scaler skips each such step and halves the scale. If that goes on,
    the job runs and never updates, which is a warning.

    **Fix.** Find the op whose gradient overflows, and compute it in float32, or use bfloat16.

    **Not reported.** The skipped steps with which a scaler finds its level.
    """
    calls = rank.of_kind(Kind.SCALER_UPDATE)
    too_low = [call for call in calls if _leaves_scale_too_low(call)]
    if not too_low or not _leaves_useful_scale(calls[0]):  # a scale that starts low was chosen so
        return
    first = too_low[0]
    last_scale = too_low[-1].value(Role.LOSS_SCALE)
    skipped = sum(step.ending == StepEnding.SKIPPED for step in rank.steps)
    yield Fault(
        step=first.step,
        ranks=[rank.number],
        message=f"The loss scale has fallen to {last_scale:.3g}: the gradients overflow even "
        "without scaling.",
        sites=site(first),
        consequence=f"{skipped} of {counted(rank.step_count, 'step')} were skipped.",
        remedy="Compute the op that overflows in float32, or use bfloat16.",
        severity=Severity.WARNING if _is_stuck_from(rank, first.step) else None,
    )


def _leaves_scale_too_low(scaler_update: Event) -> bool:
    scale = scaler_update.value(Role.LOSS_SCALE)
    return scale is not None and scale < _SMALLEST_USEFUL_SCALE


def _leaves_useful_scale(scaler_update: Event) -> bool:
    scale = scaler_update.value(Role.LOSS_SCALE)
    return scale is not None and scale >= _SMALLEST_USEFUL_SCALE


def _is_stuck_from(rank: Rank, step_number: int) -> bool:
    steps = rank.steps[step_number:-1]
    if len(steps) < _MIN_STUCK_STEPS:
        return False
    return all(step.ending == StepEnding.SKIPPED for step in steps)
