"""Reports the first step, on any rank, whose loss is far above its recent level."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.spikes import MetricSample, find_spikes
from ranktrace._analyzer.words import counted

# A loss varies from batch to batch, but seldom by this much.
_FACTOR = 5


@rule(
    "loss-spike",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.backward],
    silence_needs=[needs.loss_values],
    explained_by=[
        "exploding-gradients",
        "loss-jumps-on-resume",
        "resume-with-wrong-state",
        "resume-without-optimizer-state",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """The loss jumps to five times its recent level.

    **Why it matters.** A spike comes from a bad batch, an unstable update or a faulty resume, and
    a run may never win back what it loses there.

    **Fix.** Look at that step's batch and at the update before it: `trace show --step`.

    **Not reported.** The first steps of a segment, and losses that have been as high lately. Each
    optimizer's loss is compared with its own past. Only a run's first spike is listed.
    """
    spikes_by_step: dict[int, dict[int, MetricSample]] = {}  # and then by rank
    for rank in run.ranks.values():
        for spike in _loss_spikes(rank):
            spikes_by_step.setdefault(spike.step, {}).setdefault(rank.number, spike)
    if not spikes_by_step:
        return
    spikes = spikes_by_step[min(spikes_by_step)]
    rank_number, first = next(iter(spikes.items()))
    yield Fault(
        step=first.step,
        ranks=sorted(spikes),
        message=f"The loss jumps to {first.value:.3g}, from about {first.usual:.3g}.",
        sites=site(first.measured(run.ranks[rank_number]).backwards[-1]),
        consequence=f"The run has spikes in {counted(len(spikes_by_step), 'step')}.",
        remedy="Look at this step's batch, and at the update before it.",
    )


@rank_summary
def _loss_spikes(rank: Rank) -> list[MetricSample]:
    # A ratio says nothing about a loss that can be zero or negative.
    return [spike for spike in find_spikes(rank, "loss", _FACTOR) if min(spike.recent) > 0]
