import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .options import PATH, RANK, attempt_option, format_option, run_argument

if TYPE_CHECKING:
    from replay.plan import Plan


@click.command()
@run_argument
@click.option("--step", type=int, metavar="N", help="Default: the step of the first finding.")
@click.option(
    "--rank", type=RANK, metavar="R", help="Verify and show only this rank. All ranks run."
)
@click.option("-o", "--output", type=PATH, metavar="RUN", help="Keep the replay's own trace there.")
@click.option("--network", is_flag=True, help="Let the script use the network.")
@click.option(
    "--unprotected", is_flag=True, help="Run without the sandbox: the script's writes are real."
)
@click.option("--yes", is_flag=True, help="Run the command of a trace that was recorded elsewhere.")
@attempt_option
@format_option
def replay(
    path: Path | None,
    step: int | None,
    rank: int | None,
    output: Path | None,
    network: bool,
    unprotected: bool,
    yes: bool,
    attempt: int | None,
    output_format: str,
) -> int:
    """Run a step again, and prove that it is the same, bit for bit.

    The recorded command runs from its start to the end of the step, in a sandbox that discards
    its writes. RUN defaults to the latest one in traces/. The exit status is 1 unless the replay
    is exact.

    \b
    trace replay
    trace replay traces/nightly --step 120
    """
    from analyzer.check import check
    from analyzer.config_file import load_config
    from analyzer.opening import open_run
    from replay.plan import first_suspect_step, make_plan
    from replay.render import progress_bar, result_json, result_lines
    from replay.rerun import Options
    from replay.result import replay
    from replay.verdict import Match

    from .output import answer, warn_about

    run = open_run(path, attempt)
    findings = check(run, load_config()).findings
    plan = make_plan(run, first_suspect_step(run, findings) if step is None else step, rank)
    warn_about(run)
    if not yes:
        _ask_unless_own(plan)
    with progress_bar(plan) as progress:
        result = replay(plan, Options(network, protected=not unprotected), output, progress)
    seen = [finding for finding in findings if finding.step == plan.step]
    answer(output_format, lambda: result_json(result, seen), result_lines(result, seen))
    return 0 if result.verdict.match == Match.EXACT else 1


def _ask_unless_own(plan: "Plan") -> None:
    from analyzer.report.text import terminal
    from replay import consent
    from replay.render import launch_lines
    from tracer.format.errors import TraceError

    if consent.is_own(plan.launch):
        return
    terminal.write(launch_lines(plan), to_stderr=True)
    if not (sys.stdin and sys.stdin.isatty() and click.confirm("Run it?", err=True)):
        raise TraceError("not replayed; if you trust that command, add --yes")
