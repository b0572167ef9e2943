"""Finds an optimizer all of whose gradients are zero or missing, in update after update."""

from collections.abc import Iterator
from itertools import takewhile

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, confirmed_across_shards, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import Event, between, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_last
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    effects_by_optimizer,
    update_effects,
)
from ranktrace._analyzer.training.zero_gradients import has_sharded_gradients
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# Frameworks make one or two updates with zero gradients, to create an optimizer's state.
_MIN_UPDATES = 3
# A loss of 0 may be bad luck, such as groups whose rewards are equal. It is taken for a fault once
# it has lasted this long, which is longer than the first steps that `trace verify` runs.
_MIN_UPDATES_AT_ZERO_LOSS = 12
# Gradients that end later must stay away this long, and for half of the run. PPO's clipping gives
# none for the rest of one rollout.
_MIN_LATE_UPDATES = 20

_FLAT_LOSS_REMEDY = (
    "Find what makes the loss flat in the weights: a factor of 0, round() or sign(), a clamp or "
    "activation that is saturated, or weights that all start at zero."
)
_ZERO_LOSS_REMEDY = (
    "Find what makes the loss 0: rewards that are all equal, labels that are all masked, a softmax "
    "over one class, or a target that is the prediction itself."
)


@rule(
    "all-gradients-zero",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values, needs.steps(_MIN_UPDATES)],
    explained_by=["gradients-discarded", "non-finite", "loss-scale-collapsed"],
    also_reads=[Probe.MODULES],
)
def check(run: Run) -> Iterator[Fault]:
    """Every gradient that an optimizer applies is zero or missing, so it trains nothing.

    **Why it matters.** The job runs at full cost and the model stays as it was. The rewards are all
    equal, every label is masked, the loss compares an output with itself, a softmax is taken over
    one class, the loss passes through `round()`, or `backward()` is never called.

    ```python
    reward = float(completion == solution)  # a string is never equal to an integer
    ```

    **Fix.** Print the terms of the loss for one batch, and find the one that is constant.

    **Not reported.** Some steps without a gradient among others, a loss such as a hinge that has
    reached 0, and optimizers that move the weights without gradients. A loss that is 0 in the
    first few updates is `info`, since rewards may be sparse. So is one that is 0 while another
    optimizer trains and the run has not ended, as for a discriminator that starts late.
    """
    yield from confirmed_across_shards([_faults_of(rank) for rank in run.ranks.values()])


@rank_summary
def _faults_of(rank: Rank) -> list[tuple[Fault, bool]]:
    """Return the gravest fault of a rank, with whether the rank sees only shards of gradients."""
    faults = []
    for effects in effects_by_optimizer(rank):
        empty = list(takewhile(_is_empty, reversed(effects)))[::-1]
        if len(empty) < _MIN_UPDATES:
            continue
        if empty[-1].with_gradient:
            fault = _of_zero_gradients(rank, empty, len(effects))
        else:
            fault = _of_missing_backward(rank, empty, len(effects))
        if fault:
            faults.append((fault, has_sharded_gradients(empty[-1])))
    faults.sort(key=lambda pair: pair[0].severity == Severity.INFO)
    return faults[:1]


def _is_empty(effect: UpdateEffect) -> bool:
    return not effect.with_nonzero_gradient and not keys_of(effect.update.applied, "nonfinite")


def _last_backward(rank: Rank, effect: UpdateEffect) -> Event | None:
    return rank.steps[effect.update.step].last_before(effect.update.call, Kind.BACKWARD)


def _of_zero_gradients(rank: Rank, empty: list[UpdateEffect], total: int) -> Fault | None:
    backwards = [backward for effect in empty if (backward := _last_backward(rank, effect))]
    if not backwards:
        return _of_missing_backward(rank, empty, total)
    computed = _computed_gradients(backwards[-1])
    if computed and computed.isdisjoint(empty[-1].held):
        return None  # the loss trains other layers, so this is for `layer-gradients-zero`
    losses = [backward.value(Role.LOSS) for backward in backwards]
    severity = None
    if len(empty) < total:
        is_long = len(empty) >= max(_MIN_LATE_UPDATES, total / 2)
        # A loss that has reached its floor stays there. That of a dead network follows the batch.
        if not is_long or 2 * len(set(losses)) <= len(losses):
            return None
    elif _may_start_later(rank, empty, has_loss=any(losses)):
        severity = Severity.INFO

    if computed:
        ending = ", although backward computes some"
        remedy = "Find what sets them to zero between backward and the update."
    elif any(losses):
        ending = ", although the loss is not"
        remedy = _FLAT_LOSS_REMEDY
    else:
        ending = "" if None in losses else ", and so is the loss"
        remedy = _ZERO_LOSS_REMEDY
    first = empty[0].update
    return Fault(
        step=first.step,
        ranks=[rank.number],
        message=f"From here on, every gradient that {first.inner_steps[0].subject} applies is "
        f"zero{ending}.",
        sites=site(backwards[0]) + site(first.call),
        consequence=f"As a result {len(empty)} of {counted(total, 'update')} learned nothing.",
        remedy=remedy,
        severity=severity,
    )


def _computed_gradients(backward: Event) -> set[TensorKey]:
    """Return the parameters, of any optimizer, to whose gradient a backward pass added."""
    before = backward.hashes(Role.CARRIED_GRADIENT)
    after = backward.hashes(Role.GRADIENT)
    return {key for key in backward.nonzero(Role.GRADIENT) if before.get(key) != after[key]}


def _may_start_later(rank: Rank, empty: list[UpdateEffect], *, has_loss: bool) -> bool:
    """Return whether an optimizer with no gradient so far may wait for a reward, or its turn."""
    is_short = len(empty) < _MIN_UPDATES_AT_ZERO_LOSS
    if not any(effect.with_nonzero_gradient for effect in update_effects(rank)):
        return is_short and not has_loss
    if is_short:
        return True
    # A Lagrange multiplier rests for as long as its constraint holds.
    weights = empty[-1].update.outermost_step.tensors(Role.UPDATED_WEIGHT).values()
    has_matrices = any(len(weight.layout["shape"]) > 1 for weight in weights)
    return not (has_matrices and rank.ended_well)


def _of_missing_backward(rank: Rank, empty: list[UpdateEffect], total: int) -> Fault | None:
    """Judge updates with no gradient at all. Other rules find a backward pass that misses them."""
    first = empty[0].update
    last = empty[-1].update
    step = rank.steps[first.step]
    if len(empty) < total or not step.training_forwards:
        return None
    if between(rank.of_kind(Kind.BACKWARD), step.events[0].seq, last.call.last_seq):
        return None
    if first.weights("hash") != last.weights("hash"):
        return None
    return Fault(
        step=first.step,
        ranks=[rank.number],
        message=f"{first.inner_steps[0].subject} has no gradient to apply, since no backward pass "
        "runs.",
        sites=site(first.call)
        + site_of_last(step.training_forwards, "is not followed by backward()")
        + site(optimizer_declaration(rank, first)),
        consequence=f"As a result the weights did not change in {counted(total, 'update')}.",
        remedy="Call loss.backward() before optimizer.step().",
    )
