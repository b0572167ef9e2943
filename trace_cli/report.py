from pathlib import Path

import click

from .options import PATH, attempt_option, run_argument


@click.command()
@run_argument
@click.option(
    "-o", "--output", type=PATH, default="report.html", metavar="FILE", help="Default: report.html."
)
@attempt_option
def report(path: Path | None, output: Path, attempt: int | None) -> None:
    """Write one self-contained HTML page about a run.

    RUN defaults to the latest one in traces/.

    \b
    trace report
    trace report traces/nightly -o nightly.html
    """
    from rich.text import Text

    from analyzer.check import check
    from analyzer.opening import open_run
    from analyzer.report.html import write_report
    from analyzer.report.text import terminal

    from .output import warn_about

    run = open_run(path, attempt)
    warn_about(run)
    write_report(run, check(run), output)
    terminal.write([Text(f"Wrote {output}")])
