"""Confines ranks that start outside the sandbox, such as those that a launcher starts over ssh.

Every Python of a replay first runs a guard script. If that finds the process unconfined, it
restarts it in a sandbox of its own, or exits where that is impossible. The guard, the sandbox's
plan and the redirected writes are in one folder that all nodes share.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ranktrace._replay.sandbox import compiler_caches, environment, services
from ranktrace._replay.sandbox.launcher.plan import GUARD_VARIABLE, Method, SandboxPlan
from ranktrace._replay.sandbox.launcher.supervisor import FORWARDED_SIGNALS, exit_like_child
from ranktrace._replay.sandbox.scratch import discard, new_scratch
from ranktrace._replay.sandbox.wrapping import ConfinedCommand, SandboxUnavailable, wrap

# A process is confined if it cannot write to this file, or if it reads MARKER_INSIDE from it:
# the overlay replaces the file's content with that.
MARKER_FILE = "marker"
MARKER_INSIDE = b"inside"
SHADOW = "shadow"  # the folder of redirected writes
REFUSED_STATUS = 125
_PLAN = "plan.json"
_LOCAL_CHANGES = "local-changes.json"
_RUNNING = "running"  # a folder with one file for each confined process
_REFUSAL = "refusal"  # holds the reason why some process could not be confined
_POLL_SECONDS = 0.1
_MARKER_POLL_SECONDS = 0.5  # longer, as every rank of a large job asks the shared file system
_EXIT_WAIT_SECONDS = 15
_METHODS: tuple[Method, ...] = ("landlock", "read-only")
# An overlay for each rank is slow to set up, so only a shell gets one: its writes fail without.
_METHODS_FOR_A_SHELL: tuple[Method, ...] = ("overlay", *_METHODS)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")
_SHEBANG_BYTES = 256  # as many as Linux reads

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


def note_local_changes(
    folder: Path, caches: Path, outside: Mapping[str, str], inside: Mapping[str, str]
) -> None:
    """Note the variables that this machine's sandbox has set, for other nodes to take back.

    A launcher passes them on, but they name folders that only this machine has.
    """
    changes = {}
    for name, value in inside.items():
        if outside.get(name) != value:
            changes[name] = [outside.get(name), value]
    (folder / _LOCAL_CHANGES).write_text(json.dumps({"caches": str(caches), "variables": changes}))


def confine_self(shared: str) -> NoReturn:
    """Start this Python again, in a sandbox."""
    run_confined(shared, [sys.executable, *sys.orig_argv[1:]])


def run_confined(shared: str, command: Sequence[str]) -> NoReturn:
    """Run a command in a sandbox of its own until it or the replay ends, and then exit."""
    folder = Path(shared)
    scratch = new_scratch()
    running_file = folder / _RUNNING / f"{os.uname().nodename}-{scratch.name}"
    try:
        running_file.touch()
        status = _run_while_replay_lasts(_confine(folder, scratch, command), folder)
    except SandboxUnavailable as reason:
        refusal = f"{os.uname().nodename} has {reason}"
        (folder / _REFUSAL).write_text(refusal)
        print(f"trace: files cannot be protected: {refusal}", file=sys.stderr, flush=True)
        status = REFUSED_STATUS
    finally:
        discard(scratch)
        running_file.unlink(missing_ok=True)
    exit_like_child(status)


def _confine(folder: Path, scratch: Path, command: Sequence[str]) -> ConfinedCommand:
    local_changes = json.loads((folder / _LOCAL_CHANGES).read_text())
    env = dict(os.environ)
    for name, (outside, inside) in local_changes["variables"].items():
        if env.get(name) == inside:
            del env[name]
            if outside is not None:
                env[name] = outside

    plan = SandboxPlan.load(str(folder / _PLAN))
    plan = replace(plan, cwd=os.getcwd(), scratch=str(scratch), has_peers_outside=True)
    plan = services.added_to(plan, env)
    env |= compiler_caches.mirror(env, plan.cwd, Path(local_changes["caches"]))
    env |= environment.for_any_method(scratch, plan.network)
    methods = _METHODS_FOR_A_SHELL if _is_shell(command[0]) else _METHODS
    confined = wrap(methods, plan, command, env, folder / SHADOW)
    if confined.exposure and not plan.network:  # nobody can be asked here
        raise SandboxUnavailable("no way to close the network, which --network leaves open")
    return confined


def _is_shell(program: str) -> bool:
    """Return whether a program is a shell, or a script for one."""
    words = [program]
    with suppress(OSError), open(shutil.which(program) or program, "rb") as file:
        first_line = file.readline(_SHEBANG_BYTES)
        if first_line.startswith(b"#!"):
            words = os.fsdecode(first_line[2:]).split()
    return any(os.path.basename(word) in _SHELLS for word in words)


def _run_while_replay_lasts(confined: ConfinedCommand, folder: Path) -> int:
    """Return the command's status, or 0 as soon as the marker file is gone.

    Killing a launcher such as ssh does not end what it has started on another node. This process
    stays the command's parent, since Slurm kills whatever outlives a task.
    """
    # The descriptors stay open for the launcher's own channels, such as PMI_FD.
    process = subprocess.Popen(confined.command, env=confined.env, close_fds=False)
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda received, _frame: process.send_signal(received))
    with suppress(OSError):
        while MARKER_FILE in os.listdir(folder):  # NFS answers a listing anew, but caches a stat
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_MARKER_POLL_SECONDS)
    process.kill()
    process.wait()
    return 0
