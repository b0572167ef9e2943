"""Reports the first step whose gradient norm, before clipping, is far above its recent level."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site_of_last
from ranktrace._analyzer.training.spikes import MetricSample, find_spikes
from ranktrace._analyzer.training.step_metrics import MeasuredUpdate
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Role

# Gradient norms swing widely in healthy training, so only two orders of magnitude count.
_FACTOR = 100
# The norm before clipping is an estimate, so the applied norm must be clearly below it.
_CLIPPED_SHARE = 0.9


@rule(
    "exploding-gradients",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.optimizer],
    silence_needs=[needs.gradient_values],
    explained_by=["gradients-not-cleared"],
    also_reads=[Probe.CLIPPING],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The gradient grows to a hundred times its usual norm, before any clipping.

    **Why it matters.** It often comes a few steps before the first NaN. Unclipped, it fills Adam's
    second moment so that later updates are too small. Clipped, it still points to a bad batch or
    an unstable model.

    **Fix.** Clip the gradients, lower the learning rate, or warm it up for longer.

    **Not reported.** The first steps of a segment. Each optimizer's gradient is compared with its
    own past.
    """
    if spikes := find_spikes(rank, "gradient_norm_before_clipping", _FACTOR):
        yield _fault(rank, spikes[0])


def _fault(rank: Rank, spike: MetricSample) -> Fault:
    measured = spike.measured(rank)
    applied_norm = measured.metrics.gradient_norm
    is_clipped = applied_norm is not None and applied_norm < _CLIPPED_SHARE * spike.value

    message = f"The gradient's norm is over {_FACTOR} times its usual level"
    norms = _norms_by_parameter(measured, is_clipped)
    largest = names_of(sorted(norms, key=lambda key: norms[key])[-1:])
    if largest:
        message += f", and largest in {some_of(largest)}"

    consequence = f"On rank {rank.number} it is {spike.value:.3g}, after about {spike.usual:.3g}."
    if is_clipped:
        consequence += f" Clipping brings it down to {applied_norm:.3g}."
    remedy = "Clip the gradients, or lower the learning rate."
    if is_clipped or applied_norm is None:
        remedy = "Look at this step's batch. If it happens often, lower the learning rate."

    calls = [*measured.backwards, *(update.call for update in measured.updates)]
    return Fault(
        step=spike.step,
        ranks=[rank.number],
        tensors=largest,
        message=f"{message}.",
        sites=site_of_last(calls),
        consequence=consequence,
        remedy=remedy,
    )


def _norms_by_parameter(measured: MeasuredUpdate, is_clipped: bool) -> dict[TensorKey, float]:
    """Return the norm of each of the optimizer's gradients, before clipping if that is known."""
    applied: dict[TensorKey, float] = {}
    for update in measured.updates:
        applied |= update.gradients("norm")
    if not measured.backwards or (applied and not is_clipped):
        return applied
    made = measured.backwards[-1].column(Role.GRADIENT, "norm")
    if not applied:
        return made
    return {key: norm for key, norm in made.items() if key in applied} or applied
