"""Finds weights that do not move as their optimizer's class, gradients and settings imply."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ranktrace._replay.subjects.update.adam import adam_mistake, second_moment_never_decays
from ranktrace._replay.subjects.update.decay import decay_mistake
from ranktrace._replay.subjects.update.momentum import kept_share
from ranktrace._replay.subjects.update.observed import ObservedUpdate
from ranktrace._replay.subjects.update.optimizers import (
    groups_of,
    is_torchs_own,
    number,
    torch_parent,
)
from ranktrace._replay.subjects.update.samples import (
    ELEMENTWISE_CLASSES,
    excess_error,
)
from ranktrace._replay.subjects.update.trials import (
    Trial,
    WeightPath,
    are_same,
    gradients_alone,
    moves,
    settings_tables,
)
from ranktrace._replay.verify.experiment import CannotRun, Unexamined, Violation, experiment

# A trial is exact to 1e-5 even in float32, so a formula that is further off is another formula.
_TRIAL_TOLERANCE = 1e-3
_FEWEST_ELEMENTS = 4  # for a direction to mean anything


@experiment(
    "wrong-update",
    group="update",
    subject="update",
    category="update",
    severity="error",
    explained_by=[
        "gradient-applied-twice",
        "optimizer-state-lost",
        "optimizer-ignores-setting",
    ],
    explains=["update-goes-uphill", "update-size-wrong"],
)
def run(update: ObservedUpdate) -> Iterator[Violation | Unexamined]:
    """The weights do not move as the optimizer's class, gradients and settings imply.

    An optimizer of torch's must give what its plain formula gives in float64. Any other is copied,
    and the copy is run on small stand-in weights. It must move them against the gradient, in
    proportion to the rate, and its weight decay must shrink them, once. If it turns out to compute
    Adam, RMSprop or momentum, it must do so with its own settings and a valid bias correction.

    **Why it matters.** A wrong formula still lowers the loss, so nobody notices that the rate, the
    momentum or the decay is not the one that was tuned and reported.

    ```python
    count = state["step"] + 1  # and it is never stored
    ```

    **Fix.** Compare a few updates of the optimizer with those of torch's class.

    **Not reported.** A rule that is another on purpose, such as Lion, Muon, LAMB, Lookahead, or
    Adam that is cautious, clipped, without bias correction or with epsilon elsewhere. A mistake in
    Adam is named only if it gives the copy's updates exactly. The direction of an
    optimizer without the setting `maximize` is left to `update-goes-uphill`. Torch's optimizers are
    not judged on a gradient whose square overflows float32.
    """
    kind = type(update.optimizer)
    if kind in ELEMENTWISE_CLASSES:
        yield from _compare_with_torch(update)
        return
    if is_torchs_own(kind):
        raise CannotRun(f"torch's {update.name} has no elementwise rule to compare with")
    if not moves(update.trials.plain):
        raise CannotRun(f"a copy of {update.name} does not move stand-in weights")
    laws = [_climbs]
    if not update.is_wrapper:  # the optimizer inside is judged by itself
        laws += [_steps_twice, _rate_squared, _rows_not_summed]
        laws += [_wrong_adam, _sums_squares, _wrong_momentum, _wrong_decay]
    for law in laws:
        if violation := law(update):
            yield violation
            return


# torch's own optimizers


def _compare_with_torch(update: ObservedUpdate) -> Iterator[Violation | Unexamined]:
    errors = {}
    unread = overflowing = 0
    for sample in update.samples:
        if sample.gradient is None:
            unread += sample.parameter.grad is not None
        elif not sample.gradient.float().square().isfinite().all():
            overflowing += 1  # a second moment in float32 is then infinite, and the formula's not
        else:
            name = update.names.get(id(sample.parameter), "a parameter")
            errors[name] = excess_error(type(update.optimizer), sample)
    if not errors:
        raise CannotRun(f"{update.name} applied no dense, finite gradient that could be read")
    if unread:
        yield Unexamined(
            f"The gradients of {unread} weights are sparse or unreduced, and left out."
        )
    if overflowing:
        yield Unexamined(
            f"The squared gradients of {overflowing} weights are not finite in float32, and these "
            "are left out."
        )
    wrong = {name: error for name, error in errors.items() if error}
    if wrong:
        worst = max(wrong, key=wrong.__getitem__)
        yield Violation(
            message=f"{update.name} moved {len(wrong)} of {len(errors)} weights otherwise than its "
            f"formula does with the same gradients, state and settings: the update of {worst} is "
            f"off by {wrong[worst]:.0%}.",
            remedy="Give each parameter, and each tensor of the optimizer's state, its own memory. "
            "If they have that, try `foreach=False, fused=False`.",
            lines=update.lines(),
            tensors=list(wrong),
        )


# Bounds for any optimizer


def _climbs(update: ObservedUpdate) -> Violation | None:
    """Only the setting `maximize` says which way an optimizer is meant to go."""
    trials = update.trials
    if not all("maximize" in group for group in trials.groups):
        return None
    opposite = trials.run(Trial(gradient_factor=lambda _update, _weight: -1.0))
    for path, other in zip(trials.plain, opposite, strict=True):
        group = trials.groups[path.group]
        if path.start.numel() < _FEWEST_ELEMENTS or (number(group.get("lr")) or 0) < 0:
            continue
        # The difference leaves out what moves a weight whatever its gradient, as decay does.
        effect = (path.steps - other.steps).sum(0)
        alignment = float(torch.cosine_similarity(effect, path.gradients.sum(0), 0, eps=1e-30))
        maximizes = group.get("maximize") is True
        if (-alignment if maximizes else alignment) > 0.5:
            return Violation(
                message=f"On stand-in weights, {update.name} moves {trials.names[path.index]} "
                + (
                    "against its gradient, with `maximize=True`."
                    if maximizes
                    else "up its gradient."
                ),
                remedy="Check the sign of the update.",
                lines=update.lines(trials.line_of_write(), "writes the weight"),
            )
    return None


def _steps_twice(update: ObservedUpdate) -> Violation | None:
    parent = torch_parent(type(update.optimizer))
    if parent not in ELEMENTWISE_CLASSES:
        return None
    step = inspect.unwrap(parent.step)

    def step_twice(optimizer: Any) -> None:
        with torch.no_grad():
            step(optimizer)
            step(optimizer)

    if not are_same(update.trials.plain, update.trials.run(Trial(step=step_twice))):
        return None
    return Violation(
        message=f"On stand-in weights, one update of {update.name} equals two updates of "
        f"{parent.__name__} with the same gradient.",
        remedy="Call `super().step()` once.",
        lines=update.lines(update.trials.line_of_write(), "the second update"),
    )


def _rate_squared(update: ObservedUpdate) -> Violation | None:
    def double_rates(optimizer: Any) -> None:
        tables = {id(table): table for table in settings_tables(optimizer)}
        for table in tables.values():
            if rate := number(table.get("lr")):
                table["lr"] = 2 * rate

    doubled = update.trials.run(gradients_alone(updates=1, prepare=double_rates))
    for path, faster in zip(update.trials.from_zero, doubled, strict=True):
        first = path.steps[0]
        if first.any() and (faster.steps[0] - 4 * first).norm() < _TRIAL_TOLERANCE * first.norm():
            return Violation(
                message=f"On stand-in weights, twice the rate makes the update of {update.name} "
                "four times as large, so the rate is applied twice.",
                remedy="Multiply by the rate in one place.",
                lines=update.lines(update.trials.line_of_write(), "writes the weight"),
            )
    return None


def _rows_not_summed(update: ObservedUpdate) -> Violation | None:
    """A sparse gradient is the sum of its entries, however many of them are for one row."""
    trials = update.trials
    if not trials.sparse:
        return None
    for path, other in zip(trials.plain, trials.run(Trial(repeats_rows=True)), strict=True):
        difference = float((path.steps - other.steps).norm() / path.steps.norm())
        if path.index in trials.sparse and difference > 10 * _TRIAL_TOLERANCE:
            return Violation(
                message=f"On stand-in weights, the update that {update.name} gives "
                f"{trials.names[path.index]} changes by {difference:.0%} when the same sparse "
                "gradient lists each row twice with half its value, as for a repeated index.",
                remedy="Call `coalesce()` on the gradient first.",
                lines=update.lines(trials.line_of_write(), "writes the weight"),
            )
    return None


def _wrong_decay(update: ObservedUpdate) -> Violation | None:
    mistake = decay_mistake(update.trials)
    if mistake is None:
        return None
    return Violation(
        message=f"On stand-in weights, {update.name} {mistake.description}.",
        remedy=mistake.remedy,
        lines=update.lines(update.trials.line_using(*mistake.numbers), "applies the decay"),
    )


# Optimizers that turn out to compute a known formula


def _wrong_adam(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    # Schedules set fractions. A whole number that the program sets may be the step count.
    live_groups = groups_of(update.optimizer)
    set_by_program = list(update.numbers_from_program.values())
    set_by_program += [number(live_groups[0].get(key)) for key in update.scheduled_settings]
    counts_itself = not any(isinstance(n, float) and n >= 1 and n % 1 == 0 for n in set_by_program)
    for path in _one_of_each_kind(trials.from_zero):
        in_group = sum(other.group == path.group for other in trials.from_zero)
        weight_counts = {in_group, len(trials.from_zero)}
        group = trials.groups[path.group]
        mistake = adam_mistake(path, group, weight_counts, counts_itself=counts_itself)
        if mistake is None:
            continue
        line = trials.line_using(*mistake.numbers) if mistake.numbers else trials.line_using_count()
        return Violation(
            message=f"On stand-in weights, {update.name} computes Adam's update for "
            f"{trials.names[path.index]}, but {mistake.description}.",
            remedy=mistake.remedy,
            lines=update.lines(line, f"computes the {mistake.part}"),
        )
    return None


def _sums_squares(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    declared = trials.groups[0].get("betas")
    if not isinstance(declared, tuple | list) or len(declared) != 2:
        return None
    betas = (number(declared[0]) or 0.0, 0.5)

    def set_betas(optimizer: Any) -> None:
        for table in settings_tables(optimizer):
            if "betas" in table:
                table["betas"] = betas

    paths = trials.run(gradients_alone(prepare=set_betas))
    # An optimizer that has stored its betas elsewhere has not seen the change.
    if are_same(paths, trials.from_zero) or not second_moment_never_decays(paths[0], betas):
        return None
    return Violation(
        message=f"On stand-in weights, {update.name} computes Adam's update, but its second moment "
        "is the sum of all squared gradients and never decays, so the updates keep shrinking.",
        remedy="Multiply the second moment by `beta2` in each update, in place.",
        lines=update.lines(trials.line_using(1 - declared[1]), "adds to the second moment"),
    )


def _wrong_momentum(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    for path in _one_of_each_kind(trials.from_zero):
        momentum = number(trials.groups[path.group].get("momentum"))
        kept = kept_share(path) if momentum else None
        if momentum and kept is not None and abs(kept - momentum) > 10 * _TRIAL_TOLERANCE:
            return Violation(
                message=f"On stand-in weights, each update of {update.name} keeps {kept:.3g} of "
                f"the one before, where its momentum is {momentum:.3g}.",
                remedy="Multiply the buffer by the momentum, once in each update.",
                lines=update.lines(trials.line_using(momentum, 1 - momentum), "uses the momentum"),
            )
    return None


def _one_of_each_kind(paths: list[WeightPath]) -> list[WeightPath]:
    """Return the first and the last weight of each group that is large enough to tell by."""
    first: dict[int, WeightPath] = {}
    last: dict[int, WeightPath] = {}
    for path in paths:
        if path.start.numel() >= _FEWEST_ELEMENTS:
            first.setdefault(path.group, path)
            last[path.group] = path
    return list({path.index: path for path in [*first.values(), *last.values()]}.values())
