import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ranktrace._cli.options import PATH, config_options, joined

if TYPE_CHECKING:
    from ranktrace._analyzer.check.config import CheckConfig
    from ranktrace._tracer.launch.supervisor.child_process import CommandExit
    from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder

# Events. To check more would keep the job's machines waiting for minutes.
_CHECKED_AT_ONCE = 1_000_000
_GRACE_SECONDS = 5  # to finish the run after a signal to stop
_STALL_SECONDS = 60  # for which finishing waits for a folder that does not answer


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", type=PATH, metavar="RUN", help="Default: traces/<time>-<script>.")
@click.option("--force", is_flag=True, help="Replace an earlier job's run of that name.")
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start N local ranks through torchrun.",
)
@click.option(
    "--job-id", metavar="ID", help="Joins the commands of one job, on several nodes, in one RUN."
)
@click.option(
    "--level",
    type=click.Choice(["step", "module", "op"]),
    help="step (the default); module adds every submodule's tensors; op adds every ATen op.",
)
@click.option(
    "--steps",
    metavar="A:B",
    multiple=True,
    callback=joined,
    help="Only these steps get the deeper level and --keep.",
)
@click.option(
    "--match", metavar="GLOB", multiple=True, help="Only these modules get the deeper level."
)
@click.option(
    "--keep",
    metavar="WHAT",
    multiple=True,
    callback=joined,
    help="Store whole tensors: any of weights,grads,inputs,activations,optimizer,collectives.",
)
@click.option(
    "--snapshot-every",
    type=click.IntRange(min=0),
    metavar="N",
    help="Steps between snapshots; 0 for none. Default: as often as 1% of the time allows.",
)
@click.option(
    "--max-size",
    metavar="SIZE",
    help="Drop old detail beyond this. Default: 50GB or a quarter of the free space, if less.",
)
@click.option(
    "--stop-on",
    type=click.Choice(["error", "warning"]),
    help="Check while recording, and end the job at the first such finding.",
)
@config_options
@click.option("--deterministic", is_flag=True, help="Turn on PyTorch's deterministic settings.")
@click.argument(
    "words", metavar="SCRIPT.py [ARGS]... | -- COMMAND...", nargs=-1, type=click.UNPROCESSED
)
def record(
    output: Path | None,
    force: bool,
    ranks: int | None,
    job_id: str | None,
    stop_on: str | None,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    words: tuple[str, ...],
    **depth: Any,
) -> int:
    """Run a training script, unmodified, and record every rank.

    The command's output, signals and exit status pass through.

    \b
    trace record train.py --epochs 3
    trace record -n 4 train.py
    trace record -o runs/big -- torchrun --nproc-per-node 8 train.py
    trace record --level op --steps 100:102 --match 'encoder.*' train.py
    trace record -- accelerate launch train.py
    """
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._cli.stop_on import StopOnWatcher
    from ranktrace._replay.planning import consent
    from ranktrace._tracer.format.errors import TraceError
    from ranktrace._tracer.format.hdf5 import metadata_process
    from ranktrace._tracer.format.run_folder import RUNS
    from ranktrace._tracer.format.settings import parse_settings
    from ranktrace._tracer.launch.supervisor import command
    from ranktrace._tracer.launch.supervisor.child_process import supervise
    from ranktrace._tracer.launch.supervisor.job import new_launch
    from ranktrace._tracer.launch.supervisor.launch_folder import (
        LaunchFolder,
        free_bytes,
        reserve_run,
    )

    if not words:
        raise click.UsageError("Name a script, or a command after --.")
    if job_id is not None and not job_id.strip():
        raise click.UsageError("--job-id is empty.")
    click.get_current_context().with_resource(metadata_process.in_this_process())
    config, environment = load_config(config_file, rule_files), dict(os.environ)
    if ranks is not None:
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    settings = parse_settings(**depth, free_bytes=free_bytes(output or RUNS))
    started = command.resolve(words, ranks)
    launch = new_launch(started, environment, settings, job_id, keep_secrets=True)
    run = output or reserve_run(command.short_name(words))
    recording = LaunchFolder(run, launch, force=force, is_reserved=output is None)
    consent.remember_launch(launch)
    _warn_without_kernel()
    stopper = StopOnWatcher(run, config, stop_on) if stop_on else None
    late_stops: list[float] = []
    recording.start_housekeeping()
    try:
        ending = supervise(
            started,
            recording.inject_into(environment),
            lambda: late_stops.append(time.monotonic()),
            lambda: stopper is not None and stopper.is_doomed,
        )
    except TraceError:  # the command did not start
        recording.finish(1)
        raise
    if stopper:
        stopper.close()
    is_finished = _finish_in_time(recording, config, ending, late_stops)
    status = 1 if stopper and stopper.is_doomed else _as_own_status(ending.exit_status)
    if not is_finished:
        os._exit(status)  # Python crashes if it ends while a thread is in h5py
    return status


def _finish_in_time(
    recording: "LaunchFolder", config: "CheckConfig", ending: "CommandExit", late_stops: list[float]
) -> bool:
    """`late_stops` grows by the time of each signal to stop. A second one means at once."""
    from ranktrace._tracer.launch.background import in_background
    from ranktrace._tracer.launch.supervisor.child_process import ignore_signals

    def should_stop() -> bool:
        if not late_stops:
            return False
        return len(late_stops) > 1 or time.monotonic() > late_stops[0] + _GRACE_SECONDS

    concluding = in_background(lambda: _conclude(recording, config, *ending))
    is_finished = recording.wait_for(concluding, _STALL_SECONDS, should_stop)
    ignore_signals()
    if not is_finished:
        cause = "a signal came" if late_stops else "its folder stalled"
        _say(f"{recording.run} was not finished, as {cause}. What was written stays readable.")
    elif error := concluding.exception():
        _say(f"could not finish {recording.run}: {error}")
    return is_finished


def _warn_without_kernel() -> None:
    from ranktrace._tracer.fingerprint import native

    if not native.available():
        _say(
            "ranktrace was installed without a C compiler, so CPU tensors are fingerprinted with "
            "NumPy, about 100 times slower. Install gcc and reinstall ranktrace to change that."
        )


def _conclude(
    recording: "LaunchFolder", config: "CheckConfig", exit_status: int, interrupted: bool
) -> None:
    """Whatever goes wrong here, the exit status stays the command's."""
    from ranktrace._analyzer.trace.opening import retry_on_compaction
    from ranktrace._tracer.format.errors import TraceError

    reason, has_processes = recording.why_nothing_was_recorded(), True
    try:
        has_processes = recording.finish(exit_status, interrupted=interrupted)
    except TraceError as error:
        _say(f"{error}. What was recorded stays readable.")
    if not has_processes:
        _say(f"nothing was recorded: {reason}")
        return
    try:
        retry_on_compaction(lambda: _summarise(recording, config))  # other nodes finish now too
    except Exception as error:
        _say(f"recorded {recording.run}, but could not check it: {error}")


def _summarise(recording: "LaunchFolder", config: "CheckConfig") -> None:
    from ranktrace._analyzer.check.attempts import check_attempts
    from ranktrace._analyzer.report.commands import trace_command
    from ranktrace._analyzer.report.content.attempts import attempts_recording_lines
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.trace.opening import open_run, with_other_attempts
    from ranktrace._analyzer.trace.stored import dropped_from
    from ranktrace._cli.attempts import warn_about_attempts
    from ranktrace._replay.planning import consent
    from ranktrace._tracer.format.tensor_files import TensorFilePurpose

    run = open_run(recording.run)
    runs = with_other_attempts(run)
    ranks = [rank for each in runs for rank in each.ranks.values()]
    consent.remember_ranks(run, recording.launch)
    if any(rank.is_running for rank in ranks):
        _say(f"this command's ranks are in {run.path}; some ranks are still recording")
        return
    if any(TensorFilePurpose.KEPT in dropped_from(rank) for rank in ranks):
        _say(
            f"kept tensors were dropped to stay within --max-size; see {trace_command('show', run)}"
        )
    if sum(rank.file.tables.length("events") for rank in ranks) > _CHECKED_AT_ONCE:
        _say(f"recorded {run.path}. Next: {trace_command('check', run, names_attempt=False)}")
        return
    checked = check_attempts(runs, config)
    lines = list(attempts_recording_lines(checked))
    warn_about_attempts(checked)
    terminal.write(lines, to_stderr=True)


def _as_own_status(exit_status: int) -> int:
    """Die of the command's signal, since shells and schedulers tell that from a status."""
    if exit_status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the command's
        if -exit_status != signal.SIGKILL:
            signal.signal(-exit_status, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_status)
        return 128 - exit_status
    return exit_status


def _say(message: str) -> None:
    from rich.text import Text

    from ranktrace._analyzer.report.text import terminal

    try:
        terminal.write([Text(f"trace: {message}")], to_stderr=True)
    except OSError:  # the log may be on the full disk
        terminal.silence(sys.stderr)
