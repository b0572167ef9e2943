"""Compares what happens between backward and the next forward pass with a good run."""

import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import describe_factor, scale_factor
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

# A constant factor shows in the first few steps.
_STEPS_COMPARED = 8
# Factors count as constant within 1%. Those of clipping by norm vary with the gradients.
_MAX_FACTOR_SPREAD = 1.01
# The runs' constant factors must be clearly further apart than that spread.
_MIN_FACTOR_RATIO = 1.2

_DIVERGENCE_MESSAGES = {
    DivergenceStage.APPLIED: "Backward gives the same gradients as in the good run, but those "
    "that this update applies differ",
    DivergenceStage.UPDATE: "This update has the same weights, gradients and hyperparameters as "
    "in the good run, but its results differ",
    DivergenceStage.CARRIED: "This backward adds to other gradients than in the good run, so "
    "they differ",
    DivergenceStage.BUFFER: "The model has computed the same as in the good run, but its buffers "
    "differ",
    DivergenceStage.WEIGHT: "The last update gave the same weights as in the good run, but those "
    "that this forward pass starts from differ",
}


@baseline_rule("update-changed", Category.UPDATE)
def check(pair: RankPair) -> Iterator[Change]:
    """The same gradients lead to other weights than in the good run.

    With the same seed and data this finds any change between backward and the next forward pass.
    Without, it finds gradients that are multiplied by another constant on the way.

    **Why it matters.** Gradients that are divided once more, an optimizer that forgets its state,
    and an average with the wrong decay all still train.

    **Fix.** Look at what the program does to gradients, weights and the optimizer's state around
    this line.

    **Not reported.** Differences of the size of rounding, and what another finding explains.
    """
    yield from filter(None, [_changed_result(pair), _changed_gradient_factor(pair)])


def _changed_result(pair: RankPair) -> Change | None:
    """Report runs that are equal value by value until backward ends, and differ soon after."""
    divergence = pair.divergence_at(*_DIVERGENCE_MESSAGES)
    if divergence is None:
        return None
    step = divergence.event.step
    sites = site(divergence.event) + pair.call_sites(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
    if divergence.stage == DivergenceStage.UPDATE:
        sites = sites[:1] + pair.first_site(Kind.OPTIMIZER) + sites[1:]
    distance = percent(divergence.joint_distance, estimate=True)
    return Change(
        topic="result",
        step=step,
        tensors=divergence.tensor_names,
        message=f"{_DIVERGENCE_MESSAGES[divergence.stage]} by {distance}, most in "
        f"{some_of(divergence.tensor_names)}.",
        sites=sites,
        remedy="Look at what is done to gradients, weights and optimizer state around here.",
        evidence=ChangeEvidence.RESULT,
    )


def _changed_gradient_factor(pair: RankPair) -> Change | None:
    """Find gradients that are multiplied by another constant between backward and the update."""
    if not pair.runs.same_layout:
        return None
    factors = _constant_factors(pair.current)
    good_factors = _constant_factors(pair.good)
    ratio = scale_factor(factors, good_factors, _MIN_FACTOR_RATIO)
    if not ratio:
        return None
    return Change(
        topic="factor",
        step=pair.first_step,
        message="Between backward and this update, the gradients are multiplied by a factor "
        f"{describe_factor(ratio)} in the good run.",
        sites=pair.call_sites(0, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
        remedy="Look for a division of the gradients that is missing, or is made twice.",
        evidence=ChangeEvidence.RESULT,
    )


def _constant_factors(matched: MatchedRank) -> list[float]:
    """Return, by step, the applied gradients' norm over their norm after backward, if constant."""
    factors = []
    for step in matched.steps[:_STEPS_COMPARED]:
        if not step.updates:
            continue
        update = step.updates[0]
        backward = step.last_before(update.call, Kind.BACKWARD)
        computed = backward.column(Role.GRADIENT, "norm") if backward else {}
        applied = update.gradients("norm")
        if update.uses_grad_scaler or not applied or not applied.keys() <= computed.keys():
            return []
        computed_norm = math.hypot(*(computed[key] for key in applied))
        if computed_norm:
            factors.append(math.hypot(*applied.values()) / computed_norm)
    is_constant = len(factors) > 1 and max(factors) <= _MAX_FACTOR_SPREAD * min(factors)
    return factors if is_constant else []
