"""Finds a loaded, converted or exported model that does not give the trained model's output."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ranktrace._analyzer.words import some_of
from ranktrace._replay.subjects.saved.module_copies import run_copy
from ranktrace._replay.subjects.saved.observed import ExportedModule, SavedInStep, TrainedPart
from ranktrace._replay.subjects.saved.origin import ExportOrigin, origin_of
from ranktrace._replay.subjects.saved.outputs import (
    OutputPair,
    are_alike,
    nearest_pair,
    reach_of_update,
    tolerance_for,
)
from ranktrace._replay.subjects.saved.trained import first_elements
from ranktrace._replay.verify.experiment import (
    CannotRun,
    SourceLine,
    Unexamined,
    Violation,
    experiment,
)

# Where the trained model's output is one update old, the export must be this many times further
# from it than that update could have moved it. The estimate is linear, and updates are not.
_MARGIN = 2.0
_SMALLEST_AFTER_UPDATE = 0.2


class _Candidate(NamedTuple):
    """A module of an export, and the trained one for which it may stand."""

    module: Module
    part: TrainedPart
    inputs: list[Any]
    is_same_code: bool


class _Comparison(NamedTuple):
    candidate: _Candidate
    origin: ExportOrigin
    pair: OutputPair
    tolerance: float
    basis: str = ""  # a sentence on what the export was held against, if not a second run


@experiment(
    "export-differs",
    group="round-trip",
    subject="saved",
    category="checkpoint",
    severity="error",
    explained_by=[
        "ranks-overwrite-checkpoint",
        "saved-conversion-wrong",
        "saved-weights-wrong",
        "trained-weights-not-saved",
        "weights-not-loaded",
    ],
)
def run(saved: SavedInStep) -> Iterator[Violation | Unexamined]:
    """A model that was loaded, merged, converted or exported computes otherwise than the trained.

    An export stands for a trained model if it holds that model's latest weights, in any layout,
    with a norm layer folded or with an adapter merged. Both then get the same real input, in eval
    mode. A model that needs other ranks is not run again: its last real output is used, with room
    for the update that has come since.

    **Why it matters.** All shapes fit and loading raises no error, but what is shipped is not the
    model that was trained and evaluated.

    ```python
    gate_up = torch.cat(shards)  # each shard holds its gate rows and then its up rows
    ```

    **Fix.** After converting, compare the outputs of both models on one batch.

    **Not reported.** Averaged, best-epoch, quantised, pruned or recalibrated weights, a part of the
    model, rounding to 16 bits, and a wrapper that prepares the input or rescales the output. Other
    code with constants of its own, or with the same weights and no file in between, is `info`.
    """
    reasons = list(saved.obstacles)
    compared = 0
    for export in saved.exports:
        try:
            comparison = _compare(export, saved)
        except CannotRun as obstacle:
            reasons.append(f"{_name(export.module)} was not compared, since {obstacle}")
            continue
        compared += 1
        if comparison.pair.distance > comparison.tolerance:
            yield _violation(export, comparison)
    if not compared:
        raise CannotRun(reasons[0] if reasons else "the job does not load or convert what it saves")
    for reason in reasons:
        yield Unexamined(f"{reason[0].upper()}{reason[1:]}.")


def _compare(export: ExportedModule, saved: SavedInStep) -> _Comparison:
    """Return the comparison with the trained module that the export is nearest to."""
    obstacle = "it holds none of the latest trained weights, like an average or an earlier epoch"
    comparisons = []
    for candidate in _candidates(export, saved):
        origin = origin_of(candidate.module, candidate.part, is_distributed=saved.is_distributed)
        if not origin.is_of_trained_model:
            continue
        try:
            comparison = _measure(export, candidate, origin, saved)
        except CannotRun as error:
            obstacle = str(error)
            continue
        if comparison.pair.distance <= comparison.tolerance:
            return comparison
        if choice := _choice(export, comparison):
            obstacle = choice
        else:
            comparisons.append(comparison)
    if not comparisons:
        raise CannotRun(obstacle)
    return min(comparisons, key=lambda each: each.pair.distance)


def _candidates(export: ExportedModule, saved: SavedInStep) -> list[_Candidate]:
    """Prefer the modules that have a trained module's code, wherever they are in the export."""
    parts = [part for model in saved.models for part in model]
    own_inputs = [export.call.inputs] if export.call else []
    same, others = [], []
    for part in parts:
        inputs = [call.inputs for call in part.calls[-1:]]
        if _has_same_code(export.module, part, is_whole=True):
            same.append(_Candidate(export.module, part, own_inputs + inputs, True))
            continue
        others.append(_Candidate(export.module, part, own_inputs or inputs, False))
        for module in list(export.module.modules())[1:]:
            if inputs and _has_same_code(module, part, is_whole=False):
                same.append(_Candidate(module, part, inputs, True))
    return same or others


def _has_same_code(module: Module, part: TrainedPart, *, is_whole: bool) -> bool:
    is_script = getattr(module, "original_name", None) == part.kind.__name__
    is_graph = is_whole and isinstance(module, torch.fx.GraphModule)
    if not issubclass(part.kind, type(module)) and not is_script and not is_graph:
        return False
    if type(module) is part.kind and not type(module).__module__.startswith("torch."):
        return True
    # A `Sequential` or a graph is the same code only if it has the same layers.
    prefix = f"{part.path}." if part.path else ""
    names = {prefix + name for name, _ in module.named_parameters()}
    return names == {tensor.name for tensor in part.tensors if tensor.is_parameter}


def _measure(
    export: ExportedModule, candidate: _Candidate, origin: ExportOrigin, saved: SavedInStep
) -> _Comparison:
    part = candidate.part
    if origin.has_others and not any(call.communicates for call in part.calls):
        raise CannotRun(f"{part.name} computes only this rank's part of the output")
    obstacle = CannotRun(f"no input of {part.name} was seen that can be given again")
    comparisons = []
    for inputs in candidate.inputs if part.module else ():
        try:
            comparisons.append(_run_both(candidate, origin, inputs, saved))
        except CannotRun as error:
            obstacle = error
    if comparisons:
        return max(comparisons, key=lambda each: each.pair.distance)
    if any(call.communicates for call in part.calls):
        return _against_last_output(candidate, origin, saved)
    raise obstacle


def _run_both(
    candidate: _Candidate, origin: ExportOrigin, inputs: Any, saved: SavedInStep
) -> _Comparison:
    part = candidate.part
    assert part.module is not None
    trained = run_copy(part.module, inputs, saved.live)
    exported = run_copy(candidate.module, inputs, saved.live)
    pair = nearest_pair(exported, trained)
    if pair is None or not pair.trained.isfinite().all():
        raise CannotRun(f"its outputs have other shapes than the finite ones of {part.name}")
    tolerance = tolerance_for(exported + trained, is_rounded=origin.is_rounded)
    if pair.distance > tolerance:
        again = nearest_pair([pair.trained], run_copy(part.module, inputs, saved.live, seed=1))
        if again is None or again.distance > tolerance:
            raise CannotRun(f"{part.name} draws random numbers in eval mode")
    return _Comparison(candidate, origin, pair, tolerance)


def _against_last_output(
    candidate: _Candidate, origin: ExportOrigin, saved: SavedInStep
) -> _Comparison:
    part = candidate.part
    calls = [call for call in part.calls if call.is_repeatable and call.weights]
    if not calls:
        raise CannotRun(f"{part.name} needs other ranks, and its last outputs cannot be repeated")
    call = calls[-1]
    exported = run_copy(candidate.module, call.inputs, saved.live)
    pair = nearest_pair(exported, call.outputs)
    if pair is None:
        raise CannotRun(f"its outputs have other shapes than this rank's of {part.name}")
    is_rounded = origin.is_rounded or call.under_autocast
    tolerance = tolerance_for(exported + call.outputs, is_rounded=is_rounded)
    moved = [0.0]
    for tensor in part.tensors:
        now = first_elements(tensor.value)
        if tensor.name in call.weights and call.weights[tensor.name].shape == now.shape:
            moved.append(float((now - call.weights[tensor.name]).float().square().mean().sqrt()))
    if max(moved) == 0:
        return _Comparison(candidate, origin, pair, tolerance)
    tolerance = max(tolerance, _SMALLEST_AFTER_UPDATE)
    reach = 0.0
    if pair.distance > tolerance:
        reach = reach_of_update(candidate.module, call.inputs, pair, max(moved))
        if pair.distance < _MARGIN * reach:
            raise CannotRun(f"{part.name} needs other ranks, and has moved too far since its call")
    basis = f" The weights have moved since that call, which explains at most {reach:.0%}."
    return _Comparison(candidate, origin, pair, tolerance, basis)


def _choice(export: ExportedModule, comparison: _Comparison) -> str:
    """Return why an export may differ on purpose, as a phrase, or an empty string."""
    candidate, origin = comparison.candidate, comparison.origin
    if origin.choice:
        return origin.choice
    if export.is_trained_further and not origin.rearranged and not origin.merged:
        return "it is the start of further training"
    if origin.lost and not export.file and not export.load:
        return f"its {origin.lost[0]} is new, and nothing was saved or loaded"
    if candidate.is_same_code or origin.merged:
        return ""
    if comparison.pair.keeps_order and not origin.folded:
        return "its output is the trained model's, rescaled"
    if export.call:
        for call in candidate.part.calls[-1:]:
            if not are_alike(export.call.inputs, call.inputs):
                return "it is given inputs that are prepared otherwise"
    return ""


def _violation(export: ExportedModule, comparison: _Comparison) -> Violation:
    candidate, origin = comparison.candidate, comparison.origin
    is_choice_possible = origin.has_own_vectors and not candidate.is_same_code
    if origin.lost:
        cause = f"In place of {some_of(origin.lost)} it has the values of a new model."
        remedy = "Save and load every trained parameter and buffer."
    elif origin.merged:
        name, factor = next(iter(origin.merged.items()))
        cause = f"Its {name} has the adapter merged in with a factor of {factor:.4g}."
        remedy = "Merge the adapter once, with the factor and layout that its forward pass uses."
    elif origin.folded:
        cause = f"It has a norm layer folded into {some_of(origin.folded)}."
        remedy = (
            "Fold the norm layer's mean, variance, epsilon, weight and bias, and the bias before."
        )
    elif origin.rearranged:
        cause = f"It holds the trained values of {some_of(origin.rearranged)} in another layout."
        remedy = "Check how these weights are joined, split, permuted or transposed."
    else:
        cause = "It holds all the trained weights."
        remedy = (
            "Check that each weight goes to its own layer, and that the settings and tensors "
            "outside `state_dict()` are restored too."
        )
        if export.is_program:
            remedy = "Trace in eval mode, and script any branch that depends on the input."
        is_stored = export.file or export.load or export.is_program
        is_choice_possible |= candidate.is_same_code and not is_stored
    lines = [SourceLine(export.file.stack, "saves")] if export.file else []
    lines += [SourceLine(export.load, "loads"), SourceLine(export.use, "uses the export")]
    return Violation(
        message=f"On the same input, the output of the exported {_name(candidate.module)} is "
        f"{comparison.pair.distance:.1%} away from that of the trained {candidate.part.name}."
        f"{comparison.basis} {cause}",
        remedy=remedy,
        lines=[line for line in lines if line.stack],
        tensors=[*origin.lost, *origin.merged, *origin.folded, *origin.rearranged],
        severity="info" if is_choice_possible else None,
    )


def _name(module: Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))
