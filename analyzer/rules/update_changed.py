import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import factor_apart, times
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_WHAT = {
    DivergenceStage.APPLIED: "Backward gives the same gradients as in the good run, but those "
    "that this "
    "update applies differ",
    DivergenceStage.UPDATE: "This update has the same weights, gradients and hyperparameters "
    "as in the good "
    "run, but its results differ",
    DivergenceStage.CARRIED: "This backward adds to other gradients than in the good run, so "
    "they differ",
    DivergenceStage.BUFFER: "The model has computed the same as in the good run, but its "
    "buffers differ",
    DivergenceStage.WEIGHT: "The last update gave the same weights as in the good run, but "
    "those that this "
    "forward pass starts from differ",
}
_STEPS, _STEADY, _LEAST_FACTOR = 8, 1.01, 1.2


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
    if found := pair.parting_at(*_WHAT):
        step = found.event.step
        sites = site(found.event) + pair.landmarks(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
        optimizer = pair.first_site(Kind.OPTIMIZER)
        yield Change(
            topic="result",
            step=step,
            tensors=found.tensors,
            message=f"{_WHAT[found.stage]} by {percent(found.distance, estimate=True)}, most in "
            f"{some_of(found.tensors)}.",
            sites=sites[:1] + optimizer + sites[1:]
            if found.stage == DivergenceStage.UPDATE
            else sites,
            remedy="Look at what is done to gradients, weights and optimizer state around here.",
            evidence=ChangeEvidence.LOCKSTEP,
        )
    ours, theirs = _factors(pair.ours), _factors(pair.theirs)
    if pair.runs.same_layout and (factor := factor_apart(ours, theirs, _LEAST_FACTOR)):
        yield Change(
            topic="factor",
            step=pair.first_step,
            message="Between backward and this update, the gradients are multiplied by a factor "
            f"{times(factor)} in the good run.",
            sites=pair.landmarks(0, Kind.OPTIMIZER_STEP, Kind.BACKWARD),
            remedy="Look for a division of the gradients that is missing, or is made twice.",
            evidence=ChangeEvidence.LOCKSTEP,
        )


def _factors(side: MatchedRank) -> list[float]:
    """From the gradients as backward leaves them to those applied; none unless it is constant."""
    factors = []
    for step in side.steps[:_STEPS]:
        for update in step.updates[:1]:
            backward = step.last_before(update.call, Kind.BACKWARD)
            made = backward.column(Role.GRADIENT, "norm") if backward else {}
            applied = update.gradients("norm")
            if update.uses_grad_scaler or not applied or not applied.keys() <= made.keys():
                return []
            before = math.hypot(*(made[key] for key in applied))
            factors += [math.hypot(*applied.values()) / before] if before else []
    return factors if len(factors) > 1 and max(factors) <= _STEADY * min(factors) else []
