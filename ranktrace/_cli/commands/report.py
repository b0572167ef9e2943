"""`trace report`: checks a run, and writes the result as an HTML page or as Markdown."""

from pathlib import Path

import click

from ranktrace._cli.options import (
    FILE,
    against_option,
    attempt_option,
    config_options,
    executor_options,
    format_for,
    run_argument,
)
from ranktrace._cli.reading import reads_runs

_FORMATS_BY_SUFFIX = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}


@click.command()
@run_argument
@click.option(
    "-o",
    "--output",
    type=FILE,
    metavar="FILE",
    help="Default: report.html, or stdout for Markdown.",
)
@against_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["html", "markdown"]),
    help="Default: markdown if FILE ends in .md, else html.",
)
@config_options
@attempt_option
@executor_options
@reads_runs
def report(
    path: Path | None,
    output: Path | None,
    good_paths: tuple[Path, ...],
    output_format: str | None,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    attempt: int | None,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    """Write one HTML page about a run, or a short text in Markdown.

    RUN defaults to the latest one in traces/. With --against, the first good run is shown
    beside it.

    \b
    trace report
    trace report traces/nightly -o nightly.html --against traces/good
    trace report --format markdown
    """
    from rich.text import Text

    from ranktrace._analyzer.check.attempts import check_attempts
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._analyzer.report.html.page import write_report
    from ranktrace._analyzer.report.markdown import markdown
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.trace.opening import open_run, with_other_attempts
    from ranktrace._analyzer.trace.output_file import atomic_output
    from ranktrace._analyzer.workers.executor import Executor
    from ranktrace._cli.output import open_good_runs, warn_about_attempts

    output_format = output_format or format_for(output, _FORMATS_BY_SUFFIX, "html")
    config = load_config(config_file, rule_files)
    run = open_run(path, attempt)
    good_runs = open_good_runs(good_paths)
    with Executor(jobs, scheduler) as executor:
        attempts = check_attempts(with_other_attempts(run), config, good_runs, executor)
    warn_about_attempts(attempts)

    result = attempts[0].verdict
    other_attempts = attempts[1:]
    if output_format == "html":
        output = output or Path("report.html")
        write_report(run, result, output, good_runs, other_attempts)
    elif output:
        quoted_runs = [good.path for good in good_runs]
        with atomic_output(output, run.path, "report.md", others=quoted_runs) as file:
            file.write(markdown(run, result, good_runs, other_attempts).encode())
    else:
        click.echo(markdown(run, result, good_runs, other_attempts), nl=False)
    if output:
        terminal.write([Text(f"Wrote {output}")])
