"""Reports the first step with a NaN or an infinity, and the phase and rank in which it arose."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.received_non_finite import without_receivers
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.cuda_graphs import use_a_graph
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import sites_of
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.non_finite import (
    NonFiniteOrigin,
    NonFinitePhase,
    corrupts_weights,
    is_guarded,
    non_finite_origin,
    non_finite_steps,
    stops_at_non_finite_gradient,
)
from ranktrace._analyzer.words import counted, some_of

_MESSAGES = {
    NonFinitePhase.OUTPUT: (
        "The gradient of {names} is non-finite: this forward pass makes a non-finite output from "
        "finite inputs."
    ),
    NonFinitePhase.INPUT: "The loss is {loss}, and an input of this call is already non-finite.",
    NonFinitePhase.FORWARD: (
        "The loss is {loss}: this forward pass makes a non-finite output from finite inputs."
    ),
    NonFinitePhase.LOSS: "The model's output is finite, but the loss is {loss}.",
    NonFinitePhase.DATA: (
        "The gradient of {names} is non-finite, and an input of this call is so already."
    ),
    NonFinitePhase.BACKWARD: (
        "The loss is finite, but this backward makes the gradient of {names} non-finite."
    ),
    NonFinitePhase.REDUCTION: (
        "Every rank's own gradient is finite, but the reduction makes that of {names} non-finite."
    ),
    NonFinitePhase.BEFORE_UPDATE: (
        "The gradient of {names} becomes non-finite between backward and the update."
    ),
    NonFinitePhase.GIVEN_GRADIENT: "This update is given a non-finite gradient for {names}.",
    NonFinitePhase.UPDATE: "The gradients are finite, but this update makes {names} non-finite.",
}


@rule(
    "non-finite",
    Category.NUMERICS,
    Severity.ERROR,
    needs=[needs.training],
    silence_needs=[needs.loss_or_update_values],
    explained_by=["gradients-still-scaled"],
    also_reads=[Probe.MODULES],
)
def check(run: Run) -> Iterator[Fault]:
    """The loss, an applied gradient or a weight is NaN or infinite for the first time.

    The finding says in which phase the value was born and on which rank: the data, the forward
    pass, the loss, the backward pass, the reduction, or the update. Where the gradients come from
    `torch.autograd.grad`, no loss is recorded, and the rule goes by outputs and updates.

    **Why it matters.** One such update ruins the weights for good. Under a loss scaler, a NaN loss
    skips every step without an error.

    **Fix.** `trace replay --step N` runs that step again, and names the op, the module and the line
    at which the value is born.

    **Not reported.** An overflow of a finite loss that the scaler skips, masks of `-inf`, and NaN
    in raw targets. A loss that is NaN now and then and never reaches the weights is a warning,
    and `info` where the program itself keeps its gradients from the update.
    """
    numbers: set[int] = set()
    for rank in run.ranks.values():
        numbers.update(_non_finite_steps(rank))
    if not numbers:
        return
    # A guard that drops half of the steps or more no longer handles an occasional bad batch.
    is_rare = 2 * len(numbers) < run.step_count
    for number in sorted(numbers):
        if not is_rare or not _is_handled(run, number):
            yield _fault(run, number, is_harmless=False)
            return
    yield _fault(run, min(numbers), is_harmless=True)


def _is_handled(run: Run, number: int) -> bool:
    """Return whether every rank kept a step's non-finite gradients from the update, and went on."""
    for rank, step in _step_by_rank(run, number).items():
        if not is_guarded(step) or stops_at_non_finite_gradient(run.ranks[rank], step):
            return False
    return True


def _step_by_rank(run: Run, number: int) -> dict[int, Step]:
    """Return one step of each rank that came that far."""
    ranks = run.ranks.values()
    return {rank.number: rank.steps[number] for rank in ranks if number <= rank.step_count}


def _fault(run: Run, number: int, *, is_harmless: bool) -> Fault:
    steps = _step_by_rank(run, number)
    origins = {}
    for rank_number, step in steps.items():
        if origin := non_finite_origin(step):
            origins[rank_number] = origin
    makers = without_receivers(steps, origins)
    earliest = min(makers.values(), key=lambda origin: origin.phase)
    causing_ranks = [rank for rank, origin in makers.items() if origin.phase == earliest.phase]
    aftermath = _aftermath(run.ranks[causing_ranks[0]], number)
    names = names_of(earliest.parameters)
    return Fault(
        step=number,
        ranks=list(origins),
        blame=causing_ranks if len(causing_ranks) < len(steps) else [],
        tensors=names,
        message=_template(earliest).format(loss=earliest.loss, names=some_of(names)),
        sites=sites_of(earliest.calls),
        consequence=aftermath.consequence,
        remedy=_remedy(steps[causing_ranks[0]]),
        severity=Severity.INFO if is_harmless else aftermath.severity,
    )


def _template(origin: NonFiniteOrigin) -> str:
    if not origin.may_be_earlier:
        return _MESSAGES[origin.phase]
    if origin.loss is not None:
        symptom = "The loss is {loss}"
    elif origin.phase == NonFinitePhase.UPDATE:
        symptom = "This update makes {names} non-finite"
    else:
        symptom = "This update is given a non-finite gradient for {names}"
    return f"{symptom}, and a CUDA graph hides the values that led to it."


def _remedy(step: Step) -> str:
    if use_a_graph(step.events):
        return (
            "No op inside a CUDA graph can be watched. Record the job without graphs, and "
            "trace replay then finds the op, module and line that make it."
        )
    return f"Find the op, module and line that make it with trace replay --step {step.number}."


class _Aftermath(NamedTuple):
    consequence: str
    severity: Severity | None


def _aftermath(rank: Rank, number: int) -> _Aftermath:
    """Tell whether the weights are corrupted from a step on, or training recovers."""
    later = rank.updates[bisect_left(rank.updates, number, key=lambda update: update.step) :]
    for update in later:
        if corrupts_weights(rank.steps[update.step], update):
            consequence = f"As a result the weights are not finite from step {update.step} on."
            return _Aftermath(consequence, None)
    skipped = sum(step.ending == StepEnding.SKIPPED for step in rank.steps[number:])
    consequence = f"From here on {counted(skipped, 'step')} made no update." if skipped else ""
    recovers = any(not update.skipped and update.step > number for update in later)
    return _Aftermath(consequence, Severity.WARNING if recovers else None)


@rank_summary  # in this file, so that workers skip it when the rule is turned off
def _non_finite_steps(rank: Rank) -> list[int]:
    return non_finite_steps(rank)
