import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.update_effects import (
    UpdateEffect,
    optimizer_declaration,
    update_effects,
)
from ranktrace._analyzer.words import counted, percent, some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_NOTABLE_SHARE = 0.1


@rule(
    "parameter-without-gradient",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.update_values, needs.called_modules],
    explained_by=["gradients-discarded", "gather-cuts-gradient", "autocast-spans-update"],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A trainable parameter in an optimizer never gets a gradient, although its module runs.

    **Why it matters.** That part of the model keeps its initial weights while the rest learns
    around it.

    ```python
    self.features = output.detach()
    ```

    **Fix.** Find what cuts the graph after the module: `detach()`, `no_grad()`, a new tensor made
    from its output, or reentrant checkpointing of inputs that need no gradient. If it is not
    meant to learn, freeze it.

    **Not reported.** Frozen parameters, modules that are not called, weights that change by other
    means, and gradients of zero. A small head that runs last and is not in the loss is `info`.
    """
    history = update_effects(rank)
    order = _modules_called(rank)
    if len(history) < 2 or not order:
        return
    reached = {key for each in {effect.with_gradient for effect in history} for key in each}
    reached |= {
        key
        for backward in rank.of_kind(Kind.BACKWARD)[:8]
        for key in backward.column(Role.GRADIENT, "hash")
    }
    held: dict[TensorKey, RecordedTensor] = {}
    for effect in history[:8]:
        held = effect.update.outermost_step.tensors(Role.UPDATED_WEIGHT) | held
    thaws = _thaws(rank)
    latest = {k: h for effect in history[-8:] for k, h in effect.update.weights("hash").items()}
    # A shard may be empty, or have its gradient on another rank.
    dead = [
        key
        for key, tensor in held.items()
        if key not in reached
        and thaws.get(key, 0) < history[-1].update.step
        and _module(key) in order
        and "start" not in tensor.layout
        and latest.get(key, tensor.hash) == tensor.hash
    ]
    if not dead or not rank.of_kind(Kind.BACKWARD) or _is_sliced(history[0]):
        return
    last_live = max((order.get(_module(key), -1) for key in reached), default=-1)
    is_upstream = any(order[_module(key)] < last_live for key in dead)
    sizes = {key: math.prod(tensor.layout["shape"]) for key, tensor in held.items()}
    share = sum(sizes[key] for key in dead) / max(sum(sizes.values()), 1)
    start, names = min(thaws.get(key, 0) for key in dead), names_of(dead)
    update = next(effect.update for effect in history if effect.update.step >= start)
    yield Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=names,
        message=f"{some_of(names)} never got a gradient in {counted(len(history), 'update')}, "
        "although the module runs and the optimizer holds it.",
        sites=site(
            rank.steps[update.step].last_before(update.call, Kind.BACKWARD), "does not reach it"
        )
        + site(next(iter(_cut_checkpoints(rank)), None), "has no input that needs a gradient")
        + site(optimizer_declaration(rank, update), "holds it"),
        consequence=f"As a result {percent(share)} of the optimizer's weights are never trained.",
        remedy="Find what cuts the graph after this module, such as detach() or no_grad(), or "
        "the output that the loss does not use. If it is not meant to learn, freeze it.",
        severity=None if is_upstream or share >= _NOTABLE_SHARE else Severity.INFO,
    )


def _modules_called(rank: Rank) -> dict[tuple[str, str], int]:
    """Those with parameters of their own that ran in training, numbered as they first did."""
    cut = {warning.stack for warning in _cut_checkpoints(rank)}
    called: list[tuple[str, str]] = []
    for forward in rank.of_kind(Kind.FORWARD):
        if inner := forward.outcome.get("called"):
            called += map(tuple, inner)
        # Callees are listed where samples are read, so such a call had none.
        elif forward.readings_of(Role.SAMPLE) or forward.stack in cut:
            called.append((forward.subject, forward.details["module"]))
    return {module: number for number, module in enumerate(dict.fromkeys(called))}


def _cut_checkpoints(rank: Rank) -> list[Event]:
    warnings = rank.of_kind(Kind.WARNING)
    return [each for each in warnings if "None of the inputs have" in each.details["message"]]


def _module(key: TensorKey) -> tuple[str, str]:
    return key[0], key[1].rpartition(".")[0]


def _thaws(rank: Rank) -> dict[TensorKey, float]:
    """The step from which a once frozen parameter is known to be trainable, or infinity."""
    models = rank.of_kind(Kind.MODEL)
    thaws = {
        (model.subject, name): math.inf for model in models for name in model.details["frozen"]
    }
    for change in rank.of_kind(Kind.PARAMETERS_CHANGED):
        step = change.step if change.details["change"] == "unfrozen" else math.inf
        thaws |= {(change.subject, name): step for name in change.details["names"]}
    return thaws


def _is_sliced(effect: UpdateEffect) -> bool:
    """ZeRO keeps whole weights, and gradients only for this rank's stretch of them."""
    gradients = effect.update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
    return any("start" in tensor.layout for tensor in gradients.values())
