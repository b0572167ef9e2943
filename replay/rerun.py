"""Runs the recorded command again, records it, and ends it once every rank has got far enough."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import psutil

from tracer.format import folder as layout
from tracer.format.errors import TraceError
from tracer.launch import variables
from tracer.launch.recording import Recording, new_launch

from .agent import stop
from .plan import Plan
from .sandbox import Confined, SandboxUnavailable, confine

_POLL_SECONDS = 0.05
_LEAST_PATIENCE_SECONDS = 120
_OUTPUT_LINES = 12


@dataclass(frozen=True)
class Options:
    network: bool = False
    protected: bool = True


@dataclass(frozen=True)
class Rerun:
    protection: str
    caveats: tuple[str, ...]
    shortfall: str | None  # why some rank did not get far enough
    last_output: list[str]
    seconds: float


def rerun(plan: Plan, output: Path, options: Options, progress: Callable[[int], None]) -> Rerun:
    """Record into `output`. `progress` is told how many updates the slowest rank has made."""
    environment, began = plan.environment(os.environ), time.monotonic()
    settings = replace(plan.launch.settings, snapshot_every=0, keep=[])
    launch = new_launch(plan.launch.command, environment, settings)
    recording = Recording(output, replace(launch, entropy=plan.launch.entropy, cwd=plan.launch.cwd))
    status = -signal.SIGKILL.value
    try:
        with (
            tempfile.TemporaryDirectory(prefix="ranktrace-") as name,
            tempfile.TemporaryFile() as log,
        ):
            folder = Path(name)
            targets = {rank: target._asdict() for rank, target in plan.targets.items()}
            (folder / stop.TARGETS_FILE).write_text(json.dumps(targets))
            environment = recording.inject_into(environment)
            environment |= {variables.AGENT: stop.__file__, stop.FOLDER_VARIABLE: name}
            with _confined(plan, environment, [folder, recording.folder], options) as confined:
                process = _start(confined, plan.launch.cwd, log.fileno())
                try:
                    shortfall = _watch(process, plan, folder, recording, progress)
                finally:
                    status = _kill_tree(process)
            log.seek(max(log.seek(0, os.SEEK_END) - 16384, 0))
            lines = log.read().decode(errors="replace").splitlines()[-_OUTPUT_LINES:]
    finally:
        recording.finish(status, interrupted=status == -signal.SIGKILL)
    return Rerun(confined.method, confined.caveats, shortfall, lines, time.monotonic() - began)


@contextlib.contextmanager
def _confined(
    plan: Plan, environment: dict[str, str], writable: list[Path], options: Options
) -> Iterator[Confined]:
    command, cwd = plan.launch.command, Path(plan.launch.cwd)
    if not options.protected:
        yield Confined(list(command), environment, "none", ())
        return
    try:
        with confine(
            command, cwd=cwd, env=environment, writable=writable, network=options.network
        ) as c:
            yield c
    except SandboxUnavailable as reason:
        raise TraceError(
            f"your files cannot be protected here: {reason}. With --unprotected the script runs "
            "anyway, and writes whatever it wrote the first time"
        ) from None


def _start(confined: Confined, cwd: str, log: int) -> "subprocess.Popen[bytes]":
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
    plan: Plan,
    folder: Path,
    recording: Recording,
    progress: Callable[[int], None],
) -> str | None:
    patience = _patience(plan)
    last_write, deadline = 0, time.monotonic() + patience
    while True:
        status = process.poll()
        if all((folder / f"reached{rank}").exists() for rank in plan.targets):
            return None
        if status is not None:
            return f"the command ended with status {status}"
        written = _last_write(recording)
        if written != last_write:
            last_write, deadline = written, time.monotonic() + patience
            recording.heartbeat()
            progress(min(_updates(folder, rank) for rank in plan.targets))
        elif time.monotonic() > deadline:
            return f"nothing happened for {patience:.0f} s"
        time.sleep(_POLL_SECONDS)


def _patience(plan: Plan) -> float:
    """Several times the longest silence of the recording, start-up included."""
    silences = [0.0]
    for rank in plan.run.ranks.values():
        times = [event.start_ns / 1e9 for event in rank.events if event.step <= plan.step]
        silences += [after - before for before, after in pairwise([plan.launch.started, *times])]
    return max(_LEAST_PATIENCE_SECONDS, 5 * max(silences))


def _last_write(recording: Recording) -> int:
    folders = layout.segment_folders(recording.run)
    return max((path.stat().st_mtime_ns for f in folders for path in f.glob("*.h5")), default=0)


def _updates(folder: Path, rank: int) -> int:
    try:
        return int((folder / f"progress{rank}").read_text())
    except (OSError, ValueError):
        return 0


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
