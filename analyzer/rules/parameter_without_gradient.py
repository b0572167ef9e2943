import math
from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import Effect, declaration_of, effects, names_of
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..words import counted, percent, some_of

_NOTABLE_SHARE = 0.1


@rule(
    "parameter-without-gradient",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    explained_by=["gradients-discarded", "gather-cuts-gradient", "autocast-spans-update"],
)
def check(run: Run) -> Iterator[Fault]:
    """A trainable parameter in an optimizer never gets a gradient, although its module runs.

    **Why it matters.** That part of the model keeps its initial weights while the rest learns
    around it.

    ```python
    self.features = output.detach()
    ```

    **Fix.** Find what cuts the graph after the module: `detach()`, `no_grad()`, a new tensor made
    from its output, or reentrant checkpointing of inputs that need no gradient. If it is not
    meant to learn, freeze it.

    **Not reported.** Frozen parameters, modules that are not called, and gradients of zero. A
    small head that runs last and is not in the loss is `info`.
    """
    for rank in run.ranks.values():
        history = effects(rank)
        order = list(
            dict.fromkeys(
                tuple(each)
                for f in rank.of_kind(Kind.FORWARD)
                for each in f.outcome.get("called", ())
            )
        )
        if len(history) < 2 or not order:
            continue
        reached = {key for each in {effect.with_gradient for effect in history} for key in each}
        reached |= {
            key
            for backward in rank.of_kind(Kind.BACKWARD)[:8]
            for key in backward.column(Role.GRADIENT, "hash")
        }
        held = history[0].update.outermost_step.tensors(Role.UPDATED_WEIGHT)
        for effect in history[1:8]:
            held |= effect.update.outermost_step.tensors(Role.UPDATED_WEIGHT)
        frozen = _ever_frozen(rank)
        # A shard may be empty, or have its gradient on another rank.
        dead = [
            key
            for key, tensor in held.items()
            if key not in reached
            and key not in frozen
            and _module(key) in order
            and "start" not in tensor.layout
        ]
        if not dead or not reached or _is_sliced(history[0]):
            continue
        last_live = max(
            (order.index(_module(key)) for key in reached if _module(key) in order), default=-1
        )
        is_upstream = any(order.index(_module(key)) < last_live for key in dead)
        sizes = {key: math.prod(tensor.layout["shape"]) for key, tensor in held.items()}
        share = sum(sizes[key] for key in dead) / max(sum(sizes.values()), 1)
        update, names = history[0].update, names_of(dead)
        yield Fault(
            step=update.step,
            ranks=[rank.number],
            tensors=names,
            message=f"{some_of(names)} never got a gradient in {counted(len(history), 'update')}, "
            "although the module runs and the optimizer holds it.",
            sites=site(
                rank.steps[update.step].last_before(update.call, Kind.BACKWARD), "does not reach it"
            )
            + site(declaration_of(rank, update), "holds it"),
            consequence=f"As a result {percent(share)} of the optimizer's weights are never "
            "trained.",
            remedy="Find what cuts the graph after this module, such as detach() or no_grad(). "
            "If it is not meant to learn, freeze it.",
            severity=None if is_upstream or share >= _NOTABLE_SHARE else Severity.INFO,
        )


def _module(key: Key) -> tuple[str, str]:
    return key[0], key[1].rpartition(".")[0]


def _ever_frozen(rank: Rank) -> set[Key]:
    frozen = {(m.subject, name) for m in rank.of_kind(Kind.MODEL) for name in m.details["frozen"]}
    return frozen | {
        (c.subject, name)
        for c in rank.of_kind(Kind.PARAMETERS_CHANGED)
        for name in c.details["names"]
    }


def _is_sliced(effect: Effect) -> bool:
    """ZeRO keeps whole weights, and gradients only for this rank's stretch of them."""
    gradients = effect.update.real_steps[0].tensors(Role.APPLIED_GRADIENT)
    return any("start" in tensor.layout for tensor in gradients.values())
