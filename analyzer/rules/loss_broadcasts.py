import math
import re
from collections.abc import Iterator

import numpy as np

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, Site
from ..rule import rule
from ..run import Run

_WARNING = re.compile(
    r"target size \(torch\.Size\((.*?)\)\) that is different "
    r"to the input size \(torch\.Size\((.*?)\)\)"
)


@rule("loss-broadcasts", Category.LOSS, Severity.WARNING, needs=[needs.backward])
def check(run: Run) -> Iterator[Fault]:
    """A loss broadcasts its input against its target, and compares every pair.

    **Why it matters.** With predictions of shape (N, 1) and targets of shape (N,), the model
    learns to predict the mean. torch warns once, among all other output.

    ```python
    loss = mse_loss(model(x), y)  # (N, 1) and (N,)
    ```

    **Fix.** Give both the same shape.

    **Not reported.** Shapes that differ only by leading or trailing ones and so give the right
    result, a single target for all, and warnings that the program has turned off.
    """
    for rank in run.ranks.values():
        for warning in rank.of_kind(Kind.WARNING):
            if not (match := _WARNING.search(warning.details["message"])):
                continue
            target, given = (
                [int(size) for size in re.findall(r"\d+", shape)] for shape in match.groups()
            )
            pairs = (
                math.prod(np.broadcast_shapes(target, given))
                if _can_broadcast(target, given)
                else 0
            )
            if pairs > max(math.prod(target), math.prod(given)) or (
                math.prod(target) > 1 and pairs > math.prod(target)
            ):
                yield Fault(
                    step=warning.step,
                    ranks=[rank.number],
                    message=f"This loss gets an input of shape {given} and a target of shape "
                    f"{target}, and broadcasts them to {pairs:,} pairs.",
                    sites=[Site(frame) for frame in warning.stack[:2]],
                    remedy="Give the input and the target the same shape.",
                )
                break


def _can_broadcast(a: list[int], b: list[int]) -> bool:
    return all(x == y or 1 in (x, y) for x, y in zip(reversed(a), reversed(b), strict=False))
