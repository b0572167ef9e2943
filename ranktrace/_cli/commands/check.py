from pathlib import Path
from typing import TYPE_CHECKING

import click

from ranktrace._cli.against import against_option, open_good_runs
from ranktrace._cli.options import attempt_option, config_options, executor_options, run_argument
from ranktrace._cli.reading import reads_runs

if TYPE_CHECKING:
    from ranktrace._analyzer.check.attempts import CheckedAttempt
    from ranktrace._analyzer.check.follow import LiveChecker
    from ranktrace._analyzer.trace.run import Run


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

    RUN defaults to the latest one in traces/. All its attempts are checked, or the one that
    --attempt names. The exit status is 1 for a warning or an error.

    \b
    trace check
    trace check traces/nightly --against traces/last-good
    trace check --follow traces/nightly
    trace check traces/nightly --format junit > results.xml
    """
    from ranktrace._analyzer.check.attempts import check_attempts
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._analyzer.check.engine import require_none_withheld
    from ranktrace._analyzer.check.follow import LiveChecker
    from ranktrace._analyzer.report.content.attempts import attempts_json, attempts_lines
    from ranktrace._analyzer.report.junit import junit_xml
    from ranktrace._analyzer.trace.opening import latest_run, reopener, with_other_attempts
    from ranktrace._analyzer.trace.run import require_undamaged
    from ranktrace._analyzer.workers.executor import Executor
    from ranktrace._cli.attempts import warn_about_attempts
    from ranktrace._cli.output import print_answer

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
            follower = LiveChecker(reopen, config, against, executor, all_attempts=True)
            checked = _follow(folder, follower, to_stderr=output_format != "text")
        else:
            checked = check_attempts(with_other_attempts(reopen()), config, against, executor)
    warn_about_attempts(checked)
    if output_format == "junit":
        click.echo(junit_xml(checked))
    else:
        lines, verdict = attempts_lines(checked, with_findings=not follow), checked[0].verdict
        beside = {"against": list(map(str, verdict.against)), "notes": list(verdict.notes)}
        print_answer(
            output_format, lambda: attempts_json(checked) | (beside if against else {}), lines
        )
    if any(verdict.alarms for _, verdict in checked):
        return 1
    require_undamaged(*(run for run, _ in checked), *against)
    for run, verdict in checked:
        require_none_withheld(run, verdict)
    return 0


def _follow(folder: Path, follower: "LiveChecker", *, to_stderr: bool) -> "list[CheckedAttempt]":
    from ranktrace._analyzer.check.attempts import CheckedAttempt
    from ranktrace._analyzer.report.content.attempts import attempt_heading
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.findings import findings_lines
    from ranktrace._analyzer.trace.opening import is_being_recorded

    for look in follower.follow(lambda: is_being_recorded(folder)):
        for each in (*look.others, look):
            if each.new_findings and look.others:
                terminal.write([attempt_heading(each.run)], to_stderr=to_stderr)
            terminal.write(findings_lines(each.run, each.new_findings), to_stderr=to_stderr)
    return [CheckedAttempt(each.run, each.verdict) for each in (look, *look.others)]
