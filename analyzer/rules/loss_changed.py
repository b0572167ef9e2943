"""Compares the loss's operations, value and magnitude with those of a good run."""

import re
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import describe_factor, scale_factor
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.operations import changed_operations, comparable_operations
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site_of_first, site_of_last
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.loss_scaling import unscaled_loss
from ranktrace._tracer.format.locations import at_line
from ranktrace._tracer.format.vocabulary import Kind

# Only the first losses are compared, since later ones depend on how well training goes.
_STEPS_COMPARED = 3
# Another seed or dataset changes the first loss too, so only an order of magnitude counts.
_MIN_SCALE_FACTOR = 10
# How far above the call of backward the assignment of the loss is looked for.
_LINES_SEARCHED = 16

_VARIABLE = re.compile(r"(?<![.\w])[A-Za-z_]\w*")
_ASSIGNMENT = re.compile(r"\s*(\w+) *[-+*/]?= ")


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
    changes = [_changed_graph(pair), _changed_value(pair), _changed_scale(pair)]
    yield from filter(None, changes)


def _changed_graph(pair: RankPair) -> Change | None:
    """Find operations between the model's output and the loss that are new or gone."""
    graphs = comparable_operations(pair)
    if graphs is None:
        return None
    current, good = graphs
    operations = changed_operations(
        pair,
        [step.of_loss for step in current],
        [step.of_loss for step in good],
        counts=pair.has_same_shapes,
    )
    if not operations:
        return None
    step = current[0].backward.step
    return Change(
        topic="operations",
        step=step,
        message=f"Beside that of the good run, this loss {operations}.",
        sites=_loss_sites(pair, step),
        remedy="Compute the loss as the good run does.",
    )


def _changed_value(pair: RankPair) -> Change | None:
    """Report runs that are equal value by value until a loss differs."""
    divergence = pair.divergence_at(DivergenceStage.LOSS)
    if divergence is None:
        return None
    number = divergence.event.step
    step = pair.current.rank.steps[number]
    index = step.of_kind(Kind.BACKWARD).index(divergence.event)
    loss = _losses(step)[index]
    good_loss = _losses(pair.good.rank.steps[number])[index]
    values = ""
    if loss is not None and good_loss is not None:
        values = f" ({loss:.6g} and {good_loss:.6g})"
    return Change(
        topic="value",
        step=number,
        message=f"The output is the same as in the good run, but the loss is not{values}.",
        sites=_loss_sites(pair, number),
        remedy="Compare the loss's targets, masks, weights and divisor with the good run's.",
        evidence=ChangeEvidence.RESULT,
    )


def _changed_scale(pair: RankPair) -> Change | None:
    """Find first losses of another magnitude, whether a step's are summed or averaged.

    Another number of micro-batches changes one of the two, but not both.
    """
    current = _first_losses(pair.current)
    good = _first_losses(pair.good)
    of_sums = scale_factor(_sums(current), _sums(good), _MIN_SCALE_FACTOR)
    of_means = scale_factor(_means(current), _means(good), _MIN_SCALE_FACTOR)
    if not of_sums or not of_means or not pair.runs.same_start:
        return None
    return Change(
        topic="scale",
        step=pair.first_step,
        message=f"The loss begins {describe_factor(of_sums)} in the good run.",
        sites=_loss_sites(pair, pair.first_step),
        remedy="Look at its reduction and its weights, and at the scale of its targets.",
        evidence=ChangeEvidence.SCALE,
    )


def _losses(step: Step) -> list[float | None]:
    return [unscaled_loss(step, backward) for backward in step.of_kind(Kind.BACKWARD)]


def _first_losses(matched: MatchedRank) -> list[list[float]]:
    """Return the losses of each of the first steps that has any, with 0 for an unknown one."""
    by_step = []
    for step in matched.steps[:_STEPS_COMPARED]:
        if losses := _losses(step):
            by_step.append([loss or 0.0 for loss in losses])
    return by_step


def _sums(by_step: list[list[float]]) -> list[float]:
    return [sum(losses) for losses in by_step]


def _means(by_step: list[list[float]]) -> list[float]:
    return [sum(losses) / len(losses) for losses in by_step]


def _loss_sites(pair: RankPair, number: int) -> list[Site]:
    """Return the lines of a step's loss, of its backward pass and of its forward pass."""
    step = pair.current.rank.steps[number]
    backwards = step.of_kind(Kind.BACKWARD)
    loss_modules = [call for call in step.of_kind(Kind.FORWARD) if not call.subject]
    sites = site_of_last(loss_modules)
    if backwards and not loss_modules:
        sites = _assignment_of_loss(pair.runs.current, backwards[0])
    return sites + site_of_first(backwards) + pair.call_sites(number, Kind.FORWARD)


def _assignment_of_loss(run: Run, backward: Event) -> list[Site]:
    """Return the last line that assigns a variable that the line of a backward pass uses.

    A loss function, unlike a loss module, leaves no event with a line.
    """
    if not backward.stack:
        return []
    frame = backward.stack[0]
    lines = run.source_lines(frame.file)[: frame.line]
    if not lines:
        return []
    variables = set(_VARIABLE.findall(lines[-1]))
    for number in range(len(lines) - 1, max(len(lines) - _LINES_SEARCHED, 0), -1):
        assignment = _ASSIGNMENT.match(lines[number - 1])
        if assignment and assignment[1] in variables:
            return [Site(at_line(frame, number, frame.function))]
    return []
