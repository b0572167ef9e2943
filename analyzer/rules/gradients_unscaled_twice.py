import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.loss_scaling import ScaledUpdate, scaled_updates
from ranktrace._tracer.format.vocabulary import Role

_LARGE_SCALE = 256  # a smaller one may happen to equal a count that gradients are divided by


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
    for each in scaled_updates(rank):
        if each.scale >= _LARGE_SCALE and each.update.uses_grad_scaler and (cause := _cause(each)):
            yield Fault(
                step=each.step.number,
                ranks=[rank.number],
                message=f"{cause}, and the scaler divides them by {each.scale:g} all the same.",
                sites=site(each.update.call) + site(each.backward),
                remedy="Call scaler.scale(loss).backward(), and leave the unscaling to the scaler.",
            )
            break


def _cause(each: ScaledUpdate) -> str | None:
    loss = each.backward.value(Role.LOSS)
    if loss and math.isfinite(loss) and loss == each.scaling.value(Role.LOSS):
        return "The gradients are those of the plain loss"
    if each.norm_applied and math.isclose(
        each.norm_applied * each.scale**2, each.norm_made, rel_tol=1e-3
    ):
        return "The gradients have been unscaled by hand"
    return None
