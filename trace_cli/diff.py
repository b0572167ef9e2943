from pathlib import Path

import click

from .options import PATH, attempt_option, format_option


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--run", "path", type=PATH, metavar="RUN", help="The run of a bare rank0. Default: the latest."
)
@attempt_option
@format_option
def diff(a: str, b: str, path: Path | None, attempt: int | None, output_format: str) -> int:
    """Find where two ranks, or two runs, part ways.

    A and B are each rank0, RUN/rank0, a rank's file, or a whole RUN. Of two ranks, only what
    should be equal is compared; two runs are compared bit for bit. The exit status is 1 for a
    difference.

    \b
    trace diff rank0 rank1
    trace diff traces/monday traces/tuesday
    """
    from analyzer.diff import entry
    from analyzer.report.json import comparison_json
    from analyzer.report.text.comparison import comparison_lines

    from .output import answer, warn_about

    comparison = entry.diff(a, b, run=path, attempt=attempt)
    warn_about(*comparison.runs)
    lines = comparison_lines(comparison.runs[0], comparison)
    answer(output_format, lambda: comparison_json(comparison.runs[0], comparison), lines)
    return 0 if comparison.equal else 1
