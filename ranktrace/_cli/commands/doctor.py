"""`trace doctor`: prints a table of what works on this machine, from `doctor_checks`."""

from pathlib import Path

import click

from ranktrace._cli.options import PATH, format_option

_STATUS_STYLES = {"ok": "green", "warning": "bold yellow", "error": "bold red"}


@click.command()
@click.argument("folder", type=PATH, required=False)
@format_option
def doctor(folder: Path | None, output_format: str) -> None:
    """Say what works here: versions, kernel, sandbox and disk.

    FOLDER is where runs will go, and defaults to traces/. Run it on a training node, and add
    its output to a bug report.

    \b
    trace doctor
    trace doctor /scratch/runs --format json
    """
    from rich.text import Text

    from ranktrace._analyzer.report.text.terminal import table
    from ranktrace._cli.doctor_checks import run_checks
    from ranktrace._cli.output import print_answer
    from ranktrace._tracer.format.run_folder import RUNS

    results = run_checks(folder or RUNS)
    rows: list[list[str | Text]] = []
    for name, status, text, advice in results:
        rows.append([Text(status, _STATUS_STYLES[status]), Text(name, "bold"), text])
        rows += [["", "", Text(line, "dim")] for line in advice]
    print_answer(
        output_format, lambda: {"checks": [each._asdict() for each in results]}, table(rows)
    )
