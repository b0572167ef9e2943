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
    """The command may write to its subfolder `shared` under any method."""
    scratch = Path(tempfile.mkdtemp(prefix="ranktrace-")).resolve()
    (scratch / "shared").mkdir()
    return scratch


def discard(scratch: Path) -> None:
    _kill_stragglers(scratch)
    _remove(scratch)


def _kill_stragglers(scratch: Path) -> None:
    """An orphan has left the command's process tree, but would keep its mounts alive."""
    mark = os.fsencode(f"{OWNER_VARIABLE}={scratch}")
    deadline = time.monotonic() + _KILL_SECONDS
    while (pids := list(_processes_with(mark))) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _processes_with(mark: bytes) -> Iterator[int]:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # gone, or somebody else's
            if mark in (process / "environ").read_bytes().split(b"\0"):
                yield int(process.name)


def _remove(scratch: Path) -> None:
    # Overlayfs leaves folders of mode 000, and so may the command.
    for parent, folders, _ in os.walk(scratch):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(scratch)
