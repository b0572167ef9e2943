"""Processes that start outside the sandbox, as on other nodes, confine themselves or refuse.

They share one folder with the process that made the sandbox. It holds the script that each
Python runs first, the plan, the redirected writes, and a mark for each confined process.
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

WITNESS, INSIDE = "witness", b"inside"  # an overlay replaces that file's content
SHADOW = "shadow"
_PLAN, _RUNNING, _REFUSAL = "plan.json", "running", "refusal"
_REFUSED = 125
_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 15

# A confined process imports nothing here, and so starts as it did when it was recorded.
_GUARD = """\
import errno, posix
try:
    with open({witness!r}, "r+b", opener=posix.open) as witness:
        is_confined = witness.read() == {inside!r}
except OSError as error:
    if not (is_confined := error.errno in (errno.EACCES, errno.EROFS)):
        raise
if not is_confined:
    from ranktrace._replay.sandbox.remote_ranks import confine_self
    confine_self({folder!r})
"""


@contextmanager
def guarding(folder: Path, plan: SandboxPlan) -> Iterator[dict[str, str]]:
    """Yield the variables that name the guard. Leaving ends the processes that it confined."""
    witness, guard = folder / WITNESS, folder / "guard.py"
    (folder / _RUNNING).mkdir()
    witness.touch()
    plan.save(str(folder / _PLAN))
    text = _GUARD.format(witness=str(witness), inside=INSIDE, folder=str(folder))
    guard.write_text(text, "utf-8")
    try:
        yield {GUARD_VARIABLE: str(guard)}
    finally:
        witness.unlink()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any((folder / _RUNNING).iterdir()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    if (folder / _REFUSAL).exists():
        raise SandboxUnavailable((folder / _REFUSAL).read_text())


def confine_self(shared: str) -> NoReturn:
    """Start this Python again under Landlock and a supervisor."""
    folder, scratch = Path(shared), new_scratch()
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
        os._exit(_REFUSED)
    _leave_a_watcher(folder, scratch)
    os.execve(confined.command[0], confined.command, confined.env)


def _leave_a_watcher(folder: Path, scratch: Path) -> None:
    """Killing a launcher such as ssh does not end what it has started."""
    mark = folder / _RUNNING / f"{os.uname().nodename}-{scratch.name}"
    mark.touch()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # or the launcher would wait for its pipes
            with suppress(OSError):
                while WITNESS in os.listdir(folder):
                    time.sleep(_POLL_SECONDS)
            with suppress(OSError):
                discard(scratch)
            mark.unlink()
    finally:
        os._exit(0)
