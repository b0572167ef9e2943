from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..effects import Effect, effects
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..rule import rule
from ..run import Run
from ..words import some_of

_EFFECTS = {"dropout": "its dropout is off", "norm": "its normalisation statistics stand still"}


@rule(
    "training-in-eval-mode", Category.MODE, Severity.WARNING, needs=[needs.optimizer, needs.forward]
)
def check(run: Run) -> Iterator[Fault]:
    """A model with dropout or batch normalisation is trained in eval mode.

    **Why it matters.** Dropout is off and the running statistics stand still. It happens after a
    validation, and after `from_pretrained`, which returns a model in eval mode.

    ```python
    model.eval()
    validate(model)  # and no model.train()
    ```

    **Fix.** Call `model.train()` before training goes on.

    **Not reported.** Frozen normalisation inside a model that trains, a teacher or a frozen
    backbone, dropout with p = 0, and models without such layers.
    """
    for rank in run.ranks.values():
        reported: set[str] = set()
        since = -1
        for effect in effects(rank):
            step, end = rank.steps[effect.update.step], effect.update.call.last_seq
            forwards = [
                each for each in step.training_forwards if since < each.seq < end
            ] or step.training_forwards
            since = end
            for model in {owner for owner, _ in effect.pushed} - reported:
                own = [
                    f
                    for f in forwards
                    if f.subject == model and any(f.details["dropout"] + f.details["norm"])
                ]
                if own and all(_trains_in_eval(forward, effect) for forward in own):
                    reported.add(model)
                    switches = [
                        e
                        for e in rank.of_kind(Kind.MODE)
                        if e.seq < own[0].seq
                        and not e.details["training"]
                        and e.subject in (model, "")
                    ]
                    layers = [name for name in ("dropout", "norm") if own[0].details[name][1]]
                    yield Fault(
                        step=step.number,
                        ranks=[rank.number],
                        message=f"{model} is trained in eval mode, so "
                        f"{some_of([_EFFECTS[name] for name in layers])}.",
                        sites=site(own[0]) + site(next(reversed(switches), None), "switched it"),
                        remedy="Call train() on it before training goes on.",
                    )


def _trains_in_eval(forward: Event, effect: Effect) -> bool:
    details = forward.details
    prefix = f"{details['module']}." if details["module"] else ""
    learning = [
        name.removeprefix(prefix)
        for owner, name in effect.pushed
        if owner == forward.subject and name.startswith(prefix)
    ]
    if not details["training"]:
        return bool(learning) and not details["dropout"][0] and not details["norm"][0]
    in_eval = tuple(f"{path}." for path in details["switched"])
    return details["dropout"][0] == 0 < details["dropout"][1] and any(
        name.startswith(in_eval) for name in learning
    )
