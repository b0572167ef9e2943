import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.compare.sketches import HALF_PRECISION, root_mean_square
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    learning_rate,
    optimizer_declaration,
    update_effects,
)
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_LEAST_UPDATES, _SHARE_LOST = 3, 0.9
_UPDATES_LOOKED_AT = 8
_NOISE = {"bfloat16": 2.0**-5, "float16": 2.0**-8}  # eight roundings


@rule(
    "updates-round-away",
    Category.PRECISION,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """16-bit weights do not move, because each update is smaller than their spacing.

    **Why it matters.** Next to 1.0, bfloat16 numbers lie 0.004 to 0.008 apart. Normalisation
    weights then get gradients and never change, and other weights lose much of each update.

    ```python
    model.to(torch.bfloat16)
    optimizer = AdamW(model.parameters(), lr=1e-4)
    ```

    **Fix.** Keep the weights in float32 and compute under autocast, or use an optimizer with
    master weights or stochastic rounding.

    **Not reported.** 16-bit computation with float32 master weights, a learning rate of 0, and a
    bias whose gradient is only rounding, as that of attention's keys or one before a normalisation.
    It is `info` where the optimizer keeps float32 tensors that may be masters.
    """
    history = update_effects(rank)
    lost = Counter(key for effect in history for key in effect.unmoved)
    pushes = Counter(key for effect in history if lost for key in effect.with_nonzero_gradient)
    frozen = sorted(
        key
        for key, count in lost.items()
        if count >= max(_LEAST_UPDATES, _SHARE_LOST * pushes[key])
        and _loses_a_signal(rank, list(islice(_lost(history, key), _UPDATES_LOOKED_AT)), key)
    )
    if frozen:
        update, names = next(_lost(history, frozen[0])), names_of(frozen)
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
            sites=site(next(reversed(casts), None), "casts the weights")
            + site(update.call)
            + site(optimizer_declaration(rank, update)),
            consequence=f"As a result {names[0]} did not change in {lost[frozen[0]]} of "
            f"{counted(len(history), 'update')}.",
            remedy="Keep the weights in float32 and compute under autocast.",
            severity=Severity.INFO if _may_have_masters(rank) else None,
        )


def _lost(history: list[UpdateEffect], key: TensorKey) -> Iterator[Update]:
    return (effect.update for effect in history if key in effect.unmoved)


def _may_have_masters(rank: Rank) -> bool:
    """Adafactor's float32 state is only its statistics."""
    wider = {e.subject for e in rank.of_kind(Kind.OPTIMIZER_STEP) if e.outcome.get("wider_state")}
    declarations = rank.of_kind(Kind.OPTIMIZER)
    return any(e.subject in wider and e.details["class"] != "Adafactor" for e in declarations)


def _loses_a_signal(rank: Rank, updates: list[Update], key: TensorKey) -> bool:
    if not any(_is_rounded(rank, update, key) for update in updates):
        return False
    return "bias" not in key[1] or 2 * sum(_is_noise(u, key) for u in updates) <= len(updates)


def _is_noise(update: Update, bias: TensorKey) -> bool:
    """A bias's gradient sums the same terms as its weight's. If they cancel, rounding is left."""
    gradients: dict[TensorKey, RecordedTensor] = {}
    for step in update.inner_steps:
        gradients |= step.tensors(Role.APPLIED_GRADIENT)
    sizes = {key: root_mean_square(gradient) for key, gradient in gradients.items()}
    weight = bias[0], "weight".join(bias[1].rsplit("bias", 1))
    usual = sizes.get(weight) or max(sizes.values())  # the weight may be frozen
    return sizes[bias] < _NOISE.get(gradients[bias].layout["dtype"], 0) * usual


def _is_rounded(rank: Rank, update: Update, key: TensorKey) -> bool:
    """With master weights the optimizer does not hold this tensor, and so has no rate for it."""
    weight = update.outermost_step.tensors(Role.UPDATED_WEIGHT, key[0])[key]
    has_elements = math.prod(weight.layout["shape"]) > 1
    return (
        weight.layout["dtype"] in HALF_PRECISION
        and has_elements
        and learning_rate(rank, update, key) > 0
    )
