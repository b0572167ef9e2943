"""`trace show`: prints an overview of a run, one step's calls, or one tensor's history."""

from pathlib import Path

import click

from ranktrace._cli.options import (
    RANK,
    attempt_option,
    executor_options,
    format_option,
    run_argument,
)
from ranktrace._cli.reading import reads_runs


@click.command()
@run_argument
@click.option("--step", type=int, metavar="N", help="List this step's events in order.")
@click.option("--unfold", is_flag=True, help="With --step, give each repeated call its own line.")
@click.option("--rank", type=RANK, metavar="R", help="Show only this rank.")
@click.option(
    "--tensor",
    metavar="NAME",
    help="Follow one tensor: a parameter, a buffer, a logged value, a module's path, or loss.",
)
@click.option("--parameters", is_flag=True, help="List each parameter's place and its replicas.")
@attempt_option
@executor_options
@format_option
@reads_runs
def show(
    path: Path | None,
    step: int | None,
    unfold: bool,
    rank: int | None,
    tensor: str | None,
    parameters: bool,
    attempt: int | None,
    jobs: int | None,
    scheduler: str | None,
    output_format: str,
) -> None:
    """Summarise a run, list one step's events, or follow one tensor.

    RUN defaults to the latest one in traces/.

    \b
    trace show
    trace show --step 7 --rank 1
    trace show --tensor encoder.0.weight
    """
    from ranktrace._analyzer.report.content.tensor_history import tensor_history
    from ranktrace._analyzer.report.json import dump_json, history_entry_json, run_json
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.overview import overview_lines
    from ranktrace._analyzer.report.text.parameters import parameter_lines
    from ranktrace._analyzer.report.text.step import step_lines
    from ranktrace._analyzer.report.text.tensor_history import history_lines, reading_lines
    from ranktrace._analyzer.trace.opening import open_run
    from ranktrace._analyzer.trace.stored import steps_without_detail
    from ranktrace._analyzer.training.models import model_summaries
    from ranktrace._analyzer.workers.executor import Executor
    from ranktrace._analyzer.workers.indexing import index_ranks
    from ranktrace._cli.output import warn_about, warn_about_dropped_detail

    if unfold and step is None:
        raise click.UsageError("--unfold needs --step")
    run = open_run(path, attempt)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    with Executor(jobs, scheduler) as executor:
        index_ranks(run, executor, [model_summaries, steps_without_detail])
    if step is not None:
        run.require_step(step)
    history = [] if tensor is None else tensor_history(ranks, tensor, step)
    warn_about(run, lists_ranks=output_format == "text" and step is None and not history)
    if history:
        warn_about_dropped_detail(ranks)

    if output_format == "json":
        answer = run_json(run, ranks, step, parameters)
        if history:
            answer["history"] = [history_entry_json(run, entry) for entry in history]
        click.echo(dump_json(answer))
        return
    if history and step is None:
        terminal.write(history_lines(run, history))
    elif history:
        terminal.write(reading_lines(run, history))
    elif step is not None:
        terminal.write(step_lines(run, ranks, step, folds=not unfold))
    elif not parameters:
        terminal.write(overview_lines(run, ranks[0]))
    if parameters:
        terminal.write(parameter_lines(run, ranks))
