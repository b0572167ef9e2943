"""Finds updates that are larger than their rate allows, or that do not follow the rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.compare.sketches import fit_factor
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.optimizer_families import (
    Family,
    family_of,
    largest_change,
    torch_directions,
    uncorrected_ratio,
)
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
# An update has the direction of torch's if less than this share of it points elsewhere.
_MAX_RESIDUAL = 0.03
# It is too large from this multiple of torch's on. Two multiples that differ by less are the same.
_MAX_MULTIPLE = 1.2
_SAME_MULTIPLE_TOLERANCE = 0.03


class _Multiple(NamedTuple):
    """An update that has the direction of the one that torch's optimizer would make."""

    change: WeightChange
    number: int  # among the weight's updates, from 1
    factor: float  # its size over that of torch's

    @property
    def stated_rate(self) -> float:
        return float(self.change.group["lr"])

    @property
    def effective_rate(self) -> float:
        return self.factor * self.stated_rate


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

    **Not reported.** Smaller updates, as from clipping or a warm-up inside the optimizer, methods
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
    verdict = None
    if optimizer.starts_afresh:
        multiples = _multiples_of_torchs_update(family, history)
        verdict = _rate_ignored(multiples) or _too_large(family, multiples)
    if verdict is None and optimizer.is_custom:
        verdict = _beyond_bound(family, history)
    return verdict


def _multiples_of_torchs_update(
    family: Family, history: list[WeightChange]
) -> list[_Multiple | None]:
    """Compare each update with torch's. None stands for one that has another direction."""
    multiples = []
    directions = torch_directions(family, history)
    for count, (change, direction) in enumerate(zip(history, directions, strict=True), start=1):
        factor = None
        if direction is not None and change.before and family_of(change.group) == family:
            factor = _factor_of(change, direction)
        multiples.append(_Multiple(change, count, factor) if factor else None)
    return multiples


def _factor_of(change: WeightChange, direction: np.ndarray) -> float | None:
    assert change.before is not None
    rate = change.group["lr"]
    if change.norm * _MAX_RESIDUAL <= change.rounding:
        return None
    if math.isclose(change.norm, rate * change.before.norm, rel_tol=_SAME_MULTIPLE_TOLERANCE):
        return None  # LAMB and LARS move a weight by a share of its norm
    decay = change.group.get("weight_decay")
    if isinstance(decay, float):
        if decay * change.before.norm > np.linalg.norm(direction):
            return None  # the size of the update would say more about the decay than the rate
        direction = direction + decay * change.before.sketch
    fit = fit_factor(-change.sketch, rate * direction)
    return fit.factor if fit and fit.factor > 0 and fit.residual < _MAX_RESIDUAL else None


def _rate_ignored(multiples: list[_Multiple | None]) -> _Verdict | None:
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


def _too_large(family: Family, multiples: list[_Multiple | None]) -> _Verdict | None:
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


def _is_adam_with_correction(multiple: _Multiple, correction: float) -> bool:
    """Return whether an update is Adam's, with this factor in place of its bias corrections."""
    uncorrected = uncorrected_ratio(multiple.change.group, multiple.number)
    return _is_same(multiple.factor, correction * uncorrected)


def _beyond_bound(family: Family, history: list[WeightChange]) -> _Verdict | None:
    excesses = []
    for index, change in enumerate(history):
        bound = None
        if family_of(change.group) == family:
            bound = largest_change(family, history[: index + 1])
        excesses.append((change, change.norm / (bound + change.rounding) if bound else 0.0))
    run = _first_run(excesses, lambda pair: pair[1] > _BOUND_MARGIN)
    if not run:
        return None
    change, excess = run[0]
    return _Verdict(
        change,
        f"is about {excess:.2g} times the most that {family} can move it at the rate "
        f"{change.group['lr']:.3g}",
        "Check the formula: the root of the second moment, the bias corrections, and that the rate "
        "multiplies the weight decay too.",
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
