"""What `trace record` does around the user's command: start it, compact its run, and check that.

Whatever goes wrong once the command has started, the exit status stays the command's own.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.check.attempts import check_attempts
from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.report.content.formatting import trace_command
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.report.text.findings import recording_lines
from ranktrace._analyzer.trace.opening import open_run, retry_on_compaction, with_other_attempts
from ranktrace._analyzer.trace.stored import dropped_from
from ranktrace._cli.output import warn_about_attempts
from ranktrace._cli.stop_on import StopOnWatcher
from ranktrace._replay.planning import consent
from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.launch.background import in_background
from ranktrace._tracer.launch.supervisor.child_process import CommandExit, ignore_signals, supervise
from ranktrace._tracer.launch.supervisor.command import resolve, short_name
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from ranktrace._tracer.launch.supervisor.output_folder import reserve_run

# To check a longer run would keep the job's machines waiting for minutes.
_MAX_EVENTS_CHECKED = 1_000_000
_GRACE_SECONDS = 5  # to finish the run after a signal to stop
_STALL_SECONDS = 60  # for which finishing waits for a folder that does not answer


def record_command(
    words: Sequence[str],
    settings: RecordingSettings,
    config: CheckConfig,
    *,
    output: Path | None,
    force: bool,
    ranks: int | None,
    job_id: str | None,
    stop_on: str | None,
) -> int:
    """Record the command that `words` names, and return the status to exit with.

    The keywords are the options of `trace record`. If a signal ended the command, this process
    ends by the same signal, and the function does not return.
    """
    environment = dict(os.environ)
    if ranks is not None:  # all ranks are local, so gloo needs no network
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = resolve(words, ranks)
    launch = new_launch(command, environment, settings, job_id, keep_secrets=True)
    run = output or reserve_run(short_name(words))
    folder = LaunchFolder(run, launch, force=force, is_reserved=output is None)
    consent.remember_launch(launch)
    _warn_without_kernel()

    watcher = StopOnWatcher(run, config, stop_on) if stop_on else None
    stop_signal_times: list[float] = []  # of signals that come after the command has ended

    def should_terminate() -> bool:
        return watcher is not None and watcher.should_stop

    folder.start_housekeeping()
    try:
        command_exit = supervise(
            command,
            folder.inject_into(environment),
            on_late_stop=lambda: stop_signal_times.append(time.monotonic()),
            should_terminate=should_terminate,
        )
    except TraceError:  # the command did not start
        folder.finish(1)
        raise
    if watcher:
        watcher.close()

    is_finished = _finish_in_time(folder, config, command_exit, stop_signal_times)
    status = 1 if should_terminate() else _end_like_command(command_exit.exit_status)
    if not is_finished:
        os._exit(status)  # Python crashes if it ends while a thread is in h5py
    return status


def _warn_without_kernel() -> None:
    if not native.available():
        _say(
            "ranktrace was installed without a C compiler, so CPU tensors are fingerprinted with "
            "NumPy, about 100 times slower. Install gcc and reinstall ranktrace to change that."
        )


def _finish_in_time(
    folder: LaunchFolder,
    config: CheckConfig,
    command_exit: CommandExit,
    stop_signal_times: list[float],
) -> bool:
    """Finish the run on a thread, and return False if a stall or a signal cut that short.

    The signal handler appends to `stop_signal_times` meanwhile. One signal leaves a grace period,
    and a second ends the wait at once.
    """

    def should_stop() -> bool:
        if not stop_signal_times:
            return False
        grace_is_over = time.monotonic() > stop_signal_times[0] + _GRACE_SECONDS
        return grace_is_over or len(stop_signal_times) > 1

    finishing = in_background(lambda: _finish_and_check(folder, config, command_exit))
    is_finished = folder.wait_for(finishing, _STALL_SECONDS, should_stop)
    ignore_signals()
    if not is_finished:
        cause = "a signal came" if stop_signal_times else "its folder stalled"
        _say(f"{folder.run} was not finished, as {cause}. What was written stays readable.")
    elif error := finishing.exception():
        _say(f"could not finish {folder.run}: {error}")
    return is_finished


def _finish_and_check(folder: LaunchFolder, config: CheckConfig, command_exit: CommandExit) -> None:
    reason_if_empty = folder.why_nothing_was_recorded()
    try:
        if not folder.finish(command_exit.exit_status, interrupted=command_exit.interrupted):
            _say(f"nothing was recorded: {reason_if_empty}")
            return
    except TraceError as error:
        _say(f"{error}. What was recorded stays readable.")
    if folder.snapshot_warning:
        _say(folder.snapshot_warning)
    try:
        retry_on_compaction(lambda: _print_summary(folder, config))  # other nodes finish now too
    except Exception as error:
        _say(f"recorded {folder.run}, but could not check it: {error}")


def _print_summary(folder: LaunchFolder, config: CheckConfig) -> None:
    """Check the run and print a few lines on it, unless it is still going or too long."""
    run = open_run(folder.run)
    runs = with_other_attempts(run)
    ranks = list(chain.from_iterable(each.ranks.values() for each in runs))
    consent.remember_ranks(run, folder.launch)
    if any(rank.is_running for rank in ranks):
        _say(f"this command's ranks are in {run.path}; some ranks are still recording")
        return
    if any(TensorFilePurpose.KEPT in dropped_from(rank) for rank in ranks):
        show = trace_command("show", run)
        _say(f"kept tensors were dropped to stay within --max-size; see {show}")
    if sum(rank.file.tables.length("events") for rank in ranks) > _MAX_EVENTS_CHECKED:
        _say(f"recorded {run.path}. Next: {trace_command('check', run, names_attempt=False)}")
        return
    attempts = check_attempts(runs, config)
    lines = list(recording_lines(attempts))  # all reading comes first, since it may be retried
    warn_about_attempts(attempts)
    terminal.write(lines, to_stderr=True)


def _end_like_command(exit_status: int) -> int:
    """Return the command's status, or die of its signal, which shells tell from a status."""
    if exit_status >= 0:
        return exit_status
    number = -exit_status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number  # as a shell reports it, in case the signal did not end this process


def _say(message: str) -> None:
    try:
        terminal.write([Text(f"trace: {message}")], to_stderr=True)
    except OSError:  # the log may be on the full disk
        terminal.silence(sys.stderr)
