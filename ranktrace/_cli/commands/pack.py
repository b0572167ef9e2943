"""`trace pack`: makes one archive of a run, to share."""

from pathlib import Path

import click

from ranktrace._cli.options import PATH, run_argument
from ranktrace._cli.reading import reads_runs


@click.command()
@run_argument
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="A .tar.gz, .tar or .zip file. Default: the run's name with .tar.gz.",
)
@click.option(
    "--tensors", is_flag=True, help="Include snapshots, kept tensors, the black box and seeds."
)
@click.option(
    "--source", is_flag=True, help="Include the text of your source and configuration files."
)
@click.option("--force", is_flag=True, help="Replace a file of that name.")
@reads_runs
def pack(path: Path | None, output: Path | None, tensors: bool, source: bool, force: bool) -> None:
    """Make one archive of a run, to share.

    By default it holds no whole tensors, source text or seeds, and gives the same findings.
    RUN may have been killed or still be running, and defaults to the latest one in traces/.

    \b
    trace pack
    trace pack traces/nightly --source -o nightly.zip
    """
    from ranktrace._analyzer.export import packing
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.packed import packed_lines
    from ranktrace._analyzer.trace.opening import latest_run
    from ranktrace._cli.output import warn

    run = path or latest_run()
    contents = packing.pack(run, output, tensors=tensors, source=source, force=force)
    warn(dict.fromkeys(contents.damage + contents.warnings))
    terminal.write(packed_lines(contents, tensors=tensors, source=source))
