"""The folder that receives a confined command's writes, and the clean-up after it."""

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Every process of the command inherits this variable, with the scratch folder as its value.
OWNER_VARIABLE = "RANKTRACE_SANDBOX"
_KILL_SECONDS = 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    scratch = new_scratch()
    try:
        yield scratch
    finally:
        discard(scratch)


def new_scratch() -> Path:
    """Make a scratch folder. The command may write to its subfolder `shared` under any method."""
    scratch = Path(tempfile.mkdtemp(prefix="ranktrace-")).resolve()
    (scratch / "shared").mkdir()
    return scratch


def discard(scratch: Path) -> None:
    """Kill what is left of the command, and delete its scratch folder."""
    _kill_remaining_processes(scratch)
    _remove(scratch)


def _kill_remaining_processes(scratch: Path) -> None:
    """Go by the inherited variable: an orphan has left the process tree, but keeps mounts alive."""
    variable = os.fsencode(f"{OWNER_VARIABLE}={scratch}")
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        pids = list(_processes_with(variable))
        if not pids:
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _processes_with(variable: bytes) -> Iterator[int]:
    # Not with psutil, which the Python of a remote rank may lack.
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # gone, or somebody else's
            if variable in (process / "environ").read_bytes().split(b"\0"):
                yield int(process.name)


def _remove(scratch: Path) -> None:
    # Overlayfs leaves folders of mode 000, and so may the command.
    for parent, folders, _ in os.walk(scratch):
        for name in folders:
            folder = Path(parent, name)
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(scratch)
