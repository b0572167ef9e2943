"""Finds 16-bit weights that nearly every update leaves unchanged, despite a real gradient."""

import math
from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.compare.sketches import HALF_PRECISION, root_mean_square
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.optimizers import learning_rate_for, optimizer_declaration
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# A warm-up loses its first updates too, so there must be several, and nearly all of them.
_MIN_LOST_UPDATES = 3
_MIN_LOST_SHARE = 0.9
# Reading an update's tensors is slow, so only the first lost ones are read.
_MAX_UPDATES_READ = 8
# A gradient below this share of its neighbour's is only noise: eight roundings of its dtype.
_NOISE_SHARE = {"bfloat16": 2.0**-5, "float16": 2.0**-8}


@rule(
    "updates-round-away",
    Category.PRECISION,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
    also_reads=[Probe.MODULES],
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
    lost = _mostly_lost_updates(rank)
    stuck = sorted(key for key, updates in lost.items() if _loses_a_signal(rank, updates, key))
    if not stuck:
        return
    updates = lost[stuck[0]]
    names = names_of(stuck)
    yield Fault(
        step=updates[0].step,
        ranks=[rank.number],
        tensors=names,
        message=f"The updates of {some_of(names)} are too small for 16-bit weights, and "
        "are rounded away.",
        sites=site(_last_cast_to_16_bits(rank), "casts the weights")
        + site(updates[0].call)
        + site(optimizer_declaration(rank, updates[0])),
        consequence=f"As a result {names[0]} did not change in {len(updates)} of "
        f"{counted(len(update_effects(rank)), 'update')}.",
        remedy="Keep the weights in float32 and compute under autocast.",
        severity=Severity.INFO if _may_have_master_weights(rank) else None,
    )


def _mostly_lost_updates(rank: Rank) -> dict[TensorKey, list[Update]]:
    """Return the updates that left each parameter unmoved, where nearly all of its updates did."""
    lost: dict[TensorKey, list[Update]] = {}
    for effect in update_effects(rank):
        for key in effect.unmoved:
            lost.setdefault(key, []).append(effect.update)
    if not lost:
        return {}
    totals: Counter[TensorKey] = Counter()
    for effect in update_effects(rank):
        totals.update(effect.with_nonzero_gradient)
    mostly_lost = {}
    for key, updates in lost.items():
        if len(updates) >= max(_MIN_LOST_UPDATES, _MIN_LOST_SHARE * totals[key]):
            mostly_lost[key] = updates
    return mostly_lost


def _loses_a_signal(rank: Rank, lost_updates: list[Update], key: TensorKey) -> bool:
    """Return whether the updates are lost to 16 bits, and are more than a bias's rounding noise."""
    updates = lost_updates[:_MAX_UPDATES_READ]
    if not any(_is_applied_in_16_bits(rank, update, key) for update in updates):
        return False
    _, name = key
    if "bias" not in name:
        return True
    is_mostly_noise = 2 * sum(_is_noise(update, key) for update in updates) > len(updates)
    return not is_mostly_noise


def _is_applied_in_16_bits(rank: Rank, update: Update, key: TensorKey) -> bool:
    layout = update.weight(key).layout
    if layout["dtype"] not in HALF_PRECISION or math.prod(layout["shape"]) <= 1:
        return False
    declaration = optimizer_declaration(rank, update)
    if declaration and declaration.details.get("masters"):
        return False
    # With other master weights the optimizer does not hold this tensor, and so has no rate for it.
    return learning_rate_for(rank, update, key) > 0


def _is_noise(update: Update, bias: TensorKey) -> bool:
    """Return whether a bias's gradient is only rounding, beside that of its layer's weight.

    Both sum the same terms. If these cancel in the bias, their rounding errors are left.
    """
    gradients: dict[TensorKey, RecordedTensor] = {}
    for step in update.inner_steps:
        gradients |= step.tensors(Role.APPLIED_GRADIENT)
    sizes = {key: root_mean_square(gradient) for key, gradient in gradients.items()}
    owner, name = bias
    weight = (owner, "weight".join(name.rsplit("bias", 1)))
    usual = sizes.get(weight) or max(sizes.values())  # the weight may be frozen
    return sizes[bias] < _NOISE_SHARE.get(gradients[bias].layout["dtype"], 0) * usual


def _last_cast_to_16_bits(rank: Rank) -> Event | None:
    for cast in reversed(rank.of_kind(Kind.CONVERT)):
        if any(dtype in HALF_PRECISION for dtype in cast.details["dtypes"]):
            return cast
    return None


def _may_have_master_weights(rank: Rank) -> bool:
    """Return whether an optimizer keeps state in a wider dtype than its weights."""
    steps = rank.of_kind(Kind.OPTIMIZER_STEP)
    with_wider_state = {step.subject for step in steps if step.outcome.get("wider_state")}
    for optimizer in rank.of_kind(Kind.OPTIMIZER):
        # Adafactor's float32 state is only its statistics.
        if optimizer.subject in with_wider_state and optimizer.details["class"] != "Adafactor":
            return True
    return False
