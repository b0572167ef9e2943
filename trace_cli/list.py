from pathlib import Path

import click

from .options import PATH, format_option
from .reading import reads_runs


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
    from analyzer.listing import list_runs
    from analyzer.report.text.listing import listing_lines
    from tracer.format.folder import RUNS

    from .output import answer

    runs = list_runs(folder or RUNS) if folder or RUNS.exists() else []
    described = [each._asdict() | {"run": str(each.run)} for each in runs]
    answer(output_format, lambda: {"runs": described}, listing_lines(folder or RUNS, runs))
