"""`trace replay`: runs a recorded step again, after asking for consent where that is needed."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ranktrace._cli.options import (
    FILE,
    PATH,
    RANK,
    attempt_option,
    format_option,
    joined,
    run_argument,
)

if TYPE_CHECKING:
    from ranktrace._replay.planning.plan import ReplayPlan

_MAX_CHANGED_FILES = 5  # named in the warning about edited source


class _CommandWithLauncher(click.Command):
    """Passes the words after `--` as `launcher`.

    click forgets where `--` stood, so it could not tell the optional RUN from those words.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        launcher: list[str] = []
        if "--" in args:
            separator = args.index("--")
            after = args[separator + 1 :]
            # `--` may also precede a RUN whose name begins with a dash.
            is_run = len(after) == 1 and (os.path.isdir(after[0]) or after[0].endswith(".h5"))
            if not is_run:
                launcher = after
                args = args[:separator]
        rest = super().parse_args(ctx, args)
        ctx.params["launcher"] = launcher
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- LAUNCHER...]"]


@click.command(cls=_CommandWithLauncher)
@run_argument
@click.option("--step", type=int, metavar="N", help="Default: the step of the first finding.")
@click.option("--rank", type=RANK, metavar="R", help="Verify and show only this rank.")
@click.option("-o", "--output", type=PATH, metavar="RUN", help="Keep the replay's own trace there.")
@click.option(
    "--keep",
    metavar="WHAT,...",
    multiple=True,
    callback=joined,
    help="Store these tensors of the step in that trace, as `trace record --keep` does.",
)
@click.option(
    "--against", type=PATH, metavar="RUN", help="Find the first op that differs from that run's."
)
@click.option("--precision", is_flag=True, help="Rank the lines that lose the most accuracy.")
@click.option(
    "--pdb",
    type=click.Choice(["fault", "start"]),
    is_flag=False,
    flag_value="fault",
    help="Stop in your code at the faulty op, or at the start of the step.",
)
@click.option(
    "--edited", is_flag=True, help="Say whether the changed script still has the finding."
)
@click.option("--save", type=FILE, metavar="FILE.h5", help="Write one rank's step as a capsule.")
@click.option("--device", metavar="DEVICE", help="Run a capsule there, within a tolerance.")
@click.option("--full", is_flag=True, help="Allow fallbacks that take over 10 minutes.")
@click.option("--network", is_flag=True, help="Let the script use the network.")
@click.option(
    "--unprotected", is_flag=True, help="Run without the sandbox: the script's writes are real."
)
@click.option(
    "--yes",
    is_flag=True,
    help="Do not ask before running someone else's trace, or in an incomplete sandbox.",
)
@attempt_option
@format_option
def replay(
    keep: str | None,
    full: bool,
    network: bool,
    unprotected: bool,
    yes: bool,
    output_format: str,
    launcher: list[str],
    **request: Any,  # the options that are fields of `ReplayRequest`
) -> int:
    """Run a step again, bit for bit, and find the faulty op.

    The recorded command runs from the nearest snapshot to the end of the step, in a sandbox that
    discards its writes. RUN is a run or a capsule, and defaults to the latest run in traces/. The
    exit status is 1 unless the replay is exact, or with --edited, unless the finding is gone.
    A whole command after -- starts the ranks instead of the recorded one.

    \b
    trace replay
    trace replay traces/nightly --step 40000 --pdb
    trace replay --step 120 --keep activations,grads -o traces/closer
    trace replay --edited
    trace replay --step 120 --rank 3 --save step.h5
    trace replay step.h5
    trace replay --network -- srun -N 2 --ntasks-per-node 8 python train.py
    """
    from ranktrace._cli.output import print_answer, warn
    from ranktrace._replay.api import ReplayAnswer, ReplayRequest, run_replay
    from ranktrace._replay.attempt.process import ExposureError
    from ranktrace._replay.attempt.progress import progress_bar
    from ranktrace._replay.planning.plan import ReplayOptions
    from ranktrace._tracer.format.errors import TraceError
    from ranktrace._tracer.format.settings import parse_keep

    def run(approve: Callable[["ReplayPlan"], None], *, accepts_exposure: bool) -> ReplayAnswer:
        kept = parse_keep(keep)
        options = ReplayOptions(network, not unprotected, full, kept, launcher, accepts_exposure)
        with progress_bar() as progress:
            return run_replay(ReplayRequest(**request, options=options), approve, progress)

    try:
        approve = partial(_approve, is_trusted=yes, is_edited=request["edited"])
        answer = run(approve, accepts_exposure=False)
    except ExposureError as error:  # the sandbox is incomplete on this machine
        warn([error.exposure])
        if not (yes or _confirms("Run it anyway?")):
            raise TraceError("not replayed; to accept that, add --yes") from None
        answer = run(lambda _approved: None, accepts_exposure=True)
    print_answer(output_format, lambda: answer.json, answer.lines)
    return 0 if answer.succeeded else 1


def _approve(plan: "ReplayPlan", *, is_trusted: bool, is_edited: bool) -> None:
    """Print the plan's warnings, and ask before running a command that someone else recorded."""
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.words import some_of
    from ranktrace._cli.output import warn, warn_about
    from ranktrace._replay.planning import consent
    from ranktrace._tracer.format.errors import TraceError

    warn_about(plan.run)
    if not is_edited and plan.changed_sources:
        changed = [plan.run.short_path(file) for file in plan.changed_sources]
        listed = some_of(changed, _MAX_CHANGED_FILES)
        warn([f"changed since the recording: {listed}. To try a fix, add --edited"])
    if is_trusted or consent.is_own_recording(plan):
        return
    terminal.write(consent.consent_lines(plan), to_stderr=True)
    if not _confirms("Run it?"):
        raise TraceError("not replayed; if you trust that, add --yes")


def _confirms(question: str) -> bool:
    """Ask the user a question. Without a terminal the answer is no."""
    return bool(sys.stdin and sys.stdin.isatty() and click.confirm(question, err=True))
