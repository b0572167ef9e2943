from collections import defaultdict
from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import Effect, declaration_of, effects, names_of
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..words import counted, some_of


@rule(
    "parameter-not-optimized",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
)
def check(run: Run) -> Iterator[Fault]:
    """A parameter gets gradients, but is in no optimizer and never changes.

    **Why it matters.** It keeps its initial value. Layers in a plain list are not submodules, and
    an optimizer that was made before a layer was replaced, converted or sharded holds tensors
    that the model no longer uses.

    ```python
    self.layers = [nn.Linear(8, 8) for _ in range(3)]
    ```

    **Fix.** Use `nn.ModuleList`, and make the optimizer last. If it is meant to stay fixed, call
    `requires_grad_(False)`, which also saves computing its gradient.

    **Not reported.** Weights that change by other means, master copies, and models that get no
    gradient.
    """
    for rank in run.ranks.values():
        history = effects(rank)
        if len(history) < 2:
            continue
        held = {key for each in {effect.held for effect in history} for key in each}
        backwards = [
            b
            for effect in history[:8]
            for b in rank.steps[effect.update.step].of_kind(Kind.BACKWARD)
        ]
        learning = {
            key: each
            for b in backwards
            for key, each in b.tensors(Role.GRADIENT).items()
            if each.norm > 0
        }
        left_out = _never_changed(rank, [key for key in learning if key not in held])
        if not left_out or _has_master_copies(rank, history[0]):
            continue
        update = history[0].update
        models = {key[0] for key in held}
        names = [name if owner in models else f"{owner}.{name}" for owner, name in left_out]
        yield Fault(
            step=update.step,
            ranks=[rank.number],
            tensors=names_of(left_out),
            message=f"{some_of(names)} {'gets' if len(names) == 1 else 'get'} gradients, but no "
            f"optimizer holds {'it' if len(names) == 1 else 'them'}.",
            sites=site(declaration_of(rank, update), "leaves them out") + site(update.call),
            consequence=f"As a result they did not change in {counted(len(history), 'update')}.",
            remedy="Register them as submodules, and make the optimizer after the model is "
            "final. If they are meant to stay fixed, freeze them.",
        )


def _never_changed(rank: Rank, keys: list[Key]) -> list[Key]:
    readers = [event for event in rank.events if event.read_as(Role.WEIGHT)] if keys else []
    variants: dict[tuple[Key, str], set[int]] = defaultdict(set)
    steps: dict[Key, set[int]] = defaultdict(set)
    for event in readers[:16] + readers[-16:]:
        tensors = event.tensors(Role.WEIGHT)
        for key in keys:
            if tensor := tensors.get(key):  # FSDP shows a weight both gathered and as a shard
                variants[key, str(tensor.layout)].add(tensor.hash)
                steps[key].add(event.step)
    moved = {key for (key, _), hashes in variants.items() if len(hashes) > 1}
    return [key for key in keys if key not in moved and len(steps[key]) > 1]


def _has_master_copies(rank: Rank, effect: Effect) -> bool:
    models = {model.subject for model in rank.of_kind(Kind.MODEL)}
    return bool(effect.pushed) and all(owner not in models for owner, _ in effect.pushed)
