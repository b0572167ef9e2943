import math
from collections import Counter
from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import HALF_PRECISION, effects, learning_rate, names_of
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..updates import Update
from ..words import counted, some_of

_LEAST_UPDATES, _SHARE_LOST = 3, 0.9


@rule("updates-round-away", Category.PRECISION, Severity.WARNING, needs=[needs.optimizer])
def check(run: Run) -> Iterator[Fault]:
    """16-bit weights do not move, because each update is smaller than their spacing.

    **Why it matters.** Next to 1.0, bfloat16 numbers lie 0.004 to 0.008 apart. Normalisation
    weights then get gradients and never change, and other weights lose much of each update.

    ```python
    model.to(torch.bfloat16)
    optimizer = AdamW(model.parameters(), lr=1e-4)
    ```

    **Fix.** Keep the weights in float32 and compute under autocast, or use an optimizer with
    master weights or stochastic rounding.

    **Not reported.** 16-bit computation with float32 master weights, and a learning rate of 0.
    """
    for rank in run.ranks.values():
        history = effects(rank)
        lost: Counter[Key] = Counter(key for effect in history for key in effect.unmoved)
        frozen = []
        for key, count in lost.items():
            pushes = [effect for effect in history if key in effect.pushed]
            is_mostly_lost = count >= max(_LEAST_UPDATES, _SHARE_LOST * len(pushes))
            if is_mostly_lost and any(
                _is_rounded(rank, effect.update, key) for effect in pushes[:8]
            ):
                frozen.append(key)
        if frozen:
            update, names = (
                next(e.update for e in history if frozen[0] in e.unmoved),
                names_of(sorted(frozen)),
            )
            casts = [
                each
                for each in rank.of_kind(Kind.CONVERT)
                if not set(each.details["dtypes"]).isdisjoint(HALF_PRECISION)
            ]
            yield Fault(
                step=update.step,
                ranks=[rank.number],
                tensors=names,
                message=f"The updates of {some_of(names)} are too small for 16-bit weights, and "
                "are rounded away.",
                sites=site(next(reversed(casts), None), "casts the weights") + site(update.call),
                consequence=f"As a result {names[0]} did not change in {lost[min(frozen)]} of "
                f"{counted(len(history), 'update')}.",
                remedy="Keep the weights in float32 and compute under autocast.",
            )


def _is_rounded(rank: Rank, update: Update, key: Key) -> bool:
    """With master weights the optimizer does not hold this tensor, and so has no rate for it."""
    weight = update.outermost_step.tensors(Role.UPDATED_WEIGHT, key[0])[key]
    has_elements = math.prod(weight.layout["shape"]) > 1
    return (
        weight.layout["dtype"] in HALF_PRECISION
        and has_elements
        and learning_rate(rank, update, key) > 0
    )
