from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_EFFECTS = {"dropout": "its dropout is off", "norm": "its normalisation statistics stand still"}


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
    settled: set[str] = set()
    drew: dict[str, bool] = {}  # when it was first trained in train mode
    since = -1
    for effect in update_effects(rank):
        step, end = rank.steps[effect.update.step], effect.update.call.last_seq
        forwards = [f for f in step.training_forwards if since < f.seq < end]
        since = end
        for model in {owner for owner, _ in effect.with_nonzero_gradient} - settled:
            calls = [f for f in forwards or step.training_forwards if f.subject == model]
            if model not in drew and calls and all(f.details["training"] for f in calls):
                drew[model] = any(generators_drawn_in(f) & {"torch", "cuda"} for f in calls)
            own = [f for f in calls if _layers(f)] or (calls if drew.get(model) else [])
            if own and all(_trains_in_eval(forward, effect) for forward in own):
                settled.add(model)
                is_changed = _layers(own[0]) or not any(map(generators_drawn_in, own))
                if is_changed and (model in drew or not _is_a_probe(own[0], effect)):
                    yield _fault(rank, own[0])


def _layers(forward: Event) -> list[str]:
    return [name for name in _EFFECTS if any(forward.details[name])]


def _is_a_probe(forward: Event, effect: UpdateEffect) -> bool:
    """Whether only the model's last layers learn."""
    learns = [key in effect.with_gradient for key in forward.column(Role.WEIGHT, "hash")]
    return not all(learns) and learns == sorted(learns)


def _fault(rank: Rank, forward: Event) -> Fault:
    switches = [
        each
        for each in rank.of_kind(Kind.MODE)
        if each.seq < forward.seq
        and not each.details["training"]
        and each.subject in (forward.subject, "")
    ]
    layers = [name for name in _EFFECTS if forward.details[name][1]] or ["dropout"]
    return Fault(
        step=forward.step,
        ranks=[rank.number],
        message=f"{forward.subject} is trained in eval mode, so "
        f"{some_of([_EFFECTS[name] for name in layers])}.",
        sites=site(forward) + site(next(reversed(switches), None), "switched it"),
        remedy="Call train() on it before training goes on.",
    )


def _trains_in_eval(forward: Event, effect: UpdateEffect) -> bool:
    details = forward.details
    if details["training"] and not details["dropout"][0] == 0 < details["dropout"][1]:
        return False
    prefix = f"{details['module']}." if details["module"] else ""
    learning = [
        name.removeprefix(prefix)
        for owner, name in effect.with_nonzero_gradient
        if owner == forward.subject and name.startswith(prefix)
    ]
    if not details["training"]:
        return bool(learning) and not details["dropout"][0] and not details["norm"][0]
    in_eval = tuple(f"{path}." for path in details["switched"])
    return any(name.startswith(in_eval) for name in learning)
