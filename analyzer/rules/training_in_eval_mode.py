"""Finds an update whose gradients come from forward passes in eval mode, where that matters."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.forward_passes import ForwardPass, last_switch_to_eval
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Role


@rule(
    "training-in-eval-mode",
    Category.MODE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.update_values],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A model with dropout or batch normalisation is trained in eval mode.

    **Why it matters.** Dropout is off and the running statistics stand still. It happens after a
    validation, and after `from_pretrained`, which returns a model in eval mode.

    ```python
    model.eval()
    validate(model)  # and no model.train()
    ```

    **Fix.** Call `model.train()` before training goes on.

    **Not reported.** Frozen normalisation inside a model that trains, a teacher or a frozen
    backbone, a head that is trained on a frozen model in eval mode from the start, dropout with
    p = 0, and models without such layers.
    """
    judged: set[str] = set()
    # For each model that was trained in train mode: whether it then drew random numbers, as
    # functional dropout does.
    drew_in_train_mode: dict[str, bool] = {}
    for effect, forwards in _training_passes_by_update(rank):
        for model in effect.trained_models - judged:
            calls = [forward for forward in forwards if forward.model == model]
            if model not in drew_in_train_mode and calls and all(f.in_train_mode for f in calls):
                drew_in_train_mode[model] = any(forward.draws_with_torch for forward in calls)

            sensitive = [forward for forward in calls if forward.has_mode_dependent_layers]
            if not sensitive and drew_in_train_mode.get(model):
                sensitive = calls
            if not sensitive or not all(_learns_in_eval_mode(f, effect) for f in sensitive):
                continue
            judged.add(model)
            is_probe = model not in drew_in_train_mode and _trains_only_a_head(sensitive[0], effect)
            if _eval_mode_changes_result(sensitive) and not is_probe:
                yield _fault(rank, sensitive[0])


def _training_passes_by_update(rank: Rank) -> Iterator[tuple[UpdateEffect, list[ForwardPass]]]:
    """Yield each update with the training passes since the last one, or else all of its step."""
    previous_end = -1
    for effect in update_effects(rank):
        end = effect.update.call.last_seq
        of_step = rank.steps[effect.update.step].training_forwards
        own = [forward for forward in of_step if previous_end < forward.seq < end]
        yield effect, [ForwardPass(forward) for forward in own or of_step]
        previous_end = end


def _learns_in_eval_mode(forward: ForwardPass, effect: UpdateEffect) -> bool:
    """Return whether a parameter that the update trains lies in a part that ran in eval mode."""
    if not forward.in_train_mode:
        return not forward.has_layers_in_train_mode and bool(_trained_names(forward, effect))
    # Under a root in train mode only dropout counts, since normalisation is frozen on purpose.
    if forward.dropout_layers_in_train_mode or not forward.dropout_layers_in_eval_mode:
        return False
    in_eval_mode = tuple(f"{path}." for path in forward.switched_submodules)
    return any(name.startswith(in_eval_mode) for name in _trained_names(forward, effect))


def _trained_names(forward: ForwardPass, effect: UpdateEffect) -> list[str]:
    """Return the called module's parameters that have a gradient, by their names within it."""
    prefix = f"{forward.module_path}." if forward.module_path else ""
    names = []
    for owner, name in effect.with_nonzero_gradient:
        if owner == forward.model and name.startswith(prefix):
            names.append(name.removeprefix(prefix))
    return names


def _eval_mode_changes_result(calls: list[ForwardPass]) -> bool:
    """Return False for a model without such layers that draws in eval mode too, as a VAE does."""
    if calls[0].has_mode_dependent_layers:
        return True
    return not any(generators_drawn_in(forward.event) for forward in calls)


def _trains_only_a_head(forward: ForwardPass, effect: UpdateEffect) -> bool:
    """Return whether the model's first parameters have no gradient, and all the later ones do."""
    learns = [key in effect.with_gradient for key in forward.event.column(Role.WEIGHT, "hash")]
    return not all(learns) and learns == sorted(learns)


def _fault(rank: Rank, forward: ForwardPass) -> Fault:
    harms = []
    if forward.dropout_layers_in_eval_mode or not forward.norm_layers_in_eval_mode:
        harms.append("its dropout is off")
    if forward.norm_layers_in_eval_mode:
        harms.append("its normalisation statistics stand still")
    return Fault(
        step=forward.event.step,
        ranks=[rank.number],
        message=f"{forward.model} is trained in eval mode, so {some_of(harms)}.",
        sites=site(forward.event) + site(last_switch_to_eval(rank, forward), "switched it"),
        remedy="Call train() on it before training goes on.",
    )
