import statistics
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.spikes import MetricSample, against_the_recent, is_outlier
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Role

_FACTOR = 100


@rule(
    "exploding-gradients",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.optimizer],
    silence_needs=[needs.gradient_values],
    explained_by=["gradients-not-cleared"],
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
    for each in against_the_recent(rank, "gradient_norm_before_clipping"):
        if is_outlier(each.value, each.recent, _FACTOR):
            yield _fault(rank, each)
            break


def _fault(rank: Rank, spike: MetricSample) -> Fault:
    figures, updates, backwards = spike.measured(rank)
    norms = {key: norm for update in updates for key, norm in update.gradients("norm").items()}
    applied = figures.gradient_norm
    is_clipped = applied is not None and applied < 0.9 * spike.value
    if backwards and (is_clipped or not norms):
        made = backwards[-1].column(Role.GRADIENT, "norm")
        norms = {key: norm for key, norm in made.items() if key in norms or not norms} or norms
    largest = names_of(sorted(norms, key=norms.__getitem__)[-1:])

    message = f"The gradient's norm is over {_FACTOR} times its usual level"
    if largest:
        message += f", and largest in {some_of(largest)}"
    usual = statistics.median(spike.recent)
    consequence = f"On rank {rank.number} it is {spike.value:.3g}, after about {usual:.3g}."
    remedy = "Clip the gradients, or lower the learning rate."
    if is_clipped:
        consequence += f" Clipping brings it down to {applied:.3g}."
    if is_clipped or applied is None:
        remedy = "Look at this step's batch. If it happens often, lower the learning rate."
    calls = [*backwards, *(update.call for update in updates)]
    return Fault(
        step=spike.step,
        ranks=[rank.number],
        tensors=largest,
        message=f"{message}.",
        sites=site(calls[-1] if calls else None),
        consequence=consequence,
        remedy=remedy,
    )
