"""Starts a job's command in the sandbox, and kills it with all its processes."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from ranktrace._replay.attempt.nodes import NodeCommand
from ranktrace._replay.planning.plan import ReplayOptions
from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.wrapping import ConfinedCommand, SandboxUnavailable
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch import variables


class ExposureError(TraceError):
    """The sandbox cannot block signals or connections on this machine. Nothing has run yet."""

    def __init__(self, exposure: str) -> None:
        super().__init__(f"not replayed. {exposure} To accept that, pass yes=True")
        self.exposure = exposure


@contextlib.contextmanager
def sandboxed(
    job: NodeCommand,
    options: ReplayOptions,
    *,
    writable: Sequence[Path],
    shared: Path,
    aliases: Sequence[str],
    hidden: Sequence[str] = (),
    originals: Mapping[str, str] | None = None,
    replaced: Mapping[str, bytes] | None = None,
    caches: Path | None = None,
) -> Iterator[ConfinedCommand]:
    """Wrap the command, unless the options say otherwise. `confine` explains the keywords."""
    if not options.protected:
        yield ConfinedCommand(job.command, job.environment, "none", ())
        return
    may_start_ranks_outside = options.network or options.launcher
    if may_start_ranks_outside:
        shared.mkdir()
    try:
        with confine(
            job.command,
            cwd=Path(job.cwd),
            env=job.environment,
            writable=writable,
            network=options.network,
            hidden=hidden,
            originals=originals,
            replaced=replaced,
            aliases=aliases,
            shared=shared if may_start_ranks_outside else None,
            caches=caches,
        ) as confined:
            if confined.exposure and not (options.network or options.accepts_exposure):
                raise ExposureError(confined.exposure)
            yield confined
    except SandboxUnavailable as reason:
        raise TraceError(
            f"your files cannot be protected: {reason}. With --unprotected the script runs "
            "anyway, and its writes are real"
        ) from None


def start_job(confined: ConfinedCommand, cwd: str, log: int) -> "subprocess.Popen[bytes]":
    """Start the command in a session of its own, with all its output going to `log`."""
    try:
        return subprocess.Popen(
            confined.command,
            cwd=cwd,
            env=variables.passed_on_by_mpirun(confined.env),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        raise TraceError(f"cannot start {confined.command[0]}: {error.strerror}") from error


def kill_tree(process: "subprocess.Popen[bytes]") -> int:
    """Kill the command and all its descendants, and return its exit status.

    All are suspended first, so that no rank sees a peer die and records that.
    """
    tree: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            tree = [root, *root.children(recursive=True)]
    for send_signal in (psutil.Process.suspend, psutil.Process.kill):
        for member in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                send_signal(member)
    return process.wait()
