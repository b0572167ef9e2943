"""Finds parameters that an optimizer holds and whose module runs, but that get no gradient."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.forward_passes import ForwardPass
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.words import counted, percent, some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# With one update, a parameter may just not have had its turn.
_MIN_UPDATES = 2
# Reading all tensors of every step would be slow, so only this many calls at each end are read.
_CALLS_READ = 8
# An unused part that runs last and has less than this share of the weights is likely a spare head.
_NOTABLE_SHARE = 0.1

_Module = tuple[str, str]  # a model's label, and a submodule's path in it


@rule(
    "parameter-without-gradient",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.update_values, needs.called_modules],
    explained_by=["gradients-discarded", "gather-cuts-gradient", "autocast-spans-update"],
    also_reads=[Probe.MODULES, Probe.PARAMETERS],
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
    effects = update_effects(rank)
    call_order = _call_order(rank)
    if len(effects) < _MIN_UPDATES or not call_order or not rank.of_kind(Kind.BACKWARD):
        return
    reached = _reached_by_backward(rank)
    held = _first_weights(effects)
    unreached = {key: weight for key, weight in held.items() if key not in reached}
    cut_off = [
        key for key in _trainable_and_unchanged(rank, unreached) if _module(key) in call_order
    ]
    if not cut_off or _has_sliced_gradients(effects[0].update):
        return
    last_learning = max((call_order.get(_module(key), -1) for key in reached), default=-1)
    is_upstream = any(call_order[_module(key)] < last_learning for key in cut_off)
    sizes = {key: math.prod(weight.layout["shape"]) for key, weight in held.items()}
    share = sum(sizes[key] for key in cut_off) / max(sum(sizes.values()), 1)
    yield _fault(rank, cut_off, share, is_spare_head=not is_upstream and share < _NOTABLE_SHARE)


def _module(key: TensorKey) -> _Module:
    owner, name = key
    return owner, name.rpartition(".")[0]


def _call_order(rank: Rank) -> dict[_Module, int]:
    """Number the modules that have parameters of their own, as they first ran in training."""
    cut_lines = {warning.stack for warning in _checkpoint_warnings(rank)}
    called: list[_Module] = []
    for forward in rank.of_kind(Kind.FORWARD):
        if submodules := forward.outcome.get("called"):
            called += [(model, path) for model, path in submodules]
        elif forward.readings_of(Role.SAMPLE) or forward.stack in cut_lines:
            # Submodules are listed wherever samples are read, so this call had none.
            called.append((forward.subject, ForwardPass(forward).module_path))
    return {module: number for number, module in enumerate(dict.fromkeys(called))}


def _checkpoint_warnings(rank: Rank) -> list[Event]:
    """Return torch's warnings that no input of a checkpointed function requires a gradient."""
    warnings = rank.of_kind(Kind.WARNING)
    return [each for each in warnings if "None of the inputs have" in each.details["message"]]


def _reached_by_backward(rank: Rank) -> set[TensorKey]:
    """Return the parameters that had a gradient, be it zero, in an update or an early backward."""
    distinct = {effect.with_gradient for effect in update_effects(rank)}
    reached: set[TensorKey] = set().union(*distinct)
    for backward in rank.of_kind(Kind.BACKWARD)[:_CALLS_READ]:
        reached.update(backward.column(Role.GRADIENT, "hash"))
    return reached


def _first_weights(effects: list[UpdateEffect]) -> dict[TensorKey, RecordedTensor]:
    """Return the weights that the first updates held, each as it was first seen."""
    weights: dict[TensorKey, RecordedTensor] = {}
    for effect in effects[:_CALLS_READ]:
        weights = effect.update.outermost_step.tensors(Role.UPDATED_WEIGHT) | weights
    return weights


def _trainable_and_unchanged(
    rank: Rank, weights: dict[TensorKey, RecordedTensor]
) -> list[TensorKey]:
    """Return those of some weights that are not frozen, and are still the same at the run's end."""
    effects = update_effects(rank)
    trainable_from = _trainable_from(rank)
    last_hashes: dict[TensorKey, int] = {}
    for effect in effects[-_CALLS_READ:]:
        last_hashes |= effect.update.weights("hash")
    keys = []
    for key, weight in weights.items():
        if "start" in weight.layout:  # a shard may be empty, or have its gradient on another rank
            continue
        is_trainable = trainable_from.get(key, 0) < effects[-1].update.step
        if is_trainable and last_hashes.get(key, weight.hash) == weight.hash:
            keys.append(key)
    return keys


def _trainable_from(rank: Rank) -> dict[TensorKey, float]:
    """Return the step from which each once frozen parameter is known to train, or infinity."""
    steps: dict[TensorKey, float] = {}
    for model in rank.of_kind(Kind.MODEL):
        for name in model.details["frozen"]:
            steps[model.subject, name] = math.inf
    for change in rank.of_kind(Kind.PARAMETERS_CHANGED):
        step = change.step if change.details["change"] == "unfrozen" else math.inf
        for name in change.details["names"]:
            steps[change.subject, name] = step
    return steps


def _has_sliced_gradients(update: Update) -> bool:
    """Return whether, as with ZeRO, a rank has whole weights but only a slice of the gradients."""
    gradients = update.inner_steps[0].tensors(Role.APPLIED_GRADIENT)
    return any("start" in tensor.layout for tensor in gradients.values())


def _fault(rank: Rank, cut_off: list[TensorKey], share: float, *, is_spare_head: bool) -> Fault:
    effects = update_effects(rank)
    trainable_from = _trainable_from(rank)
    start = min(trainable_from.get(key, 0) for key in cut_off)
    update = next(effect.update for effect in effects if effect.update.step >= start)
    backward = rank.steps[update.step].last_before(update.call, Kind.BACKWARD)
    names = names_of(cut_off)
    return Fault(
        step=update.step,
        ranks=[rank.number],
        tensors=names,
        message=f"{some_of(names)} never got a gradient in {counted(len(effects), 'update')}, "
        "although the module runs and the optimizer holds it.",
        sites=site(backward, "does not reach it")
        + site_of_first(_checkpoint_warnings(rank), "has no input that needs a gradient")
        + site(optimizer_declaration(rank, update), "holds it"),
        consequence=f"As a result {percent(share)} of the optimizer's weights are never trained.",
        remedy="Find what cuts the graph after this module, such as detach() or no_grad(), or "
        "the output that the loss does not use. If it is not meant to learn, freeze it.",
        severity=Severity.INFO if is_spare_head else None,
    )
