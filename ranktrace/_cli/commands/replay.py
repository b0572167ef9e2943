"""`trace replay`: runs a recorded step again, after asking for consent where that is needed."""

import os
from collections.abc import Callable
from typing import Any

import click

from ranktrace._cli.options import (
    FILE,
    PATH,
    RANK,
    attempt_option,
    format_option,
    joined,
    run_argument,
    sandbox_options,
)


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
@sandbox_options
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
    from ranktrace._cli.approval import approve_plan, asking_about_exposure
    from ranktrace._cli.output import print_answer, warn_about
    from ranktrace._cli.termination import cleaning_up_on_termination
    from ranktrace._replay.api import ReplayAnswer, ReplayRequest, run_replay
    from ranktrace._replay.attempt.progress import progress_bar
    from ranktrace._replay.planning.plan import ReplayOptions, ReplayPlan
    from ranktrace._tracer.format.settings import parse_keep

    def approve(plan: ReplayPlan) -> None:
        warn_about(plan.run)
        advice = None if request["edited"] else "To try a fix, add --edited"
        approve_plan(plan, is_trusted=yes, advice=advice)

    def work(approve: Callable[[ReplayPlan], None], accepts_exposure: bool) -> ReplayAnswer:
        kept = parse_keep(keep)
        options = ReplayOptions(network, not unprotected, full, kept, launcher, accepts_exposure)
        with cleaning_up_on_termination(), progress_bar() as progress:
            return run_replay(ReplayRequest(**request, options=options), approve, progress)

    answer = asking_about_exposure(work, approve, is_trusted=yes)
    print_answer(output_format, lambda: answer.json, answer.lines)
    return 0 if answer.succeeded else 1
