"""Finds settings that the program gives its optimizer, and that have no effect on the weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ranktrace._replay.subjects.update.observed import ObservedUpdate
from ranktrace._replay.subjects.update.optimizers import groups_of, is_torchs_own, number
from ranktrace._replay.subjects.update.torch_private import OWN_FLAGS
from ranktrace._replay.subjects.update.trials import (
    MANY_UPDATES,
    UPDATES,
    OptimizerTrials,
    Trial,
    WeightPath,
    are_same,
    moves,
    settings_tables,
)
from ranktrace._replay.verify.experiment import Violation, experiment

# torch's names for the settings that act in every update. An optimizer's other settings, such as
# a limit for clipping, may rightly have no effect in a trial.
_NUMBERS = ("lr", "weight_decay", "momentum", "betas")
_SWITCHES = ("nesterov", "amsgrad", "centered")
_MAX_GROUPS_TRIED = 3
_STRONG_DECAY = 0.5  # which no rounding hides


@experiment(
    "optimizer-ignores-setting",
    group="update",
    subject="update",
    category="update",
    severity="error",
    explained_by=["optimizer-state-lost", "update-has-no-effect", "scheduler-on-idle-optimizer"],
    explains=["update-size-wrong"],
)
def run(update: ObservedUpdate) -> Iterator[Violation]:
    """The program sets a rate, a decay or a momentum that the optimizer does not use.

    An optimizer that is not torch's is copied, and the copy is run on small stand-in weights with
    one setting changed. If the weights move the same, bit for bit, the setting is not used.

    **Why it matters.** The schedule, or the exemption of biases from decay, exists only in the
    logs.

    ```python
    parameter.sub_(self.defaults["lr"] * update)  # the scheduler sets group["lr"]
    ```

    **Fix.** Set and read every setting through `param_groups`, anew in each update.

    **Not reported.** A setting that is read once, if the program never changes it. A setting that
    does not apply to some of the weights, as in Muon or LARS. A rate that the optimizer sets
    itself.
    """
    laws = [_set_beside_groups]
    if not is_torchs_own(type(update.optimizer)):
        laws += [_schedule_ignored, _group_ignored]
        if not update.is_wrapper:  # the optimizer inside is judged by itself
            laws += [_decay_ignored, _switch_ignored]
    for law in laws:
        if violation := law(update):
            yield violation
            return


def _set_beside_groups(update: ObservedUpdate) -> Violation | None:
    """torch's optimizers read neither an attribute such as `lr`, nor `defaults`."""
    optimizer = update.optimizer
    if not is_torchs_own(type(optimizer)):
        return None
    for (*place, key), value in update.numbers_from_program.items():
        is_setting = key in optimizer.defaults and key not in update.scheduled_settings
        used = [_value(group.get(key)) for group in optimizer.param_groups]
        if is_setting and place in (["attribute"], ["inside", "defaults"]) and value not in used:
            target = f"optimizer.{key}" if place == ["attribute"] else f'defaults["{key}"]'
            return Violation(
                message=f"The program has set `{target}` to {value} between updates, but "
                f"{update.name} reads only its parameter groups, and used {used[0]}.",
                remedy=f'Set `group["{key}"]` for each group in `optimizer.param_groups`.',
                lines=update.lines(),
            )
    return None


def _schedule_ignored(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    for key in sorted(update.scheduled_settings.intersection(_NUMBERS)):
        # After the first update, since an optimizer may copy the setting into its state then.
        def halve_after_first(optimizer: Any, key: str = key) -> None:
            optimizer.step()
            for group, given in zip(groups_of(optimizer), trials.groups, strict=True):
                group[key] = _halved(given.get(key))

        is_set = any(_value(group.get(key)) for group in trials.groups)
        if is_set and _has_no_effect(trials, Trial(), Trial(step=halve_after_first)):
            if _sets_itself(trials, key):
                continue
            return Violation(
                message=f"The program changes `{key}` in the parameter groups between updates, but "
                f"on stand-in weights {update.name} moves them the same when that is halved.",
                remedy=f'Read `group["{key}"]` in each update, where the weights are written.',
                lines=update.lines(trials.line_of_write(), "writes the weight"),
            )
    return None


def _sets_itself(trials: OptimizerTrials, key: str) -> bool:
    """Return whether an update overwrites a setting, which the groups then hold only for logs."""
    overwritten = []

    def step(optimizer: Any) -> None:
        group = groups_of(optimizer)[0]
        given = group[key] = _halved(group.get(key))
        optimizer.step()
        overwritten.append(_value(group[key]) != given)

    trials.run(Trial(updates=1, step=step))
    return any(overwritten)


def _group_ignored(update: ObservedUpdate) -> Violation | None:
    """A group's weights must not follow the value that the other groups or the defaults have."""
    trials = update.trials
    for key in _NUMBERS:
        values = [_value(table.get(key)) for table in settings_tables(trials.template)]
        if len(set(values) - {None}) < 2:
            continue
        first_by_value = {values[path.group]: path.group for path in reversed(trials.plain)}
        for own, index in list(first_by_value.items())[:_MAX_GROUPS_TRIED]:
            if own is not None and _follows_others(trials, key, index, own):
                name = next(trials.names[p.index] for p in trials.plain if p.group == index)
                return Violation(
                    message=f"Parameter group {index} has `{key}={own}`, but on stand-in weights "
                    f"{update.name} moves {name} the same for any value there. It follows the "
                    "value of another group, or of the constructor.",
                    remedy=f'Read `group["{key}"]` from the group of each parameter.',
                    lines=update.lines(trials.line_of_write(), "writes the weight"),
                )
    return None


def _follows_others(trials: OptimizerTrials, key: str, index: int, own: Any) -> bool:
    def change_own(optimizer: Any) -> None:
        groups_of(optimizer)[index][key] = _halved(own) or _STRONG_DECAY

    def change_others(optimizer: Any) -> None:
        for table in settings_tables(optimizer):
            if _value(table.get(key)) not in (own, None):
                table[key] = _halved(table[key]) or _STRONG_DECAY

    def of_group(paths: list[WeightPath]) -> list[WeightPath]:
        return [path for path in paths if path.group == index]

    plain = of_group(trials.plain)
    if not moves(plain) or not are_same(plain, of_group(trials.run(Trial(prepare=change_own)))):
        return False
    changed = of_group(trials.run(Trial(prepare=change_others)))
    return not are_same(plain, changed) and not _sets_itself(trials, key)


def _decay_ignored(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    # Some optimizers exempt vectors from decay, whatever their group says.
    decays = []
    for path in trials.plain:
        if path.dimensions > 1 and path.start.any():
            decays.append(number(trials.groups[path.group].get("weight_decay")) or 0.0)
    if not any(decays):
        return None
    strong = Trial(settings={"weight_decay": _STRONG_DECAY})
    if not _has_no_effect(trials, Trial(settings={"weight_decay": 0.0}), strong):
        return None
    # It may have stored the decay under another name, and then larger weights move further.
    for path, larger in zip(trials.plain, trials.run(Trial(weight_factor=2.0)), strict=True):
        is_larger = (larger.steps - path.steps).norm() > 1e-12 * path.start.norm()
        if is_larger and _has_other_attribute(trials, float):
            return None
    return Violation(
        message=f"{update.name} has `weight_decay={max(decays):g}`, but it moves stand-in weights "
        f"the same with a decay of 0 as with one of {_STRONG_DECAY}.",
        remedy="Apply the decay to the weight in place, or add it to the gradient that is used.",
        lines=update.lines(trials.line_using(*_decay_numbers(trials)), "is meant to decay"),
    )


def _decay_numbers(trials: OptimizerTrials) -> list[float]:
    numbers = []
    for group in trials.groups:
        rate, decay = number(group.get("lr")), number(group.get("weight_decay"))
        if rate and decay:
            numbers += [decay, rate * decay, 1 - rate * decay]
    return numbers


def _switch_ignored(update: ObservedUpdate) -> Violation | None:
    trials = update.trials
    if _has_other_attribute(trials, bool):
        return None
    for key in _SWITCHES:
        groups = [group for group in trials.groups if group.get(key) is True]
        if not groups or (key == "nesterov" and not any(g.get("momentum") for g in groups)):
            continue
        # AMSGrad differs from Adam only once the gradients have shrunk.
        on = Trial(gradient_factor=lambda step, _weight: 1.0 if step < UPDATES // 2 else 1e-3)
        if _has_no_effect(trials, on, replace(on, settings={key: False})):
            return Violation(
                message=f"{update.name} has `{key}=True`, but it moves stand-in weights the same "
                "without.",
                remedy=f"Use what `{key}` computes in the update.",
                lines=update.lines(trials.line_of_write(), "writes the weight"),
            )
    return None


def _has_no_effect(trials: OptimizerTrials, first: Trial, second: Trial) -> bool:
    """Return whether two trials move the weights alike, also when run long and on all weights."""
    for updates, all_weights in ((UPDATES, False), (MANY_UPDATES, True)):
        paths = trials.run(replace(first, updates=updates, all_weights=all_weights))
        others = trials.run(replace(second, updates=updates, all_weights=all_weights))
        if not moves(paths) or not are_same(paths, others):
            return False
    return True


def _has_other_attribute(trials: OptimizerTrials, kind: type) -> bool:
    """Return whether the optimizer may keep a setting under a name that is not torch's."""
    for name, value in vars(trials.template).items():
        is_torchs = name in (*_NUMBERS, *_SWITCHES, "eps", *OWN_FLAGS)
        if type(value) is kind and value and not is_torchs:
            return True
    return False


def _value(setting: Any) -> Any:
    """Return a number or a pair of betas in a form that can be compared, and None for others."""
    if isinstance(setting, tuple | list):
        return tuple(map(number, setting))
    return number(setting)


def _halved(setting: Any) -> Any:
    value = _value(setting)
    if isinstance(value, tuple):
        return tuple(each and each / 2 for each in value)
    return value and value / 2
