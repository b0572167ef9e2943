"""All that `trace diff` does, as one function. The command line and the Python API call it."""

from pathlib import Path

from ranktrace._analyzer.diff.ranks.diff_ranks import diff_all_ranks, diff_ranks
from ranktrace._analyzer.diff.ranks.expected import with_expected_differences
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
    """Compare two ranks or two runs. With `a` alone, or neither, compare all ranks of one run.

    `a` and `b` are each an open run, a `DiffSide`, a rank's number, or a word of the command line.
    `run` is the run of a bare rank number, and `everything` is `--all`.

    With an executor, only a few ranks of a large run are read. In the result's `runs`, the ranks
    that it does not name may then be stand-ins.
    """
    sides = open_sides([target for target in (a, b) if target is not None], run, attempt)
    ours = sides[0] if sides else DiffSide(open_run(run, attempt), None)
    theirs = sides[1] if len(sides) > 1 else None
    if isinstance(noise, Path | str):
        noise = open_run(Path(noise))
    options = ToleranceOptions(exact, rtol, noise)
    named = [side.rank for side in sides if side.rank is not None]
    ranks = (named[0], named[-1]) if named else None  # a run against a rank means that rank of it

    if theirs and not (ranks and is_same_run(ours.run, theirs.run)):
        return diff_runs(ours.run, theirs.run, ranks, options, executor)
    if rtol or noise:
        raise TraceError("replicas must agree bit for bit; --rtol and --noise are for two runs")
    if ranks is None:
        result = diff_all_ranks(ours.run, executor)
    elif theirs:
        result = diff_ranks(ours.run, *ranks, executor)
    else:
        raise TraceError(
            f"name a rank to compare rank {ranks[0]} with, or only a run for all ranks"
        )
    return with_expected_differences(result, ours.run) if everything else result
