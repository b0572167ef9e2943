"""Starts the recorded command in the sandbox, records it, and kills it once its ranks report."""

import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import IO

from ranktrace._analyzer.words import some_of
from ranktrace._replay.agent import inputs
from ranktrace._replay.attempt.nodes import (
    combine_commands,
    hosts_of,
    node_commands,
    single_rank_command,
)
from ranktrace._replay.attempt.sandboxed_job import kill_tree, sandboxed, start_job
from ranktrace._replay.mailbox import FOLDER_VARIABLE, Mailbox, MailTopic
from ranktrace._replay.planning.leftovers import run_period
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.redacted import notes_on_missing_parts, secrets_for, sources_to_run
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder

_AGENT_MODULE = "ranktrace._replay.agent.boot"  # by name, since it imports torch
_POLL_SECONDS = 0.05
# A poll looks at every rank's files, which a shared file system answers slowly for a large job.
_PAUSE_PER_POLL_SECOND = 4
_MOST_PAUSE_SECONDS = 10
# A replay counts as hung after a silence of several times the recording's longest one. The minimum
# allows for a cold start on a busy machine.
_TIMEOUT_FACTOR = 5
_MIN_TIMEOUT_SECONDS = 120
# How much of the end of the command's output is read, and how much of that is shown.
_OUTPUT_BYTES = 16384
_OUTPUT_LINES = 12


@dataclass(frozen=True)
class CommandOptions:
    """What differs between the attempts of one plan, as far as starting the command goes."""

    settings: RecordingSettings
    hidden: Sequence[str]  # the paths that the sandbox hides
    is_alone: bool  # start one rank without its peers
    is_debugged: bool  # someone sits at the debugger, so there is no timeout
    lists_inputs: bool  # run `agent/inputs.py`
    runs_experiments: bool  # they write nothing to the trace for as long as many steps take
    # Files that the agents must see as they are, such as checkpoints, by their aliases.
    originals: Mapping[str, str] | None = None


@dataclass(frozen=True)
class CommandOutcome:
    """How the command ended. Secrets are already hidden in its texts."""

    caveats: Sequence[str]  # notes for the result
    shortfall: str | None  # why some rank did not get far enough
    last_output: list[str]
    seconds: float
    blocked: Sequence[str] = ()  # the signals and connections that the sandbox stopped


def run_command(
    plan: ReplayPlan,
    output: Path,
    mailbox: Mailbox,
    on_progress: Callable[[int], None],
    options: CommandOptions,
) -> CommandOutcome:
    """Record the command into the run `output`. `on_progress` is told the slowest rank's step."""
    began = time.monotonic()
    nodes = [single_rank_command(plan)] if options.is_alone else node_commands(plan)
    folders = [_launch_folder(plan, node.launch, options.settings, output) for node in nodes]
    agent_variables = _agent_variables(plan, mailbox, options)
    injected = []
    for node, folder in zip(nodes, folders, strict=True):
        environment = folder.inject_into(node.environment) | agent_variables
        injected.append(node._replace(environment=environment))
    job = combine_commands(injected)
    writable = [mailbox.folder, *(each.folder for each in folders)]
    shared = output.with_name("guard")
    timeout = math.inf if options.is_debugged else _timeout_seconds(plan)
    if options.runs_experiments:
        timeout *= _TIMEOUT_FACTOR

    status = -signal.SIGKILL.value
    try:
        with tempfile.TemporaryFile() as log:
            with sandboxed(
                job,
                plan.options,
                writable=writable,
                shared=shared,
                aliases=hosts_of(plan.run),
                hidden=options.hidden,
                originals=options.originals,
                replaced=sources_to_run(plan),
                caches=output.parents[1] / "caches",  # for all attempts
            ) as confined:
                process = start_job(confined, job.cwd, log.fileno())
                try:
                    shortfall = _wait(process, plan, mailbox, folders, on_progress, timeout)
                finally:
                    status = kill_tree(process)
                blocked = confined.blocked()
            printed = _read_tail(log)
    finally:
        for folder in reversed(folders):  # the first one made the run's folder
            folder.finish(status, interrupted=status == -signal.SIGKILL)

    secrets = Secrets(secrets_for(plan, plan.launch))
    for node in nodes:
        secrets.learn(node.command, node.environment)
    caveats = [*confined.caveats, *notes_on_missing_parts(plan)]
    if blocked:
        caveats.append(f"The sandbox blocked {some_of(blocked, 5)}, outside the replay.")
    return CommandOutcome(
        caveats=caveats,
        shortfall=secrets.hide(shortfall) if shortfall else None,
        last_output=secrets.hide(printed).splitlines()[-_OUTPUT_LINES:],
        seconds=time.monotonic() - began,
        blocked=blocked,
    )


def _launch_folder(
    plan: ReplayPlan, recorded: Launch, settings: RecordingSettings, output: Path
) -> LaunchFolder:
    """Prepare to record one node again. The recorded entropy gives it the same seeds."""
    job_id = f"replay-{plan.launch.id}"
    launch = replace(
        new_launch(recorded.command, recorded.environment, settings, job_id),
        entropy=recorded.entropy,
        cwd=recorded.cwd,
        replayed_period=list(run_period(plan.run)),
    )
    return LaunchFolder(output, launch)


def _agent_variables(plan: ReplayPlan, mailbox: Mailbox, options: CommandOptions) -> dict[str, str]:
    """Return the environment variables that make the injected recorder start the agent."""
    result = {
        variables.AGENT: _AGENT_MODULE,
        FOLDER_VARIABLE: str(mailbox.folder),
        variables.RECORDED_ORIGINS: str(_write_process_origins(plan, mailbox.folder)),
    }
    if options.lists_inputs:
        result[variables.INPUTS] = inputs.__name__
        result["TORCH_COMPILE_DISABLE"] = (
            "1"  # compiled code reads variables without running Python
        )
    return result


def _write_process_origins(plan: ReplayPlan, folder: Path) -> Path:
    """Write the file from which each rank gets the seeds that its recorded process had."""
    origins = [rank.process.get("founder") for rank in plan.run.ranks.values()]
    listing = {"founders": list(filter(None, origins)), "by_name": bool(plan.options.launcher)}
    path = folder / "founders.json"
    path.write_text(json.dumps(listing))
    return path


def _wait(
    process: "subprocess.Popen[bytes]",
    plan: ReplayPlan,
    mailbox: Mailbox,
    folders: list[LaunchFolder],
    on_progress: Callable[[int], None],
    timeout: float,
) -> str | None:
    """Wait until all verified ranks have reported. Return the reason if they never will."""
    last_activity = (0, 0)
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        status = process.poll()  # first, so that no report can arrive unread before the exit
        reports = {rank: mailbox.read(MailTopic.REPORT, rank) for rank in plan.run.ranks}
        for report in reports.values():
            if report and report["shortfall"]:
                return str(report["shortfall"])
        if all(reports[rank] for rank in plan.last_calls):
            return None
        if status is not None:
            return f"the command ended with status {status}"
        step = min(mailbox.read(MailTopic.PROGRESS, rank) or 0 for rank in plan.last_calls)
        activity = (step, _last_write_ns(folders[0].run))
        if activity != last_activity:
            last_activity = activity
            deadline = time.monotonic() + timeout
            for folder in folders:
                folder.heartbeat()
            on_progress(step)
        elif time.monotonic() > deadline:
            return f"nothing happened for {timeout:.0f} s"
        busy_seconds = time.monotonic() - began
        time.sleep(
            max(_POLL_SECONDS, min(_PAUSE_PER_POLL_SECOND * busy_seconds, _MOST_PAUSE_SECONDS))
        )


def _timeout_seconds(plan: ReplayPlan) -> float:
    longest_silence = 0.0  # start-up included
    for rank in plan.run.ranks.values():
        times = [event.start_ns / 1e9 for event in rank.events if event.step <= plan.step]
        for before, after in pairwise([plan.launch.started, *times]):
            longest_silence = max(longest_silence, after - before)
    return max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * longest_silence)


def _last_write_ns(run: Path) -> int:
    """Return when any rank last wrote to its trace."""
    latest = 0
    for folder in run_folder.segment_folders(run):
        for segment in folder.glob("*.h5"):
            latest = max(latest, segment.stat().st_mtime_ns)
    return latest


def _read_tail(log: IO[bytes]) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(size - _OUTPUT_BYTES, 0))
    return log.read().decode(errors="replace")
