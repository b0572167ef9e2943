from pathlib import Path
from typing import TYPE_CHECKING

import click

from .against import against_option, open_good_runs
from .options import attempt_option, config_options, executor_options, run_argument
from .reading import reads_runs

if TYPE_CHECKING:
    from analyzer.check import Verdict
    from analyzer.follow import Follower
    from analyzer.run import Run


@click.command()
@run_argument
@against_option
@click.option(
    "--follow", is_flag=True, help="Watch a running job, and print findings as they come."
)
@click.option(
    "--hang-after",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="When waiting for a silent rank becomes an error. Default: 600.",
)
@config_options
@attempt_option
@executor_options
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "junit"]),
    default="text",
    help="With json or junit, stdout holds that document and nothing else.",
)
@reads_runs
def check(
    path: Path | None,
    good_paths: tuple[Path, ...],
    follow: bool,
    hang_after: float | None,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    attempt: int | None,
    jobs: int | None,
    scheduler: str | None,
    output_format: str,
) -> int:
    """Name the faults in a run, each with its line and its fix.

    RUN defaults to the latest one in traces/. The exit status is 1 for a warning or an error.

    \b
    trace check
    trace check traces/nightly --against traces/last-good
    trace check --follow traces/nightly
    trace check traces/nightly --format junit > results.xml
    """
    from analyzer.check import check
    from analyzer.config_file import load_config
    from analyzer.executor import Executor
    from analyzer.follow import Follower
    from analyzer.opening import latest_run, reopener
    from analyzer.report.json import verdict_json
    from analyzer.report.junit import junit_xml
    from analyzer.report.text.findings import summary_lines, verdict_lines
    from analyzer.run import require_whole

    from .output import answer, warn_about

    if follow and scheduler is not None:
        raise click.UsageError("--follow reads beside the job, and does not go with --scheduler.")
    config, folder = load_config(config_file, rule_files), path or latest_run()
    against, open_again = open_good_runs(good_paths), reopener(folder, attempt)

    def reopen() -> "Run":
        run = open_again()
        run.hang_after = run.hang_after if hang_after is None else hang_after
        return run

    with Executor(jobs or (1 if follow else None), scheduler) as executor:
        if follow:
            follower = Follower(reopen, config, against, executor)
            run, verdict = _follow(folder, follower, to_stderr=output_format != "text")
        else:
            verdict = check(run := reopen(), config, against, executor)
    warn_about(run)
    if output_format == "junit":
        click.echo(junit_xml(run, verdict))
    else:
        lines = (summary_lines if follow else verdict_lines)(run, verdict)
        beside = {"against": list(map(str, verdict.against)), "notes": list(verdict.notes)}
        answer(
            output_format, lambda: verdict_json(run, verdict) | (beside if against else {}), lines
        )
    if verdict.alarms:
        return 1
    require_whole(run, *against)
    return 0


def _follow(folder: Path, follower: "Follower", *, to_stderr: bool) -> "tuple[Run, Verdict]":
    from analyzer.opening import is_being_recorded
    from analyzer.report.text import terminal
    from analyzer.report.text.findings import findings_lines

    for look in follower.follow(lambda: is_being_recorded(folder)):
        terminal.write(findings_lines(look.run, look.news), to_stderr=to_stderr)
    return look.run, look.verdict
