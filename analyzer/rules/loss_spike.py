import statistics
from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..outliers import against_the_recent, is_outlier
from ..rank import Rank
from ..remembering import summarised
from ..rule import rule
from ..run import Run
from ..words import counted

_FACTOR = 5


@rule(
    "loss-spike",
    Category.NUMERICS,
    Severity.INFO,
    needs=[needs.backward],
    explained_by=["exploding-gradients", "resume-without-optimizer-state"],
)
def check(run: Run) -> Iterator[Fault]:
    """The loss jumps to five times its recent level.

    **Why it matters.** A spike comes from a bad batch, an unstable update or a faulty resume, and
    a run may never win back what it loses there.

    **Fix.** Look at that step's batch and at the update before it: `trace show --step`.

    **Not reported.** The first steps, and losses that have been as high lately. Only a run's first
    spike is listed.
    """
    spikes = [
        (step, rank, loss, usual)
        for rank in run.ranks.values()
        for step, loss, usual in _spikes(rank)
    ]
    if spikes:
        step, rank, loss, usual = min(spikes, key=lambda spike: spike[0])
        yield Fault(
            step=step,
            ranks=[each[1].number for each in spikes if each[0] == step],
            message=f"The loss jumps to {loss:.3g}, from about {usual:.3g}.",
            sites=site(rank.steps[step].of_kind(Kind.BACKWARD)[-1]),
            consequence="The run has spikes in "
            f"{counted(len({spike[0] for spike in spikes}), 'step')}.",
            remedy="Look at this step's batch, and at the update before it.",
        )


@summarised
def _spikes(rank: Rank) -> list[tuple[int, float, float]]:
    """Each one's step and loss, and the usual loss."""
    if any(len(step.updates) > 1 for step in rank.steps[:4]):  # a GAN has no one loss
        return []
    return [
        (step, loss, statistics.median(recent))
        for step, loss, recent in against_the_recent(rank, "loss")
        if is_outlier(loss, recent, _FACTOR) and min(recent) > 0
    ]
