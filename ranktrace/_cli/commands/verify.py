"""`trace verify`: checks a run or the first steps of a script, and experiments on a step."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ranktrace._cli.options import PATH, attempt_option, config_options, sandbox_options

if TYPE_CHECKING:
    from ranktrace._replay.verify.render import VerifyAnswer


class _RunOrCommand(click.Command):
    """Options may follow a RUN, but whatever follows a script or a command is its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        values, _, _ = self.make_parser(ctx).parse_args(list(args))
        words = values.get("words")
        is_command = isinstance(words, tuple | list) and _begins_command(args, len(words))
        ctx.allow_interspersed_args = not is_command
        rest = super().parse_args(ctx, args)
        ctx.params["is_command"] = is_command
        return rest


def _begins_command(args: list[str], word_count: int) -> bool:
    """Whether the last words of the command line, which are no options of ours, start a job."""
    if not word_count:
        return False
    first = args[-word_count]
    follows_separator = args[:-word_count][-1:] == ["--"]
    if os.path.isdir(first):  # a folder of configurations may be called `accelerate`
        return follows_separator and word_count > 1
    return follows_separator or first.endswith((".py", ".sh")) or shutil.which(first) is not None


@click.command(cls=_RunOrCommand)
@click.option(
    "--step", type=int, metavar="N", help="The step to experiment on. Default: an early one."
)
@click.option(
    "--only",
    metavar="NAME,...",
    multiple=True,
    help="Only these experiments, groups of them, rules or categories; see `trace rules`.",
)
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="For a script: start N local ranks through torchrun.",
)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="For a script: stop it after so many steps. Default: 8.",
)
@click.option("-o", "--output", type=PATH, metavar="RUN", help="For a script: keep its run there.")
@config_options
@sandbox_options
@attempt_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "junit"]),
    default="text",
    help="With json or junit, stdout holds that document and nothing else.",
)
@click.argument(
    "words", metavar="[RUN] | SCRIPT.py [ARGS]... | -- COMMAND...", nargs=-1, type=click.UNPROCESSED
)
def verify(
    words: tuple[str, ...],
    is_command: bool,
    step: int | None,
    only: tuple[str, ...],
    ranks: int | None,
    steps: int | None,
    output: Path | None,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    full: bool,
    network: bool,
    unprotected: bool,
    yes: bool,
    attempt: int | None,
    output_format: str,
) -> int:
    """Check a run, replay a step, and run experiments on it.

    The experiments find what no trace shows, such as a prediction that reads its own target. RUN
    defaults to the latest one in traces/. A script or a command is recorded for its first steps
    and then stopped, in a sandbox that discards its writes. Give our options before the script.
    The exit status is 1 for a warning or an error.

    \b
    trace verify train.py --lr 3e-4
    trace verify -n 4 train.py
    trace verify -- accelerate launch train.py
    trace verify traces/nightly --step 4000 --only gradient,update
    """
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._analyzer.trace.opening import open_run
    from ranktrace._cli.approval import approve_plan, asking_about_exposure
    from ranktrace._cli.termination import cleaning_up_on_termination
    from ranktrace._replay.attempt.progress import progress_bar
    from ranktrace._replay.planning.plan import ReplayOptions
    from ranktrace._replay.verify.api import Approve, VerifyRequest, verify_command, verify_run

    if is_command and attempt is not None:
        raise click.UsageError("--attempt goes with a run, and not with a script.")
    for flag, value in {"-n": ranks, "--steps": steps, "-o": output}.items():
        if value is not None and not is_command:
            raise click.UsageError(f"{flag} goes with a script, and not with a run.")
    config = load_config(config_file, rule_files)
    run = None if is_command else open_run(_run_path(words), attempt)

    def work(approve: Approve, accepts_exposure: bool) -> "VerifyAnswer":
        options = ReplayOptions(network, not unprotected, full, accepts_exposure=accepts_exposure)
        request = VerifyRequest(config, step, only, options)
        with cleaning_up_on_termination(), progress_bar() as progress:
            if run is not None:
                return verify_run(run, request, approve, progress)
            return verify_command(words, request, progress, ranks=ranks, steps=steps, output=output)

    approve = partial(approve_plan, is_trusted=yes, advice="The experiments run today's source")
    return _report(asking_about_exposure(work, approve, is_trusted=yes), output_format)


def _run_path(words: tuple[str, ...]) -> Path | None:
    if not words:
        return None
    if len(words) > 1:
        raise click.UsageError("Name one run or a script, or give a command after --.")
    path: Path = PATH.convert(words[0], None, click.get_current_context())
    return path


def _report(answer: "VerifyAnswer", output_format: str) -> int:
    """Print the answer, and return the exit status. Raise `TraceError` if it proves nothing."""
    from ranktrace._cli.output import print_answer, warn
    from ranktrace._tracer.format.errors import TraceError

    warn(answer.json["warnings"])
    if output_format == "junit":
        click.echo(answer.junit)
    else:
        print_answer(output_format, lambda: answer.json, answer.lines)
    if answer.has_alarms:
        warn([answer.doubt] if answer.doubt else [])
        return 1
    if answer.doubt:
        raise TraceError(f"not verified: {answer.doubt}")
    return 0
