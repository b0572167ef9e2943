from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role

_SMALLEST_USEFUL_SCALE = 1.0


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
    scales = [(each, each.value(Role.LOSS_SCALE)) for each in rank.of_kind(Kind.SCALER_UPDATE)]
    low = [
        (each, scale)
        for each, scale in scales
        if scale is not None and scale < _SMALLEST_USEFUL_SCALE
    ]
    if low and (scales[0][1] or 0) >= _SMALLEST_USEFUL_SCALE:
        first = low[0][0]
        later = rank.steps[first.step : -1]
        is_stuck = len(later) > 3 and all(step.ending == StepEnding.SKIPPED for step in later)
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"The loss scale has fallen to {low[-1][1]:.3g}: the gradients overflow "
            "even without scaling.",
            sites=site(first),
            consequence=f"{sum(s.ending == StepEnding.SKIPPED for s in rank.steps)} of "
            f"{counted(rank.step_count, 'step')} were skipped.",
            remedy="Compute the op that overflows in float32, or use bfloat16.",
            severity=Severity.WARNING if is_stuck else None,
        )
