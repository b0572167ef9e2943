"""Runs locating.py in a process of its own, since libhdf5 can crash or spin on a crafted file."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from ranktrace._tracer.format.filesystem.trust import is_plain
from ranktrace._tracer.format.hdf5 import metadata

_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}  # "::" means no plugins


class _Scout:
    def __init__(self) -> None:
        self.is_new = True
        self.pending: str | None = None  # the request that it has, and has not answered
        self._process = subprocess.Popen(
            [sys.executable, "-I", metadata.__file__, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the caller, and it ends with its input
        )

    def ask(self, request: str) -> bytes:
        """Empty if it has died. An OSError if it could not even start."""
        answers = self._process.stdout
        assert answers is not None
        if self.is_new and not answers.readline():
            raise ChildProcessError
        self.is_new = False
        if self.pending is None:
            self.send(request)
        answer: bytes = answers.readline()
        self.pending = None
        return answer if answer.endswith(b"\n") else b""

    def send(self, request: str) -> None:
        requests, self.pending = self._process.stdin, request
        assert requests is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(f"{request}\n".encode())
            requests.flush()

    def end(self) -> int:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        return self._process.wait()


_scout: _Scout | None = None
_lock = threading.RLock()
_following: dict[str, str] = {}  # the request that is expected after each
_is_needed = True
_own_folders: set[str] = set()


def locate(path: Path, names: list[str] | None) -> dict[str, Any]:
    """As `locating.locate`, which it falls back on where no process can be started."""
    if _is_needed and not os.path.abspath(path).startswith(tuple(_own_folders)):
        with _lock, contextlib.suppress(OSError):
            return _asked(_request(path, names))
    return metadata.locate(os.path.abspath(path), names)


@contextlib.contextmanager
def prefetching(paths: Iterable[Path], names: list[str]) -> Iterator[None]:
    """Meanwhile it looks at each of these files while the caller is busy with the one before."""
    with _lock:
        _following.update(pairwise(_request(path, names) for path in filter(is_plain, paths)))
        try:
            yield
        finally:
            _following.clear()
            if _scout and _scout.pending:  # its answer would be out of date
                _dismiss()


def start_early() -> None:
    """So that it starts while the caller is still importing."""
    global _scout
    with _lock, contextlib.suppress(OSError):
        _scout = _scout or _Scout()


def skip_below(folder: str | Path) -> None:
    """Open the files below `folder` in this process: a training process must start no other."""
    _own_folders.add(os.path.join(os.path.abspath(folder), ""))


@contextlib.contextmanager
def in_this_process() -> Iterator[None]:
    """For a command that reads what it has just recorded."""
    global _is_needed
    before, _is_needed = _is_needed, False
    try:
        yield
    finally:
        _is_needed = before


def _request(path: Path, names: list[str] | None) -> str:
    return json.dumps([os.path.abspath(path), names])


def _asked(request: str) -> dict[str, Any]:
    global _scout
    if _scout and _scout.pending not in (None, request):
        _dismiss()
    while True:
        _scout = _scout or _Scout()
        was_new = _scout.is_new  # else something other than this file may have ended it
        try:
            if answer := _scout.ask(request):
                if request in _following:
                    _scout.send(_following[request])
                return dict(json.loads(answer))
        except BaseException:
            _dismiss()
            raise
        if _dismiss() == -signal.SIGPROF:
            return {"refusal": f"libhdf5 took over {metadata.SECONDS_FOR_A_FILE} s to open it"}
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
