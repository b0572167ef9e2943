"""Records the first steps of a command in the sandbox, and then stops it.

The sandbox discards what the command writes, so a half-made checkpoint cannot replace a real one.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.follow import LiveChecker
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._replay.attempt.nodes import NodeCommand
from ranktrace._replay.attempt.sandboxed_job import kill_tree, sandboxed, start_job
from ranktrace._replay.mailbox import (
    FOLDER_VARIABLE,
    MAX_BACKWARDS_IN_A_STEP,
    STEPS_VARIABLE,
    HaltReport,
    Mailbox,
    MailTopic,
)
from ranktrace._replay.planning.plan import ReplayOptions
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import parse_settings
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.supervisor.command import resolve
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from ranktrace._tracer.launch.supervisor.output_folder import free_bytes

_AGENT_MODULE = "ranktrace._replay.agent.stop_early"  # by name, since it imports torch
_POLL_SECONDS = 0.05
# Once one rank has halted, the others get this long. One that only serves rollouts never halts.
_GRACE_SECONDS = 5
_HANG_RULE = "collective-hang"
_STDERR = 2  # the job's output goes there, since stdout may have to hold JSON alone


@dataclass(frozen=True)
class FirstSteps:
    """The recording of a command's first steps."""

    run: Run
    failure: str | None  # why the command did not make its steps, as a clause
    caveats: Sequence[str]  # what the sandbox changed or could not do


class _Ending(NamedTuple):
    was_stopped: bool  # by us
    failure: str | None = None


def prepare_job(words: Sequence[str], ranks: int | None, output: Path) -> NodeCommand:
    """Return the job that `words` name, as `trace record` would start it."""
    environment = dict(os.environ)
    if ranks is not None:  # all ranks are local, so gloo needs no network
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = resolve(words, ranks)
    # So few steps replay quickly from the start.
    settings = parse_settings(snapshot_every=0, free_bytes=free_bytes(output))
    launch = new_launch(command, environment, settings, keep_secrets=True)
    return NodeCommand(launch, command, environment, launch.cwd)


def record_first_steps(
    job: NodeCommand, steps: int, options: ReplayOptions, output: Path, scratch: Path
) -> FirstSteps:
    """Record the job into the run `output`. Raise TraceError if nothing is recorded."""
    mailbox = Mailbox(scratch / "first-steps")
    mailbox.folder.mkdir()
    folder = LaunchFolder(output, job.launch)
    environment = folder.inject_into(job.environment)
    environment[variables.AGENT] = _AGENT_MODULE
    environment[FOLDER_VARIABLE] = str(mailbox.folder)
    environment[STEPS_VARIABLE] = str(steps)

    status = -signal.SIGKILL.value
    ending = _Ending(was_stopped=True)
    folder.start_housekeeping()
    try:
        with sandboxed(
            job._replace(environment=environment),
            options,
            writable=[mailbox.folder, folder.folder],
            shared=scratch / "first-steps-guard",
            aliases=[socket.gethostname()],
        ) as confined:
            process = start_job(confined, job.cwd, _STDERR)
            try:
                ending = _wait_for_end(process, mailbox, output)
            finally:
                status = kill_tree(process)
            blocked = confined.blocked()
    finally:
        reason_if_empty = folder.why_nothing_was_recorded()
        has_recorded = folder.finish(status, interrupted=ending.was_stopped)

    failure = ending.failure
    if failure and not ending.was_stopped and options.protected and not options.network:
        failure += " (it ran without a network, which --network allows)"
    if not has_recorded:
        raise TraceError(f"nothing was recorded: {failure or reason_if_empty}")
    caveats = list(confined.caveats)
    if blocked:
        caveats.append(f"The sandbox blocked {some_of(blocked, 5)}, outside the job.")
    return FirstSteps(open_run(output), failure, caveats)


def _wait_for_end(process: "subprocess.Popen[bytes]", mailbox: Mailbox, run: Path) -> _Ending:
    """Wait until the ranks have halted or are stuck, or the command has ended."""
    checker = LiveChecker(lambda: open_run(run), CheckConfig(select=[_HANG_RULE]))
    deadline = math.inf
    while (status := process.poll()) is None:
        halted = [HaltReport(**each) for each in mailbox.read_all(MailTopic.HALTED)]
        if halted:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if len(halted) >= halted[0].world_size or time.monotonic() > deadline:
                if any(each.has_made_its_steps for each in halted):
                    return _Ending(was_stopped=True)
                return _Ending(True, f"no step ended in {MAX_BACKWARDS_IN_A_STEP} backward passes")
        elif _is_stuck(checker):
            return _Ending(True, "the ranks were stuck")
        time.sleep(_POLL_SECONDS)
    return _Ending(False, f"the command ended with status {status}" if status else None)


def _is_stuck(checker: LiveChecker) -> bool:
    latest = checker.check_if_due()
    return latest is not None and bool(latest.verdict.alarms)
