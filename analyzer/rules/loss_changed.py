from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import factor_apart, times
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.operations import changed_operations, comparable_operations
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Site, site
from ranktrace._analyzer.training.loss_scaling import unscaled_loss
from ranktrace._tracer.format.vocabulary import Kind

_STEPS, _LEAST_FACTOR = 3, 10


@baseline_rule(
    "loss-changed",
    Category.LOSS,
    explained_by=[
        "loss",
        "sync",
        "gather-cuts-gradient",
        "backward-through-collective",
        "parameter-without-gradient",
        "trained-parameters-changed",
        "calls-changed",
        "synchronisation-changed",
        "collectives-changed",
        "mode-changed",
        "precision-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """The loss is made from the model's output in another way than in the good run.

    It has other operations or another reduction, or begins ten times larger or smaller. With the
    same seed and data, any other value from the same output counts.

    **Why it matters.** A loss that is summed, or not divided for accumulation, multiplies the
    learning rate. One that has lost a term, a mask or a shift falls, and teaches another thing.

    **Fix.** Compare the lines between the forward pass and backward with those of the good run.

    **Not reported.** Operations that come and go with the data, and factors when the numbers of
    ranks differ.
    """
    if both := comparable_operations(pair):
        ours, theirs = ([each.of_loss for each in side] for side in both)
        if found := changed_operations(pair, ours, theirs, counts=pair.has_same_shapes):
            step = both[0][0].backward.step
            yield Change(
                topic="operations",
                step=step,
                message=f"Beside that of the good run, this loss {found}.",
                sites=_sites(pair, step),
                remedy="Compute the loss as the good run does.",
            )
    if parting := pair.parting_at(DivergenceStage.LOSS):
        step, backward = parting.event.step, parting.event
        index = pair.ours.rank.steps[step].of_kind(Kind.BACKWARD).index(backward)
        values = [_losses(side, step)[index] for side in (pair.ours, pair.theirs)]
        told = f" ({values[0]:.6g} and {values[1]:.6g})" if None not in values else ""
        yield Change(
            topic="value",
            step=step,
            message=f"The output is the same as in the good run, but the loss is not{told}.",
            sites=_sites(pair, step),
            remedy="Compare the loss's targets, masks, weights and divisor with the good run's.",
            evidence=ChangeEvidence.LOCKSTEP,
        )
    factors = [
        factor_apart(_levels(pair.ours, mean), _levels(pair.theirs, mean), _LEAST_FACTOR)
        for mean in (False, True)
    ]
    if factors[0] and factors[1] and pair.runs.same_start:
        yield Change(
            topic="scale",
            step=pair.first_step,
            message=f"The loss begins {times(factors[0])} in the good run.",
            sites=_sites(pair, pair.first_step),
            remedy="Look at its reduction and its weights, and at the scale of its targets.",
            evidence=ChangeEvidence.SCALE,
        )


def _sites(pair: RankPair, number: int) -> list[Site]:
    """A function leaves no event, so look for the line that gives backward its loss."""
    step = pair.ours.rank.steps[number]
    backward = next(iter(step.of_kind(Kind.BACKWARD)), None)
    modules = [each for each in step.of_kind(Kind.FORWARD) if not each.subject]
    found = site(modules[-1]) if modules else pair.line_of_the_loss(backward)
    return found + site(backward) + pair.landmarks(number, Kind.FORWARD)


def _losses(side: MatchedRank, number: int) -> list[float | None]:
    step = side.rank.steps[number]
    return [unscaled_loss(step, backward) for backward in step.of_kind(Kind.BACKWARD)]


def _levels(side: MatchedRank, mean: bool) -> list[float]:
    steps = (_losses(side, step.number) for step in side.steps[:_STEPS])
    return [sum(each or 0 for each in s) / (len(s) if mean else 1) for s in steps if s]
