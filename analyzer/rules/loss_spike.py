import statistics
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.spikes import MetricSample, against_the_recent, is_outlier
from ranktrace._analyzer.words import counted

_FACTOR = 5


@rule(
    "loss-spike",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.backward],
    silence_needs=[needs.loss_values],
    explained_by=["exploding-gradients", "resume-without-optimizer-state"],
)
def check(run: Run) -> Iterator[Fault]:
    """The loss jumps to five times its recent level.

    **Why it matters.** A spike comes from a bad batch, an unstable update or a faulty resume, and
    a run may never win back what it loses there.

    **Fix.** Look at that step's batch and at the update before it: `trace show --step`.

    **Not reported.** The first steps of a segment, and losses that have been as high lately. Each
    optimizer's loss is compared with its own past. Only a run's first spike is listed.
    """
    spikes = [(spike, rank) for rank in run.ranks.values() for spike in _spikes(rank)]
    if spikes:
        first, rank = min(spikes, key=lambda each: each[0].step)
        steps = {spike.step for spike, _ in spikes}
        yield Fault(
            step=first.step,
            ranks=sorted({each.number for spike, each in spikes if spike.step == first.step}),
            message=f"The loss jumps to {first.value:.3g}, from about "
            f"{statistics.median(first.recent):.3g}.",
            sites=site(first.measured(rank).backwards[-1]),
            consequence=f"The run has spikes in {counted(len(steps), 'step')}.",
            remedy="Look at this step's batch, and at the update before it.",
        )


@rank_summary
def _spikes(rank: Rank) -> list[MetricSample]:
    return [
        each
        for each in against_the_recent(rank, "loss")
        if is_outlier(each.value, each.recent, _FACTOR) and min(each.recent) > 0
    ]
