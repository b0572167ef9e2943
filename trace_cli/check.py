from pathlib import Path

import click

from .options import attempt_option, format_option, run_argument


@click.command()
@run_argument
@attempt_option
@format_option
def check(path: Path | None, attempt: int | None, output_format: str) -> int:
    """Name the faults in a run, each with its line and its fix.

    RUN defaults to the latest one in traces/. The exit status is 1 for a warning or an error.

    \b
    trace check
    trace check traces/nightly --format json
    """
    from analyzer.check import check
    from analyzer.opening import open_run
    from analyzer.report.json import verdict_json
    from analyzer.report.text.findings import verdict_lines

    from .output import answer, warn_about

    run = open_run(path, attempt)
    warn_about(run)
    verdict = check(run)
    answer(output_format, lambda: verdict_json(run, verdict), verdict_lines(run, verdict))
    return 1 if verdict.alarms else 0
