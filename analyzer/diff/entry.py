"""All that `trace diff` does, as one function."""

from pathlib import Path

from tracer.format.errors import TraceError

from .comparison import Comparison
from .ranks import diff_ranks
from .runs import diff_runs
from .sides import Side, Target, open_sides


def diff(
    a: Target | None = None,
    b: Target | None = None,
    *,
    run: Path | None = None,
    attempt: int | None = None,
) -> Comparison:
    """`a` and `b` are each an open run, a `Side`, a rank's number, or a word of the command line.

    `run` is that of a bare rank. The result's `runs` are the runs that were opened.
    """
    if a is None or b is None:
        raise TraceError("name two ranks or two runs")
    ours, theirs = open_sides([a, b], run, attempt)
    comparison = _compare(ours, theirs)
    comparison.runs = (ours.run, theirs.run)
    return comparison


def _compare(a: Side, b: Side) -> Comparison:
    named = [side.rank for side in (a, b) if side.rank is not None]
    if not named:
        return diff_runs(a.run, b.run)
    first, second = named[0], named[-1]  # a run against one rank means that rank of the run
    if a.run.path.samefile(b.run.path) and a.run.attempt == b.run.attempt:
        return diff_ranks(a.run, first, second)
    return diff_runs(a.run, b.run, (first, second))
