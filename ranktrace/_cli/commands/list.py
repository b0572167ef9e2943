"""`trace list`: prints a table of the runs in a folder."""

from pathlib import Path

import click

from ranktrace._cli.options import PATH, format_option
from ranktrace._cli.reading import reads_runs


@click.command("list")
@click.argument("folder", type=PATH, required=False)
@format_option
@reads_runs
def list_(folder: Path | None, output_format: str) -> None:
    """List the runs in a folder, with the latest last.

    FOLDER defaults to traces/.

    \b
    trace list
    trace list /scratch/runs --format json
    """
    from ranktrace._analyzer.report.text.listing import listing_lines
    from ranktrace._analyzer.trace.listing import list_runs
    from ranktrace._cli.output import print_answer
    from ranktrace._tracer.format.run_folder import RUNS

    is_first_use = folder is None and not RUNS.exists()  # which is no error
    folder = folder or RUNS
    runs = [] if is_first_use else list_runs(folder)
    described = [each._asdict() | {"run": str(each.run)} for each in runs]
    print_answer(output_format, lambda: {"runs": described}, listing_lines(folder, runs))
