"""Finds optimizer state that does not carry one weight's past from an update to the next."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ranktrace._replay.subjects.update.observed import ObservedUpdate
from ranktrace._replay.subjects.update.optimizers import (
    Group,
    is_torchs_own,
    number,
    parameters_of,
    tensors_held,
)
from ranktrace._replay.subjects.update.trials import (
    UPDATES,
    Trial,
    WeightPath,
    gradients_alone,
    moves,
)
from ranktrace._replay.verify.experiment import SourceLine, Violation, experiment

# Once may be a new phase of training, or a reset after a warm-up.
_FEWEST_LOSSES = 2
# Norms over all gradients do not depend on signs, so they give 0. Shared moments give about 1.
_LARGEST_INFLUENCE = 0.05
_LARGE_PAST = 20.0  # so that earlier gradients outweigh later ones even in Lion's sign
_ROUNDING = 1e-4  # of an update in float32, when it is read from the weights before and after


@experiment(
    "optimizer-state-lost",
    group="update",
    subject="update",
    category="update",
    severity="error",
    explains=["update-size-wrong"],
)
def run(update: ObservedUpdate) -> Iterator[Violation]:
    """An optimizer's state is thrown away, overwritten, or shared between weights.

    **Why it matters.** Without its moments, Adam follows the sign of the latest gradient, and SGD
    has no momentum. Training goes on, and gets worse.

    ```python
    for batch in loader:
        optimizer = Adam(model.parameters())  # a new one for each update
    ```

    **Fix.** Make the optimizer once. In its `step`, give each parameter state tensors of its own,
    that alias no gradient or weight, and update them in place.

    **Not reported.** A new optimizer for a new phase, for weights that were loaded or set in
    between, or of a kind that has no state. Weights that influence each other through a norm.
    """
    laws = [_discarded, _overwritten]
    if not is_torchs_own(type(update.optimizer)):
        laws.append(_copy_is_weight)
        if not update.is_wrapper:  # the optimizer inside is judged by itself
            laws += [_forgets, _shared]
    for law in laws:
        if violation := law(update):
            yield violation
            return


def _discarded(update: ObservedUpdate) -> Violation | None:
    if update.states_lost < _FEWEST_LOSSES:
        return None
    lines = update.lines()
    if update.is_first_of_optimizer:
        cause = f"a new {update.name}"
        remedy = "Make the optimizer once, and change its rate through `param_groups`."
        lines = [SourceLine(update.construction, "is made anew"), *lines[:1]]
    else:
        cause = f"the state of {update.name} empty or zero"
        remedy = "Leave the optimizer's state as it is between updates."
    return Violation(
        message=f"Each of the last {update.states_lost} updates went on from the weights that the "
        f"one before had left, but with {cause}, so the moments never gather more than one "
        "gradient.",
        remedy=remedy,
        lines=lines,
    )


def _overwritten(update: ObservedUpdate) -> Violation | None:
    if update.state_in_gradient is None:
        return None
    parameter, key = update.state_in_gradient
    return Violation(
        message=f"The state `{key}` that {update.name} keeps for {update.names[parameter]} is the "
        "memory of its gradient, so `zero_grad` and `backward` have overwritten it.",
        remedy="Start the state from a copy of the gradient: `grad.clone()`.",
        lines=update.lines(),
        tensors=[update.names[parameter]],
    )


def _copy_is_weight(update: ObservedUpdate) -> Violation | None:
    """A slow or earlier copy of a weight that is the weight's own memory follows each update.

    A master copy may rightly be that, for a weight in float32. With memory of its own, it gives
    the same updates, or else none that reach the weight.
    """
    trials = update.trials
    parted = []

    def step_and_part(optimizer: Any) -> None:
        optimizer.step()
        weights = {weight.data_ptr(): weight for weight in parameters_of(optimizer)}
        for tensor in tensors_held(vars(optimizer)):
            if tensor.numel() and weights.get(tensor.data_ptr(), tensor) is not tensor:
                tensor.data = tensor.detach().clone()
                parted.append(tensor)

    trials.run(Trial(updates=1, step=step_and_part))
    if not parted:
        return None
    for path, other in zip(trials.plain, trials.run(Trial(step=step_and_part)), strict=True):
        moved, moved_when_parted = path.steps[1:], other.steps[1:]
        difference = (moved - moved_when_parted).norm() / moved.norm()
        if moved_when_parted.norm() > moved.norm() / 10 and difference > _LARGEST_INFLUENCE:
            return Violation(
                message=f"The copy that {update.name} keeps of {trials.names[path.index]} is the "
                "weight's own memory. With memory of its own, the updates of stand-in weights "
                f"change by {float(difference):.0%}.",
                remedy="Keep `weight.detach().clone()`.",
                lines=update.lines(trials.line_of_write(), "writes the weight"),
                tensors=[trials.names[path.index]],
            )
    return None


def _forgets(update: ObservedUpdate) -> Violation | None:
    """With momentum, the signs of earlier gradients must show in later updates."""
    trials = update.trials
    if not any(map(_momentum, trials.groups)):
        return None
    half = UPDATES // 2

    def after_past(factor: float) -> list[WeightPath]:
        trial = gradients_alone(gradient_factor=lambda step, _weight: factor if step < half else 1)
        return [path for path in trials.run(trial) if _momentum(trials.groups[path.group])]

    paths = after_past(_LARGE_PAST)
    if not moves([replace(path, steps=path.steps[half:]) for path in paths]):
        return None
    for path, other in zip(paths, after_past(-_LARGE_PAST), strict=True):
        change = other.steps - path.steps
        # Later updates may be tiny, or be mostly noise that the optimizer adds.
        size = min(path.steps[half:].norm(), change[:half].norm())
        if not change[half:].norm() < _ROUNDING * size:
            return None
    momentum = _momentum(trials.groups[paths[0].group])
    return Violation(
        message=f"{update.name} has a momentum of {momentum:g}, but on stand-in weights its "
        "updates stay the same when all earlier gradients have the opposite sign.",
        remedy="Store the buffer in the optimizer's state, update it in place, and step along it.",
        lines=update.lines(trials.line_using(momentum, 1 - momentum), "uses the momentum"),
    )


def _momentum(group: Group) -> float:
    betas = group.get("betas")
    if isinstance(betas, tuple | list) and betas:
        return number(betas[0]) or 0.0
    return number(group.get("momentum")) or 0.0


def _shared(update: ObservedUpdate) -> Violation | None:
    """Flip the gradients of half the weights, in ways that part each two of them at least once."""
    trials = update.trials
    paths = trials.from_zero
    updates = UPDATES // 3
    for bit in range((len(paths) - 1).bit_length()):
        flipped = {path.index for place, path in enumerate(paths) if place >> bit & 1}

        def factor(_update: int, weight: int, flipped: set[int] = flipped) -> float:
            return -1.0 if weight in flipped else 1.0

        others = trials.run(gradients_alone(updates=updates, gradient_factor=factor))
        for path, other in zip(paths, others, strict=True):
            steps = path.steps[:updates]
            influence = float((other.steps - steps).norm() / steps.norm())
            if path.index not in flipped and influence > _LARGEST_INFLUENCE:
                return Violation(
                    message=f"On stand-in weights, the updates that {update.name} gives "
                    f"{trials.names[path.index]} change by {influence:.0%} when only the gradients "
                    "of other weights change their sign, so they share state.",
                    remedy="Give each parameter state tensors of its own.",
                    lines=update.lines(trials.line_of_write(), "writes the weight"),
                    tensors=[trials.names[path.index]],
                    severity="warning",
                )
    return None
