"""Compares the collectives that do not synchronise gradients with those of a good run."""

from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule, several_ranks
from ranktrace._analyzer.check.baseline.collectives import changed_collectives
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category


@baseline_rule(
    "collectives-changed",
    Category.COLLECTIVE,
    needs=[several_ranks],
    explained_by=["sync", "replica", "collective", "synchronisation-changed", "calls-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """A gather or a broadcast, or a reduction between two steps, is gone or is new.

    **Why it matters.** Negatives that are not gathered, weights that are not broadcast and a metric
    that is not reduced are each rank's own.

    **Fix.** Bring the collective back.

    **Not reported.** Other sizes, barriers, and what comes once in a while, unless the
    runs have the same length. A new collective of a few numbers for the log is `info`.
    """
    yield from changed_collectives(pair, synchronising=False)
