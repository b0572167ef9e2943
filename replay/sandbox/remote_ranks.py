"""Confines ranks that start outside the sandbox, such as those that a launcher starts over ssh.

Every Python of a replay first runs a guard script. If that finds the process unconfined, it
restarts it under Landlock, or exits where that is impossible. The guard, the sandbox's plan and the
redirected writes are in one folder that all nodes share.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ranktrace._replay.sandbox import environment
from ranktrace._replay.sandbox.launcher.plan import GUARD_VARIABLE, SandboxPlan
from ranktrace._replay.sandbox.scratch import discard, new_scratch
from ranktrace._replay.sandbox.wrapping import SandboxUnavailable, under_landlock

# A process is confined if it cannot write to this file, or if it reads MARKER_INSIDE from it:
# the overlay replaces the file's content with that.
MARKER_FILE = "marker"
MARKER_INSIDE = b"inside"
SHADOW = "shadow"  # the folder of redirected writes
_PLAN = "plan.json"
_RUNNING = "running"  # a folder with one file for each confined process
_REFUSAL = "refusal"  # holds the reason why some process could not be confined
_REFUSED_STATUS = 125
_POLL_SECONDS = 0.1
_EXIT_WAIT_SECONDS = 15

# The guard script. A confined process imports nothing here, so that it starts as it did when it
# was recorded.
_GUARD = """\
import errno, posix
try:
    with open({marker!r}, "r+b", opener=posix.open) as marker:
        is_confined = marker.read() == {inside!r}
except OSError as error:
    if error.errno not in (errno.EACCES, errno.EROFS):
        raise
    is_confined = True
if not is_confined:
    from ranktrace._replay.sandbox.remote_ranks import confine_self
    confine_self({folder!r})
"""


@contextmanager
def guarding(folder: Path, plan: SandboxPlan) -> Iterator[dict[str, str]]:
    """Write the guard script into `folder`, and yield the variable that points to it.

    Leaving the context ends the processes that the guard confined, and raises SandboxUnavailable if
    it had to refuse one.
    """
    marker = folder / MARKER_FILE
    guard = folder / "guard.py"
    (folder / _RUNNING).mkdir()
    marker.touch()
    plan.save(str(folder / _PLAN))
    text = _GUARD.format(marker=str(marker), inside=MARKER_INSIDE, folder=str(folder))
    guard.write_text(text, "utf-8")
    try:
        yield {GUARD_VARIABLE: str(guard)}
    finally:
        marker.unlink()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while any((folder / _RUNNING).iterdir()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    if (folder / _REFUSAL).exists():
        raise SandboxUnavailable((folder / _REFUSAL).read_text())


def confine_self(shared: str) -> NoReturn:
    """Start this Python again under Landlock and a supervisor."""
    folder = Path(shared)
    scratch = new_scratch()
    plan = replace(SandboxPlan.load(str(folder / _PLAN)), cwd=os.getcwd(), scratch=str(scratch))
    env = {**os.environ, **environment.for_any_method(scratch, plan.network)}
    try:
        confined = under_landlock(plan, [sys.executable, *sys.orig_argv[1:]], env, folder / SHADOW)
        if confined.exposure and not plan.network:  # nobody can be asked here
            raise SandboxUnavailable("no way to close the network, which --network leaves open")
    except SandboxUnavailable as reason:
        discard(scratch)
        refusal = f"{os.uname().nodename} has {reason}"
        (folder / _REFUSAL).write_text(refusal)
        print(f"trace: files cannot be protected: {refusal}", file=sys.stderr, flush=True)
        os._exit(_REFUSED_STATUS)
    _start_cleanup_process(folder, scratch)
    os.execve(confined.command[0], confined.command, confined.env)


def _start_cleanup_process(folder: Path, scratch: Path) -> None:
    """Start a daemon that kills this rank's processes once the marker file is gone.

    Killing a launcher such as ssh does not end what it has started on another node.
    """
    running_file = folder / _RUNNING / f"{os.uname().nodename}-{scratch.name}"
    running_file.touch()
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # or the launcher would wait for its pipes
            with suppress(OSError):
                while MARKER_FILE in os.listdir(folder):
                    time.sleep(_POLL_SECONDS)
            with suppress(OSError):
                discard(scratch)
            running_file.unlink()
    finally:
        os._exit(0)
