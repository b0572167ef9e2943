"""`trace diff`: finds the first divergence between the ranks of a run, or between two runs."""

from pathlib import Path

import click

from ranktrace._cli.options import PATH, attempt_option, executor_options, format_option
from ranktrace._cli.reading import reads_runs


@click.command()
@click.argument("a", required=False)
@click.argument("b", required=False)
@click.option(
    "--run", "path", type=PATH, metavar="RUN", help="The run of a bare rank0. Default: the latest."
)
@click.option(
    "--all", "everything", is_flag=True, help="Also list expected differences, and cut no list."
)
@click.option("--exact", is_flag=True, help="Allow for no rounding, whatever the runs' layouts.")
@click.option("--rtol", type=float, metavar="X", help="Allow two runs this relative distance.")
@click.option(
    "--noise", type=PATH, metavar="RUN2", help="Take the tolerance from a second good run like A."
)
@attempt_option
@executor_options
@format_option
@reads_runs
def diff(
    a: str | None,
    b: str | None,
    path: Path | None,
    everything: bool,
    exact: bool,
    rtol: float | None,
    noise: Path | None,
    attempt: int | None,
    jobs: int | None,
    scheduler: str | None,
    output_format: str,
) -> int:
    """Find where the ranks of a run, or two runs, part ways.

    A and B are each rank0, RUN/rank0, a rank's file, or a whole RUN. Of ranks, only what should be
    equal is compared. Two runs are compared bit for bit, unless their layouts, devices or versions
    of torch differ: then rounding is allowed for. The exit status is 1 for a difference, and if
    a run hung or died.

    \b
    trace diff                                all ranks of the latest run
    trace diff rank0 rank1
    trace diff traces/monday traces/tuesday
    trace diff traces/one-gpu traces/eight-gpus
    trace diff traces/first traces/resumed
    """
    from ranktrace._analyzer.diff import entry
    from ranktrace._analyzer.report.json import comparison_json
    from ranktrace._analyzer.report.text.comparison import comparison_lines
    from ranktrace._analyzer.trace.run import require_undamaged
    from ranktrace._analyzer.workers.executor import Executor
    from ranktrace._cli.output import print_answer, warn_about

    with Executor(jobs, scheduler) as executor:
        comparison = entry.diff(
            a,
            b,
            run=path,
            attempt=attempt,
            exact=exact,
            rtol=rtol,
            noise=noise,
            everything=everything,
            executor=executor,
        )
    warn_about(*comparison.runs)
    run = comparison.runs[0]
    lines = comparison_lines(run, comparison, everything=everything)
    print_answer(output_format, lambda: comparison_json(run, comparison), lines)
    if not comparison.equal:
        return 1
    require_undamaged(*comparison.runs)  # or a difference may be hidden in what is lost
    return 0
