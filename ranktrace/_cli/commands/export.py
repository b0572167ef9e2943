"""`trace export`: writes a run as Parquet tables or as a Perfetto timeline."""

from pathlib import Path

import click

from ranktrace._cli.options import (
    PATH,
    RANK,
    attempt_option,
    config_options,
    format_for,
    joined,
    run_argument,
)
from ranktrace._cli.reading import reads_runs


@click.command()
@run_argument
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="PATH",
    help="A folder for the tables, or a file for the timeline. Default: tables, or timeline.json.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["parquet", "perfetto"]),
    help="Default: perfetto if PATH ends in .json, else parquet.",
)
@click.option(
    "--steps",
    metavar="A:B",
    multiple=True,
    callback=joined,
    help="Only these steps: 7, 100:110, 100: or 3,10:12.",
)
@click.option(
    "--rank",
    "ranks",
    type=RANK,
    metavar="R",
    multiple=True,
    help="Only this rank. Can be repeated.",
)
@config_options
@attempt_option
@reads_runs
def export(
    path: Path | None,
    output: Path | None,
    output_format: str | None,
    steps: str | None,
    ranks: tuple[int, ...],
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    attempt: int | None,
) -> None:
    """Write a run as Parquet tables, or as a Perfetto timeline.

    The tables are ranks, steps, events, fingerprints and findings. RUN defaults to the latest
    one in traces/.

    \b
    trace export -o tables
    duckdb -c "select step, avg(loss) from 'tables/steps.parquet' group by 1"
    trace export traces/nightly --format perfetto --steps 100:110 -o timeline.json
    """
    from rich.text import Text

    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._analyzer.check.engine import check
    from ranktrace._analyzer.export.selection import select, steps_named
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.trace.opening import open_run
    from ranktrace._analyzer.words import counted
    from ranktrace._cli.output import warn_about, warn_about_dropped_detail

    output_format = output_format or format_for(output, {".json": "perfetto"}, "parquet")
    config = load_config(config_file, rule_files)
    run = open_run(path, attempt)
    step_numbers = None if steps is None else steps_named(run, steps)
    selection = select(run, ranks or None, step_numbers)
    warn_about(run)
    findings = check(run, config).findings
    if output_format == "perfetto":
        from ranktrace._analyzer.export.perfetto import write_timeline

        output = output or Path("timeline.json")
        calls = counted(write_timeline(selection, findings, output), "call")
        terminal.write([Text(f"Wrote {output} ({calls}). Open it at https://ui.perfetto.dev")])
    else:
        from ranktrace._analyzer.export.parquet import write_parquet

        counts = write_parquet(selection, findings, output or Path("tables"))
        warn_about_dropped_detail(selection.ranks)
        rows = [[f"Wrote {file}", counted(count, "row")] for file, count in counts.items()]
        terminal.write(terminal.table(rows, right=[1]))
