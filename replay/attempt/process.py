"""Runs the recorded command again, records it, and ends it once every rank has reported."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from ranktrace._analyzer.words import some_of
from ranktrace._replay.agent import inputs
from ranktrace._replay.attempt.nodes import (
    Node,
    as_one,
    as_recorded,
    hosts_of,
    list_founders,
    nodes_of,
)
from ranktrace._replay.mailbox import FOLDER_VARIABLE, Mailbox
from ranktrace._replay.planning import redacted
from ranktrace._replay.planning.leftovers import period_of
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import launch_alone, lone_rank
from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.wrapping import ConfinedCommand, SandboxUnavailable
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder

_POLL_SECONDS = 0.05
_LEAST_PATIENCE_SECONDS = 120
_OUTPUT_LINES = 12


class ExposureError(TraceError):
    """The sandbox cannot keep the script from the outside here, and nothing has run yet."""

    def __init__(self, exposure: str) -> None:
        super().__init__(f"not replayed. {exposure} To accept that, pass yes=True")
        self.exposure = exposure


@dataclass(frozen=True)
class Ending:
    caveats: tuple[str, ...]
    shortfall: str | None  # why some rank did not get far enough
    last_output: list[str]
    seconds: float
    blocked: Sequence[str] = ()  # the signals and connections that the sandbox stopped


class Manner(NamedTuple):
    settings: RecordingSettings  # of the recorder
    hidden: Sequence[str]
    is_alone: bool
    is_patient: bool  # someone sits at the debugger
    lists_inputs: bool


def run_again(
    plan: ReplayPlan,
    output: Path,
    mailbox: Mailbox,
    progress: Callable[[int], None],
    manner: Manner,
) -> Ending:
    """Record into `output`. `progress` is told the step of the slowest rank."""
    began, status = time.monotonic(), -signal.SIGKILL.value
    reveal = partial(redacted.with_secrets, plan)
    nodes = [_lone_node(plan, reveal)] if manner.is_alone else nodes_of(plan, os.environ, reveal)
    recordings = [_recording(plan, node, manner.settings, output) for node in nodes]
    ours = {variables.AGENT: "ranktrace._replay.agent.boot", FOLDER_VARIABLE: str(mailbox.folder)}
    ours[variables.RECORDED_ORIGINS] = list_founders(plan, mailbox.folder)
    if manner.lists_inputs:
        ours[variables.INPUTS] = inputs.__name__
        ours["TORCH_COMPILE_DISABLE"] = "1"  # compiled code reads variables without running Python
    whole = as_one(
        [
            node._replace(environment=recording.inject_into(node.environment) | ours)
            for node, recording in zip(nodes, recordings, strict=True)
        ]
    )
    writable = [mailbox.folder, *(recording.folder for recording in recordings)]
    guard = output.with_name("guard")
    try:
        with tempfile.TemporaryFile() as log:
            with _confined(plan, whole, writable, manner.hidden, guard) as confined:
                process = _start(confined, whole.cwd, log.fileno())
                try:
                    patience = float("inf") if manner.is_patient else _patience(plan)
                    shortfall = _watch(process, plan, mailbox, recordings, progress, patience)
                finally:
                    status = _kill_tree(process)
                blocked = confined.blocked()
            log.seek(max(log.seek(0, os.SEEK_END) - 16384, 0))
            said = log.read().decode(errors="replace")
    finally:
        for recording in reversed(recordings):  # the first one made the folder
            recording.finish(status, interrupted=status == -signal.SIGKILL)
    secrets = Secrets(redacted.secrets_for(plan, plan.launch))
    for node in nodes:
        secrets.learn(node.command, node.environment)
    caveats = [*confined.caveats, *redacted.notes_on_missing_parts(plan)]
    if blocked:
        caveats.append(f"The sandbox blocked {some_of(blocked, 5)}, outside the replay.")
    return Ending(
        tuple(caveats),
        shortfall and secrets.hide(shortfall),
        secrets.hide(said).splitlines()[-_OUTPUT_LINES:],
        time.monotonic() - began,
        blocked,
    )


def _lone_node(plan: ReplayPlan, reveal: Callable[[Launch], Launch]) -> Node:
    rank = lone_rank(plan)
    launch = launch_alone(rank)
    assert launch is not None
    return as_recorded(launch, os.environ, reveal)._replace(launch=rank.launch or launch)


def _recording(
    plan: ReplayPlan, node: Node, settings: RecordingSettings, output: Path
) -> LaunchFolder:
    was = node.launch
    launch = new_launch(was.command, was.environment, settings, f"replay-{plan.launch.id}")
    period = list(period_of(plan.run))
    return LaunchFolder(
        output, replace(launch, entropy=was.entropy, cwd=was.cwd, replayed_period=period)
    )


@contextlib.contextmanager
def _confined(
    plan: ReplayPlan, node: Node, writable: list[Path], hidden: Sequence[str], guard: Path
) -> Iterator[ConfinedCommand]:
    options = plan.options
    if not options.protected:
        yield ConfinedCommand(node.command, node.environment, "none", ())
        return
    if may_escape := bool(options.network or options.launcher):
        guard.mkdir()
    try:
        with confine(
            node.command,
            cwd=Path(node.cwd),
            env=node.environment,
            writable=writable,
            network=options.network,
            hidden=hidden,
            replaced=redacted.sources_to_run(plan),
            aliases=hosts_of(plan.run),
            shared=guard if may_escape else None,
        ) as confined:
            if confined.exposure and not (options.network or options.accepts_exposure):
                raise ExposureError(confined.exposure)
            yield confined
    except SandboxUnavailable as reason:
        raise TraceError(
            f"your files cannot be protected: {reason}. With --unprotected the script runs "
            "anyway, and writes whatever it wrote the first time"
        ) from None


def _start(confined: ConfinedCommand, cwd: str, log: int) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            confined.command,
            cwd=cwd,
            env=confined.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        raise TraceError(f"cannot start {confined.command[0]}: {error.strerror}") from error


def _watch(
    process: "subprocess.Popen[bytes]",
    plan: ReplayPlan,
    mailbox: Mailbox,
    recordings: list[LaunchFolder],
    progress: Callable[[int], None],
    patience: float,
) -> str | None:
    last_sign, deadline = (0, 0), time.monotonic() + patience
    while True:
        status = process.poll()
        reports = {rank: mailbox.read("report", rank) for rank in plan.run.ranks}
        if shortfalls := [r["shortfall"] for r in reports.values() if r and r["shortfall"]]:
            return str(shortfalls[0])
        if all(reports[rank] for rank in plan.last_calls):
            return None
        if status is not None:
            return f"the command ended with status {status}"
        step = min(mailbox.read("progress", rank) or 0 for rank in plan.last_calls)
        if (sign := (step, _last_write(recordings[0]))) != last_sign:
            last_sign, deadline = sign, time.monotonic() + patience
            for recording in recordings:
                recording.heartbeat()
            progress(step)
        elif time.monotonic() > deadline:
            return f"nothing happened for {patience:.0f} s"
        time.sleep(_POLL_SECONDS)


def _patience(plan: ReplayPlan) -> float:
    """Several times the longest silence of the recording, start-up included."""
    silences = [0.0]
    for rank in plan.run.ranks.values():
        times = [event.start_ns / 1e9 for event in rank.events if event.step <= plan.step]
        silences += [after - before for before, after in pairwise([plan.launch.started, *times])]
    return max(_LEAST_PATIENCE_SECONDS, 5 * max(silences))


def _last_write(recording: LaunchFolder) -> int:
    folders = layout.segment_folders(recording.run)
    return max((path.stat().st_mtime_ns for f in folders for path in f.glob("*.h5")), default=0)


def _kill_tree(process: "subprocess.Popen[bytes]") -> int:
    """All are stopped first, so that none sees a peer die and records that."""
    victims: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            victims = [root, *root.children(recursive=True)]
    for signal_each in (psutil.Process.suspend, psutil.Process.kill):
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                signal_each(victim)
    return process.wait()
