import math
from collections.abc import Iterator
from statistics import median

from ranktrace._analyzer.check.baseline.change import (
    Change,
    ChangeEvidence,
    baseline_rule,
    same_start,
)
from ranktrace._analyzer.check.baseline.invariants import factor_apart, times
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.compare.sketches import root_mean_square
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_FEWEST_ELEMENTS, _STEPS = 16, 3
_FACTOR_OF_ALL, _FACTOR_OF_ONE, _NOISE = 20, 100, 1e-4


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
    ours, theirs = (side.weights | side.buffers for side in (pair.ours, pair.theirs))
    statistics = {
        pair.ours.key((model.subject, name))
        for model in pair.ours.events(Kind.MODEL)
        for name in model.details["statistics"]
    }
    odd = [
        key
        for key, (tensor, event) in ours.items()
        if key in theirs and key not in statistics and event.step == theirs[key][1].step == 0
        if _starts_elsewhere(tensor, theirs[key][0])
    ]
    for key in odd[:1]:
        names = names_of(odd)
        own, usual = (root_mean_square(side[key][0]) for side in (ours, theirs))
        more = f" So it is with {some_of(names[1:])}." if names[1:] else ""
        optimizer = pair.first_site(Kind.OPTIMIZER)
        yield Change(
            topic="weights",
            step=0,
            tensors=names,
            message=f"{key[1]} starts with a root mean square of {own:.3g}, and in the good run "
            f"of {usual:.3g}.{more}",
            sites=site(ours[key][1]) + optimizer + pair.landmarks(0, Kind.BACKWARD),
            remedy="Initialise them as the good run does, after the model is materialised.",
        )
    yield from _gradients(pair)


def _size(tensor: RecordedTensor) -> int:
    return math.prod(tensor.layout["shape"])


def _starts_elsewhere(ours: RecordedTensor, theirs: RecordedTensor) -> bool:
    if ours.layout != theirs.layout or "float" not in ours.layout["dtype"] or _size(ours) < 3:
        return False
    low, high = sorted([root_mean_square(ours), root_mean_square(theirs)])
    # The logarithms of two samples' deviations differ by about 1 / sqrt(n).
    return high > low * 1.25 * math.exp(6 / math.sqrt(_size(ours)))


def _gradients(pair: RankPair) -> Iterator[Change]:
    ours, theirs = _gradient_levels(pair.ours), _gradient_levels(pair.theirs)
    keys = [key for key in ours if key in theirs]
    factors = {key: factor_apart(ours[key], theirs[key], _FACTOR_OF_ALL) for key in keys}
    apart = {key: factor for key, factor in factors.items() if factor}
    if 2 * len(apart) <= len(keys):
        tops = [max((max(each) for each in side.values()), default=0) for side in (ours, theirs)]
        apart = {
            key: factor
            for key, factor in apart.items()
            if factor_apart(ours[key], theirs[key], _FACTOR_OF_ONE)
            # A gradient that is zero in theory, as that of a bias before a norm, is noise.
            and (min(ours[key]) > _NOISE * tops[0] or min(theirs[key]) > _NOISE * tops[1])
        }
    if names := names_of(apart):
        yield Change(
            topic="gradients",
            step=pair.first_step,
            tensors=names,
            message=f"The first gradients of {some_of(names)} are {times(median(apart.values()))} "
            "in the good run.",
            sites=pair.landmarks(0, Kind.BACKWARD, Kind.FORWARD, Kind.OPTIMIZER_STEP),
            remedy="Look for a scale or a normalisation that is new or gone.",
            evidence=ChangeEvidence.SCALE,
        )


def _gradient_levels(side: MatchedRank) -> dict[TensorKey, list[float]]:
    levels: dict[TensorKey, list[float]] = {}
    for step in side.steps[:_STEPS]:
        for real in (each for update in step.updates for each in update.inner_steps):
            for key, tensor in side.tensors(real, Role.APPLIED_GRADIENT).items():
                if _size(tensor) >= _FEWEST_ELEMENTS:
                    levels.setdefault(key, []).append(root_mean_square(tensor))
    return levels
