"""Finds a `GradScaler` that unscales gradients which were never scaled, or no longer are."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.loss_scaling import ScaledUpdate, scaled_updates
from ranktrace._tracer.format.vocabulary import Role

# A smaller scale may happen to equal a count that the gradients are divided by.
_LARGE_SCALE = 256
# Dividing by a power of two is exact, but tiny elements may underflow.
_NORM_TOLERANCE = 1e-3


@rule(
    "gradients-unscaled-twice",
    Category.PRECISION,
    Severity.WARNING,
    needs=[needs.scaler],
    silence_needs=[needs.scale_values, needs.gradient_values],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The scaler divides gradients by a loss scale that they do not carry.

    **Why it matters.** The update is thousands of times too small. Either backward ran on the
    plain loss, or the gradients had already been unscaled by hand.

    ```python
    scaler.scale(loss)  # returns the scaled loss
    loss.backward()
    scaler.step(optimizer)
    ```

    **Fix.** Call `scaler.scale(loss).backward()`, and leave the unscaling to the scaler.

    **Not reported.** `scaler.unscale_()` before `scaler.step()`, which then does not repeat it,
    and unscaling by hand before a plain `optimizer.step()`.
    """
    for scaled in scaled_updates(rank):
        if scaled.scale < _LARGE_SCALE or not scaled.update.uses_grad_scaler:
            continue
        if _backward_got_plain_loss(scaled):
            cause = "The gradients are those of the plain loss"
        elif _is_divided_by_scale_twice(scaled):
            cause = "The gradients have been unscaled by hand"
        else:
            continue
        yield Fault(
            step=scaled.update.step,
            ranks=[rank.number],
            message=f"{cause}, and the scaler divides them by {scaled.scale:g} all the same.",
            sites=site(scaled.update.call) + site(scaled.gradients.last_backward),
            remedy="Call scaler.scale(loss).backward(), and leave the unscaling to the scaler.",
        )
        return


def _backward_got_plain_loss(scaled: ScaledUpdate) -> bool:
    loss = scaled.gradients.last_backward.value(Role.LOSS)
    if not loss or not math.isfinite(loss):  # scaling changes neither 0 nor infinity
        return False
    return loss == scaled.scale_call.value(Role.LOSS)


def _is_divided_by_scale_twice(scaled: ScaledUpdate) -> bool:
    applied = scaled.gradients.applied_norm
    if not applied:
        return False
    made = scaled.gradients.norm_after_backward
    return math.isclose(applied * scaled.scale**2, made, rel_tol=_NORM_TOLERANCE)
