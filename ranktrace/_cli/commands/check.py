"""`trace check`: applies the rules to a run, once or while the job is running."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ranktrace._cli.options import (
    against_option,
    attempt_option,
    config_options,
    executor_options,
    run_argument,
)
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
    --attempt names. The exit status is 1 for a warning or an error. This only reads the trace:
    `trace verify` also runs experiments on a step, and finds more.

    \b
    trace check
    trace check traces/nightly --against traces/last-good
    trace check --follow traces/nightly
    trace check traces/nightly --format junit > results.xml
    """
    from ranktrace._analyzer.check.attempts import check_attempts
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._analyzer.check.follow import LiveChecker
    from ranktrace._analyzer.trace.opening import latest_run, reopener, with_other_attempts
    from ranktrace._analyzer.workers.executor import Executor
    from ranktrace._cli.output import open_good_runs, warn_about_attempts

    if follow and scheduler is not None:
        raise click.UsageError("--follow reads beside the job, and does not go with --scheduler.")
    config = load_config(config_file, rule_files)
    folder = path or latest_run()
    good_runs = open_good_runs(good_paths)
    reopen = reopener(folder, attempt)

    def open_run() -> "Run":
        run = reopen()
        if hang_after is not None:
            run.hang_after = hang_after
        return run

    if follow and jobs is None:
        jobs = 1  # the job needs the cores
    with Executor(jobs, scheduler) as executor:
        if follow:
            checker = LiveChecker(open_run, config, good_runs, executor, all_attempts=True)
            attempts = _follow(folder, checker, to_stderr=output_format != "text")
        else:
            attempts = check_attempts(with_other_attempts(open_run()), config, good_runs, executor)
    warn_about_attempts(attempts)
    _print_result(attempts, output_format, has_good_runs=bool(good_runs), has_followed=follow)
    return _exit_status(attempts, good_runs)


def _follow(folder: Path, checker: "LiveChecker", *, to_stderr: bool) -> "list[CheckedAttempt]":
    """Print each new finding until the job ends, and return the last check of each attempt."""
    from ranktrace._analyzer.check.attempts import CheckedAttempt
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.findings import attempt_heading, findings_lines
    from ranktrace._analyzer.trace.opening import is_being_recorded

    for latest in checker.follow(lambda: is_being_recorded(folder)):
        for attempt in (*latest.others, latest):
            if attempt.new_findings and latest.others:
                terminal.write([attempt_heading(attempt.run)], to_stderr=to_stderr)
            terminal.write(findings_lines(attempt.run, attempt.new_findings), to_stderr=to_stderr)
    return [CheckedAttempt(each.run, each.verdict) for each in (latest, *latest.others)]


def _print_result(
    attempts: "list[CheckedAttempt]", output_format: str, *, has_good_runs: bool, has_followed: bool
) -> None:
    from ranktrace._analyzer.report.json import check_json, dump_json
    from ranktrace._analyzer.report.junit import junit_xml
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.findings import check_lines

    if output_format == "junit":
        click.echo(junit_xml(attempts))
    elif output_format == "json":
        answer = check_json(attempts)
        if has_good_runs:
            result = attempts[0].verdict
            answer["against"] = [str(good) for good in result.against]
            answer["notes"] = list(result.notes)
        click.echo(dump_json(answer))
    else:  # --follow has printed the findings as they came
        terminal.write(check_lines(attempts, with_findings=not has_followed))


def _exit_status(attempts: "list[CheckedAttempt]", good_runs: "list[Run]") -> int:
    """Return 1 for a warning or an error. Raise `TraceError` if damage or a gap may hide one."""
    from ranktrace._analyzer.check.engine import require_conclusive

    if any(result.alarms for _, result in attempts):
        return 1
    require_conclusive(attempts, *good_runs)
    return 0
