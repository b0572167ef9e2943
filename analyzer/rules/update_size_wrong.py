"""Finds updates that are larger than their rate allows, or that do not follow the rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.optimizer_families import (
    Family,
    family_of,
    largest_change,
    largest_change_of_torchs,
    uncorrected_ratio,
)
from ranktrace._analyzer.training.update_multiples import UpdateMultiple, multiples_of_torchs_update
from ranktrace._analyzer.training.weight_changes import (
    OptimizerChanges,
    WeightChange,
    weight_changes,
)
from ranktrace._tracer.format.reading.digests import TensorKey

Item = TypeVar("Item")

# Updates in a row that must be wrong. Lookahead and a reset of some weights add to single ones.
_MIN_UPDATES = 3
# A sketch overestimates a norm by this factor less than once in a million times, and relatives of a
# family such as AdaBelief exceed its bound by less.
_BOUND_MARGIN = 2
# Updates are too large from this multiple of torch's on, and closer multiples are the same.
_MAX_MULTIPLE = 1.2
_SAME_MULTIPLE_TOLERANCE = 0.03


class _Verdict(NamedTuple):
    first: WeightChange
    message: str  # what follows the words "The update of WEIGHT"
    remedy: str
    severity: Severity | None = None


def _needs_a_known_family(run: Run) -> str | None:
    if any(_has_judged_updates(rank) for rank in run.ranks.values()):
        return None
    return "no float32 weight was seen in three updates of a known kind of optimizer"


@rank_summary
def _has_judged_updates(rank: Rank) -> bool:
    for optimizer in weight_changes(rank):
        for history in optimizer.by_weight.values():
            known = [change for change in history if change.before and family_of(change.group)]
            if len(known) >= _MIN_UPDATES:
                return True
    return False


@rule(
    "update-size-wrong",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values, _needs_a_known_family],
    explained_by=["gradient-applied-twice"],
    also_reads=[Probe.MODULES],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Updates are larger than the learning rate allows, or do not follow it when it changes.

    **Why it matters.** The rate in the log is not the one that trains. An optimizer of the
    program's own never counts its steps, keeps the rate that it was made with, takes another
    group's, or decays the weights without the rate. Or the loop applies the gradient a second time.

    ```python
    parameter.add_(parameter.grad, alpha=-self.lr)  # a scheduler writes group["lr"]
    ```

    The hyperparameters say whether an optimizer is like SGD, Adam, Lion, RMSprop or Adagrad. An
    update that has the direction of torch's must have its size too. Any other is held only to the
    most that such a method can move a weight.

    **Fix.** Compare the optimizer with torch's over ten updates, while the rate changes.

    **Not reported.** Updates that clipping or a warm-up inside the optimizer makes smaller, methods
    with further hyperparameters or a step size of their own, 16-bit weights, and weights that the
    program also changes, as SAM does. Adam without bias correction is `info`.
    """
    for optimizer in weight_changes(rank):
        verdicts = {}
        for key, history in optimizer.by_weight.items():
            if verdict := _judge(optimizer, history):
                verdicts[key] = verdict
        if verdicts:
            yield _fault(rank, optimizer, verdicts)
            return


def _judge(optimizer: OptimizerChanges, history: list[WeightChange]) -> _Verdict | None:
    family = next(filter(None, (family_of(change.group) for change in history)), None)
    if family is None:
        return None
    multiples = multiples_of_torchs_update(family, history) if optimizer.starts_afresh else []
    verdict = (
        _rate_ignored(multiples) or _too_large(family, multiples) or _at_another_rate(multiples)
    )
    if verdict or not optimizer.is_custom:
        return verdict
    first = multiples[0] if multiples else None
    begins_as_torchs = first is not None and _is_same(first.factor, 1)
    return _beyond_bound(family, history, begins_as_torchs=begins_as_torchs)


def _rate_ignored(multiples: list[UpdateMultiple | None]) -> _Verdict | None:
    """Find updates that all have one effective rate, while the stated rate changes."""
    known = [multiple for multiple in multiples if multiple]
    if not known or 2 * len(known) < len(multiples):
        return None
    effective = known[0].effective_rate
    if not all(_is_same(multiple.effective_rate, effective) for multiple in known):
        return None
    rates = [multiple.stated_rate for multiple in known]
    other_rates = [multiple for multiple in known if not _is_same(multiple.factor, 1)]
    if max(rates) < _MAX_MULTIPLE * min(rates) or len(other_rates) < _MIN_UPDATES:
        return None
    return _Verdict(
        other_rates[0].change,
        f"always has the rate {effective:.3g}, while that of its group ranges from "
        f"{min(rates):.3g} to {max(rates):.3g}",
        'Read the rate from group["lr"] in every step.',
    )


def _too_large(family: Family, multiples: list[UpdateMultiple | None]) -> _Verdict | None:
    """Find updates that are too large by a factor that stays the same, or that a mistake explains.

    A method that chooses its own step size, or normalises its gradient, shows neither.
    """
    known = [multiple for multiple in multiples if multiple]
    run = _first_run(multiples, lambda each: each is not None and each.factor > _MAX_MULTIPLE)
    large = [multiple for multiple in run if multiple]
    if not large or 2 * len(known) < len(multiples):
        return None
    first = large[0].change
    if all(_is_same(multiple.factor, large[0].factor) for multiple in known):
        return _Verdict(
            first,
            f"is {large[0].factor:.3g} times what {family} makes of its gradient and rate",
            "Apply each gradient once, with the rate of the weight's own group.",
        )
    if family != Family.ADAM:
        return None
    so_far = [multiple for multiple in known if multiple.number <= large[-1].number]
    if all(_is_adam_with_correction(multiple, 1) for multiple in so_far):
        return _Verdict(
            first,
            f"is {large[0].factor:.3g} times as large as Adam's, since it has no bias correction",
            "Unless that is meant, divide each moment by 1 - beta ** step.",
            Severity.INFO,
        )
    first_correction = 1 / uncorrected_ratio(first.group, 1)
    if all(_is_adam_with_correction(multiple, first_correction) for multiple in so_far):
        return _Verdict(
            first,
            f"grows to {large[-1].factor:.3g} times Adam's within {large[-1].number} updates, "
            "since it keeps the bias correction of the first",
            "Raise the count of steps by one in each update, and keep it in the optimizer's state.",
        )
    return None


def _is_adam_with_correction(multiple: UpdateMultiple, correction: float) -> bool:
    """Return whether an update is Adam's, with this factor in place of its bias corrections."""
    uncorrected = uncorrected_ratio(multiple.change.group, multiple.number)
    return _is_same(multiple.factor, correction * uncorrected)


def _at_another_rate(multiples: list[UpdateMultiple | None]) -> _Verdict | None:
    """Find small updates that no choice explains: at another group's rate, or the rate squared."""
    known = [multiple for multiple in multiples if multiple]
    if len(known) < max(_MIN_UPDATES, len(multiples) / 2):
        return None
    first = known[0]
    # Momentum that is a moving average makes every update smaller by this factor.
    averaging_factor = 1 - (first.change.group.get("momentum") or 0)
    if first.factor * _MAX_MULTIPLE > 1 or _is_same(first.factor, averaging_factor):
        return None
    if all(_has_rate_of_a_group(multiple) for multiple in known):
        return _Verdict(
            first.change,
            f"has the rate of another group, {first.effective_rate:.3g}, and not its own, "
            f"{first.stated_rate:.3g}",
            "Use the rate of the weight's own group.",
        )
    if all(_is_same(multiple.factor, multiple.stated_rate) for multiple in known):
        return _Verdict(first.change, "is multiplied by the rate twice", "Multiply by it once.")
    return None


def _has_rate_of_a_group(multiple: UpdateMultiple) -> bool:
    rates = [group.get("lr") for group in multiple.change.update.hyperparameters]
    return any(
        isinstance(rate, float) and _is_same(multiple.effective_rate, rate) for rate in rates
    )


def _beyond_bound(
    family: Family, history: list[WeightChange], *, begins_as_torchs: bool
) -> _Verdict | None:
    excesses = []
    for index, change in enumerate(history):
        bound = None
        if change.before and family_of(change.group) == family:
            so_far = history[: index + 1]
            bound = largest_change(family, so_far)
            if bound is None and begins_as_torchs:
                bound = largest_change_of_torchs(family, so_far)
        excesses.append((change, change.norm / (bound + change.rounding) if bound else 0.0))
    run = _first_run(excesses, lambda pair: pair[1] > _BOUND_MARGIN)
    if not run:
        return None
    change, excess = run[0]
    return _Verdict(
        change,
        f"is about {excess:.2g} times the most that {family} can move it at the rate "
        f"{change.group['lr']:.3g}",
        "Check the formula: the decay of each moment, the root of the second moment, the bias "
        "corrections, and that the rate multiplies the weight decay too.",
    )


def _first_run(items: Sequence[Item], is_wrong: Callable[[Item], bool]) -> list[Item]:
    """Return the first `_MIN_UPDATES` items in a row that are wrong, or none."""
    run: list[Item] = []
    for item in items:
        run = [*run, item] if is_wrong(item) else []
        if len(run) == _MIN_UPDATES:
            return run
    return []


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_MULTIPLE_TOLERANCE)


def _fault(rank: Rank, optimizer: OptimizerChanges, verdicts: dict[TensorKey, _Verdict]) -> Fault:
    def gravest_and_earliest(key: TensorKey) -> tuple[bool, int]:
        return verdicts[key].severity == Severity.INFO, verdicts[key].first.update.step

    key = min(verdicts, key=gravest_and_earliest)
    verdict = verdicts[key]
    update = verdict.first.update
    return Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=[name for _, name in verdicts],
        message=f"The update of {key[1]} {verdict.message}.",
        sites=site(update.call) + site(optimizer.declaration, "the optimizer"),
        remedy=verdict.remedy,
        severity=verdict.severity,
    )
