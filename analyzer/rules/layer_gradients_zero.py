"""Finds weight matrices whose gradient is zero in every update, for a reason that will not pass."""

import math
from collections.abc import Iterator, Set
from itertools import groupby
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, confirmed_across_shards, merge_across_shards, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_last
from ranktrace._analyzer.training.autograd_graphs import AutogradGraph, autograd_graphs
from ranktrace._analyzer.training.update_effects import UpdateEffect, update_effects
from ranktrace._analyzer.training.zero_gradients import (
    behind_flat_operations,
    has_sharded_gradients,
    layer_that_passes_nothing_back,
)
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Each layer that starts at zero holds back the gradient for one update. A diffusion transformer
# has two in a row, and a ControlNet on it a third.
_MIN_STEPS = 6
# More than the first steps that `trace verify` runs.
_MIN_STEPS_OF_UNFINISHED_RUN = 12
# Reading every backward pass would be slow, and a gradient that is masked later shows in the first.
_BACKWARDS_READ = 8


class _Cause(NamedTuple):
    matrices: Set[TensorKey]
    reason: str
    remedy: str
    may_pass: bool = False  # a factor that is 0 may be raised later


@rule(
    "layer-gradients-zero",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.backward],
    silence_needs=[needs.update_values, needs.graph, needs.steps(_MIN_STEPS)],
    explained_by=["all-gradients-zero", "gather-cuts-gradient"],
    also_reads=[Probe.MODULES],
)
@merge_across_shards
def check(run: Run) -> Iterator[Fault]:
    """The gradient of a trained weight matrix is exactly zero in every update, and will stay so.

    **Why it matters.** That layer keeps its initial weights while the loss falls a little. Its
    output passes through `round()` or `sign()`, both factors of an adapter start at zero, or
    nothing comes back from the next layer: a gate is 0, every unit is dead, or a custom backward
    returns zeros.

    ```python
    codes = torch.round(encoder(x))  # without a straight-through estimator
    ```

    **Fix.** Pass the gradient around a rounding with `x + (x.round() - x).detach()`. Start only one
    of two factors at zero. If the layer is not meant to learn, freeze it.

    **Not reported.** Layers behind one that starts at zero, and gradients that are masked after
    backward. An unused expert, a head whose loss has a weight of 0, and attention over one key are
    left to `vanishing-gradients`, which is `info`. So is a factor of 0 in the first steps of a run
    that has not ended.
    """
    yield from confirmed_across_shards([_faults_of(rank) for rank in run.ranks.values()])


@rank_summary
def _faults_of(rank: Rank) -> list[tuple[Fault, bool]]:
    """Return the first fault of a rank, with whether the rank sees only shards of gradients."""
    by_segment = groupby(update_effects(rank), lambda each: rank.steps[each.update.step].segment)
    for _, group in by_segment:
        effects = list(group)
        if fault := _of_segment(rank, effects):
            return [(fault, has_sharded_gradients(effects[0]))]
    return []


def _of_segment(rank: Rank, effects: list[UpdateEffect]) -> Fault | None:
    distinct = {(effect.with_gradient, effect.with_nonzero_gradient) for effect in effects}
    learning: set[TensorKey] = set().union(*(nonzero for _, nonzero in distinct))
    zero = set().union(*(present for present, _ in distinct)) - learning
    if not zero:
        return None
    # Only a step that moves some weight can end the wait of the layers behind a zero.
    moving_steps = {effect.update.step for effect in effects if effect.moved}
    counted_effects = []
    for effect in effects:
        if effect.update.step in moving_steps and not zero.isdisjoint(effect.with_gradient):
            counted_effects.append(effect)
    if len({effect.update.step for effect in counted_effects}) < _MIN_STEPS:
        return None

    first = counted_effects[0].update
    steps = range(effects[0].update.step, effects[-1].update.step + 1)
    backwards = []
    for number in steps:
        backwards += rank.steps[number].of_kind(Kind.BACKWARD)
    for backward in backwards[:_BACKWARDS_READ] + backwards[-_BACKWARDS_READ:]:
        learning |= backward.nonzero(Role.GRADIENT)
        learning.update(backward.nonfinite(Role.GRADIENT))
    weights = _matrices([*effects[:_BACKWARDS_READ], counted_effects[-1]])
    starved = {key: weights[key] for key in zero - learning if key in weights}
    if not starved:
        return None
    graphs = [graph for graph in autograd_graphs(rank) if graph.backward.step in steps]
    cause = _find_cause(graphs, starved, learning & weights.keys())
    if cause is None:
        return None

    names = names_of(key for key in weights if key in cause.matrices)
    step = rank.steps[first.step]
    owners = {owner for owner, _ in cause.matrices}
    forwards = [forward for forward in step.training_forwards if forward.subject in owners]
    models = [model for model in rank.of_kind(Kind.MODEL) if model.subject in owners]
    is_only_a_start = not rank.ended_well and len(steps) < _MIN_STEPS_OF_UNFINISHED_RUN
    return Fault(
        step=effects[0].update.step,
        ranks=[rank.number],
        tensors=names,
        message=f"The gradient of {some_of(names)} is zero in all "
        f"{counted(len(counted_effects), 'update')}: {cause.reason}.",
        sites=site(step.last_before(first.call, Kind.BACKWARD))
        + site_of_last(forwards)
        + site_of_last(models, "makes the weights"),
        remedy=cause.remedy,
        severity=Severity.INFO if cause.may_pass and is_only_a_start else None,
    )


def _matrices(effects: list[UpdateEffect]) -> dict[TensorKey, RecordedTensor]:
    """Return the weights with several dimensions, as the last of some updates left them."""
    matrices = {}
    for effect in effects:
        for key, weight in effect.update.outermost_step.tensors(Role.UPDATED_WEIGHT).items():
            shape = weight.layout.get("whole_shape", weight.layout["shape"])
            if len(shape) > 1 and math.prod(weight.layout["shape"]) > 0:
                matrices[key] = weight
    return matrices


def _find_cause(
    graphs: list[AutogradGraph], starved: dict[TensorKey, RecordedTensor], learning: Set[TensorKey]
) -> _Cause | None:
    for graph in graphs:
        behind, operation = behind_flat_operations(graph)
        if blocked := behind & starved.keys():
            return _Cause(
                blocked,
                f"it reaches the loss only through {operation}(), whose derivative is 0",
                f"Pass the gradient straight through, with x + (x.{operation}() - x).detach().",
            )
    if len(starved) > 1 and all(weight.is_zero for weight in starved.values()):
        return _Cause(
            starved.keys(),
            "these weights are zero too, and each cancels the gradient of another",
            "Of matrices that are multiplied, start only the last at zero.",
        )
    # A recurrent layer that sees one time step has no gradient for its recurrent matrix alone.
    learning_modules = {_module_of(key) for key in learning}
    whole_layers = {key for key in starved if _module_of(key) not in learning_modules}
    remedy = (
        "Look between these layers for a factor of 0, a dead or saturated activation, or a custom "
        "backward that returns zeros. If they are not meant to learn, freeze them."
    )
    for graph in graphs:
        if next_layer := layer_that_passes_nothing_back(graph, learning, whole_layers):
            return _Cause(
                whole_layers,
                f"none comes back from {next_layer[1]}, which learns",
                remedy,
                may_pass=True,
            )
    if not learning and len(starved) > 1:
        return _Cause(starved.keys(), "no matrix learns at all", remedy, may_pass=True)
    return None


def _module_of(key: TensorKey) -> tuple[str, str]:
    owner, name = key
    return owner, name.rpartition(".")[0]
