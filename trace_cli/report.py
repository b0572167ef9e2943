from pathlib import Path

import click

from .options import PATH, attempt_option, config_options, run_argument


@click.command()
@run_argument
@click.option(
    "-o", "--output", type=PATH, default="report.html", metavar="FILE", help="Default: report.html."
)
@config_options
@attempt_option
def report(
    path: Path | None,
    output: Path,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    attempt: int | None,
) -> None:
    """Write one self-contained HTML page about a run.

    RUN defaults to the latest one in traces/.

    \b
    trace report
    trace report traces/nightly -o nightly.html
    """
    from rich.text import Text

    from analyzer.check import check
    from analyzer.config_file import load_config
    from analyzer.opening import open_run
    from analyzer.report.html import write_report
    from analyzer.report.text import terminal

    from .output import warn_about

    run = open_run(path, attempt)
    warn_about(run)
    write_report(run, check(run, load_config(config_file, rule_files)), output)
    terminal.write([Text(f"Wrote {output}")])
