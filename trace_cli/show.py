from itertools import chain
from pathlib import Path

import click

from .options import RANK, attempt_option, format_option, run_argument


@click.command()
@run_argument
@click.option("--step", type=int, metavar="N", help="List this step's events in order.")
@click.option("--rank", type=RANK, metavar="R", help="Show only this rank.")
@click.option("--parameters", is_flag=True, help="List each parameter's place and its replicas.")
@attempt_option
@format_option
def show(
    path: Path | None,
    step: int | None,
    rank: int | None,
    parameters: bool,
    attempt: int | None,
    output_format: str,
) -> None:
    """Summarise a run, or list one step's events.

    RUN defaults to the latest one in traces/.

    \b
    trace show
    trace show --step 7 --rank 1
    """
    from analyzer.opening import open_run
    from analyzer.report.json import run_json
    from analyzer.report.text.events import step_lines
    from analyzer.report.text.overview import overview_lines
    from analyzer.report.text.parameters import parameter_lines

    from .output import answer, warn_about

    run = open_run(path, attempt)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    if step is not None:
        run.require_step(step)
    warn_about(run)
    lines = overview_lines(run, ranks[0]) if step is None else step_lines(run, ranks, step)
    if parameters:
        listed = parameter_lines(run, ranks)
        lines = listed if step is None else chain(lines, listed)
    answer(output_format, lambda: run_json(run, ranks, step, parameters), lines)
