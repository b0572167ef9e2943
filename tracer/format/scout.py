"""Runs locating.py in a process of its own, since libhdf5 can crash or spin on a crafted file."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import locating

_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}  # "::" means no plugins


class _Scout:
    def __init__(self) -> None:
        self.is_new = True
        self._process = subprocess.Popen(
            [sys.executable, "-I", locating.__file__, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the caller, and it ends with its input
        )

    def ask(self, request: str) -> bytes:
        """Empty if it has died. An OSError if it could not even start."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        if self.is_new and not answers.readline():
            raise ChildProcessError
        self.is_new = False
        with contextlib.suppress(BrokenPipeError):
            requests.write(f"{request}\n".encode())
            requests.flush()
        answer: bytes = answers.readline()
        return answer if answer.endswith(b"\n") else b""

    def end(self) -> int:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        return self._process.wait()


_scout: _Scout | None = None
_lock = threading.RLock()
# The copy inside training starts no process, and reads only what its own job wrote or replays.
_is_needed = not __name__.startswith("_ranktrace.")


def locate(path: Path, names: list[str] | None) -> dict[str, Any]:
    """As `locating.locate`, which it falls back on where no process can be started."""
    request = os.path.abspath(path), names
    if _is_needed:
        with _lock, contextlib.suppress(OSError):
            return _asked(json.dumps(request))
    return locating.locate(*request)


def send_ahead() -> None:
    """So that it starts while the caller is still importing."""
    global _scout
    with _lock, contextlib.suppress(OSError):
        _scout = _scout or _Scout()


@contextlib.contextmanager
def not_needed() -> Iterator[None]:
    """For a command that reads what it has just recorded."""
    global _is_needed
    before, _is_needed = _is_needed, False
    try:
        yield
    finally:
        _is_needed = before


def _asked(request: str) -> dict[str, Any]:
    global _scout
    while True:
        _scout = _scout or _Scout()
        was_new = _scout.is_new  # else something other than this file may have ended it
        try:
            if answer := _scout.ask(request):
                return dict(json.loads(answer))
        except BaseException:
            _dismiss()
            raise
        if _dismiss() == -signal.SIGPROF:
            return {"refusal": f"libhdf5 took over {locating.SECONDS_FOR_A_FILE} s to open it"}
        if was_new:
            return {"refusal": "libhdf5 crashed on it"}


@atexit.register
def _dismiss() -> int | None:
    global _scout
    scout, _scout = _scout, None
    return scout.end() if scout else None


def _forget() -> None:
    global _scout, _lock
    _scout, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget)
