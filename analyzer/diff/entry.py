"""All that `trace diff` does, as one function."""

from pathlib import Path

from ranktrace._analyzer.diff.ranks.diff_ranks import diff_all_ranks, diff_ranks
from ranktrace._analyzer.diff.ranks.expected import list_expected
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.runs.choose_tolerance import ToleranceOptions
from ranktrace._analyzer.diff.runs.diff_runs import diff_runs
from ranktrace._analyzer.diff.sides import DiffSide, DiffTarget, is_same_run, open_sides
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.errors import TraceError


def diff(
    a: DiffTarget | None = None,
    b: DiffTarget | None = None,
    *,
    run: Path | None = None,
    attempt: int | None = None,
    exact: bool = False,
    rtol: float | None = None,
    noise: Run | Path | str | None = None,
    everything: bool = False,
    executor: Executor | None = None,
) -> DiffResult:
    """`a` and `b` are each an open run, a `Side`, a rank's number, or a word of the command line.

    With `a` alone, or neither, all ranks of one run are compared. `run` is that of a bare rank,
    and `everything` is `--all`. The result's `runs` are the runs that were opened.

    With an executor, only a few ranks of a large run are read. Those that the result does not name
    may then be stand-ins in its `runs`.
    """
    sides = open_sides([each for each in (a, b) if each is not None], run, attempt)
    ours = sides[0] if sides else DiffSide(open_run(run, attempt), None)
    theirs = sides[1] if len(sides) > 1 else None
    repeat = noise if noise is None or isinstance(noise, Run) else open_run(Path(noise))
    strictness = ToleranceOptions(exact, rtol, repeat)
    named = [side.rank for side in sides if side.rank is not None]
    ranks = (named[0], named[-1]) if named else None  # a run against a rank means that rank of it
    if theirs and not (ranks and is_same_run(ours.run, theirs.run)):
        return diff_runs(ours.run, theirs.run, ranks, strictness, executor)
    if rtol or repeat:
        raise TraceError("replicas must agree bit for bit; --rtol and --noise are for two runs")
    if ranks and not theirs:
        raise TraceError(
            f"name a rank to compare rank {ranks[0]} with, or only a run for all ranks"
        )
    comparison = (
        diff_ranks(ours.run, *ranks, executor) if ranks else diff_all_ranks(ours.run, executor)
    )
    if everything:
        first = comparison.first
        pair = (first.rank, first.other.rank.number) if first and first.other else comparison.ranks
        list_expected(comparison, *(ours.run.ranks[number] for number in pair[:2]))
    return comparison
