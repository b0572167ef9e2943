"""Compares the magnitudes of initial weights and first gradients with those of a good run."""

import math
from collections.abc import Iterator
from statistics import median

from ranktrace._analyzer.check.baseline.change import (
    Change,
    ChangeEvidence,
    baseline_rule,
    same_start,
)
from ranktrace._analyzer.check.baseline.invariants import describe_factor, scale_factor
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.compare.match_parameters import FirstReading
from ranktrace._analyzer.compare.sketches import root_mean_square
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# The logarithms of the root mean squares of two random draws of n elements differ by about
# 1 / sqrt(n). Initial weights may be this many such deviations apart, times a fixed margin.
_ALLOWED_DEVIATIONS = 6
_WEIGHT_MARGIN = 1.25
# Smaller tensors have no magnitude to speak of: it varies too much with the seed.
_MIN_WEIGHT_ELEMENTS = 3
_MIN_GRADIENT_ELEMENTS = 16
# Only the first gradients are compared, since later ones depend on how well training goes.
_STEPS_COMPARED = 3
# One gradient varies with the seed and the data more than all of them do together.
_MIN_FACTOR_OF_MOST_GRADIENTS = 20
_MIN_FACTOR_OF_ONE_GRADIENT = 100
# A gradient below this share of the largest may be zero in theory, as that of a bias before a
# normalisation is, and then it is only noise.
_NOISE_SHARE = 1e-4

_Magnitudes = dict[
    TensorKey, list[float]
]  # the root mean square of each gradient, update by update


@baseline_rule(
    "magnitudes-changed",
    Category.NUMERICS,
    needs=[same_start],
    explained_by=["checkpoint", "checkpoints-changed", "ties-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Initial weights, or the first gradients, are of another magnitude than in the good run.

    **Why it matters.** An initialisation that is skipped, as after `to_empty()`, or that is
    overwritten by a default, decides whether a deep model trains at all.

    **Fix.** See which code initialises these tensors last.

    **Not reported.** What another seed or other data can do: the bound for weights follows from
    their size, and gradients must be 20 times apart in all tensors, or 100 times in one.
    """
    yield from filter(None, [_changed_initialisation(pair), _changed_gradients(pair)])


def _changed_initialisation(pair: RankPair) -> Change | None:
    current = _initial_tensors(pair.current)
    good = _initial_tensors(pair.good)
    statistics = _running_statistics(pair.current)
    changed = []
    for key, initial in current.items():
        is_comparable = key in good and key not in statistics
        if is_comparable and _has_other_magnitude(initial.tensor, good[key].tensor):
            changed.append(key)
    if not changed:
        return None
    first = changed[0]
    names = names_of(changed)
    message = (
        f"{names[0]} starts with a root mean square of "
        f"{root_mean_square(current[first].tensor):.3g}, and in the good run of "
        f"{root_mean_square(good[first].tensor):.3g}."
    )
    if len(names) > 1:
        message += f" So it is with {some_of(names[1:])}."
    return Change(
        topic="weights",
        step=0,
        tensors=names,
        message=message,
        sites=site(current[first].event)
        + pair.first_site(Kind.OPTIMIZER)
        + pair.call_sites(0, Kind.BACKWARD),
        remedy="Initialise them as the good run does, after the model is materialised.",
    )


def _initial_tensors(matched: MatchedRank) -> dict[TensorKey, FirstReading]:
    """Return the weights and buffers that were read in the first step."""
    tensors = matched.weights | matched.buffers
    return {key: first for key, first in tensors.items() if first.event.step == 0}


def _running_statistics(matched: MatchedRank) -> set[TensorKey]:
    keys: set[TensorKey] = set()
    for model in matched.rank.of_kind(Kind.MODEL):
        keys.update(matched.key((model.subject, name)) for name in model.details["statistics"])
    return keys


def _has_other_magnitude(tensor: RecordedTensor, good: RecordedTensor) -> bool:
    """Return whether two initial tensors are further apart than another seed can explain."""
    if tensor.layout != good.layout or "float" not in tensor.layout["dtype"]:
        return False
    size = math.prod(tensor.layout["shape"])
    if size < _MIN_WEIGHT_ELEMENTS:
        return False
    low, high = sorted([root_mean_square(tensor), root_mean_square(good)])
    return high > low * _WEIGHT_MARGIN * math.exp(_ALLOWED_DEVIATIONS / math.sqrt(size))


def _changed_gradients(pair: RankPair) -> Change | None:
    factors = _gradient_factors(_gradient_magnitudes(pair.current), _gradient_magnitudes(pair.good))
    if not factors:
        return None
    names = names_of(factors)
    return Change(
        topic="gradients",
        step=pair.first_step,
        tensors=names,
        message=f"The first gradients of {some_of(names)} are "
        f"{describe_factor(median(factors.values()))} in the good run.",
        sites=pair.call_sites(0, Kind.BACKWARD, Kind.FORWARD, Kind.OPTIMIZER_STEP),
        remedy="Look for a scale or a normalisation that is new or gone.",
        evidence=ChangeEvidence.SCALE,
    )


def _gradient_magnitudes(matched: MatchedRank) -> _Magnitudes:
    optimizer_steps: list[Event] = []
    for step in matched.steps[:_STEPS_COMPARED]:
        for update in step.updates:
            optimizer_steps += update.inner_steps
    magnitudes: _Magnitudes = {}
    for call in optimizer_steps:
        for key, gradient in matched.tensors(call, Role.APPLIED_GRADIENT).items():
            if math.prod(gradient.layout["shape"]) >= _MIN_GRADIENT_ELEMENTS:
                magnitudes.setdefault(key, []).append(root_mean_square(gradient))
    return magnitudes


def _gradient_factors(current: _Magnitudes, good: _Magnitudes) -> dict[TensorKey, float]:
    """Return the gradients that are of another magnitude than in the good run, with the factor."""
    shared = [key for key in current if key in good]
    factors = {}
    for key in shared:
        if factor := scale_factor(current[key], good[key], _MIN_FACTOR_OF_MOST_GRADIENTS):
            factors[key] = factor
    if 2 * len(factors) > len(shared):
        return factors

    noise = _noise_level(current)
    good_noise = _noise_level(good)
    outliers = {}
    for key, factor in factors.items():
        is_signal = min(current[key]) > noise or min(good[key]) > good_noise
        if is_signal and scale_factor(current[key], good[key], _MIN_FACTOR_OF_ONE_GRADIENT):
            outliers[key] = factor
    return outliers


def _noise_level(magnitudes: _Magnitudes) -> float:
    return _NOISE_SHARE * max((max(values) for values in magnitudes.values()), default=0)
