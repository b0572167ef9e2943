"""Runs metadata.py in a subprocess, since libhdf5 can crash or spin on a crafted file.

One subprocess serves all files. It is started at the first request, and again after it has died.
Requests and answers are lines of JSON on its stdin and stdout.
"""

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

from ranktrace._tracer.format.filesystem.trust import is_plain
from ranktrace._tracer.format.hdf5 import metadata
from ranktrace._tracer.format.hdf5.metadata import FileMetadata

_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}  # "::" means no plugins


class _MetadataProcess:
    """The subprocess, and the pipes to it."""

    def __init__(self) -> None:
        self.is_new = True  # it has yet to say that it is ready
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
        """Return the answer, or nothing if the process has died. Raise if it could not start."""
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
        """Send a request without waiting for its answer."""
        self.pending = request
        requests = self._process.stdin
        assert requests is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(f"{request}\n".encode())
            requests.flush()

    def stop(self) -> int:
        """End the process, and return its exit status."""
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        return self._process.wait()


_process: _MetadataProcess | None = None
_lock = threading.RLock()
_next_requests: dict[str, str] = {}  # the request that is expected after each
_uses_subprocess = True
_own_folders: set[str] = set()  # each with a slash at its end


def locate(path: Path, names: list[str] | None) -> FileMetadata:
    """Run `metadata.locate` in the subprocess, or in this process if none can be started."""
    if _uses_subprocess and not is_own_file(path):
        with _lock, contextlib.suppress(OSError):
            return _ask_subprocess(_request(path, names))
    return metadata.locate(os.path.abspath(path), names)


def skip_below(folder: str | Path) -> None:
    """Declare a folder to be this training process's own, which must start no other process.

    The files below it are trusted, and are opened in this process.
    """
    _own_folders.add(os.path.join(os.path.abspath(folder), ""))


def stop_skipping_below(folder: str | Path) -> None:
    """Undo `skip_below`: whatever is put in the folder later may come from anywhere."""
    _own_folders.discard(os.path.join(os.path.abspath(folder), ""))


def is_own_file(path: Path) -> bool:
    """Return whether a path lies below a folder that was given to `skip_below`."""
    return bool(_own_folders) and os.path.abspath(path).startswith(tuple(_own_folders))


@contextlib.contextmanager
def prefetching(paths: Iterable[Path], names: list[str]) -> Iterator[None]:
    """Let the subprocess work on each of these files while the caller is busy with the last."""
    with _lock:
        requests = [_request(path, names) for path in paths if is_plain(path)]
        _next_requests.update(pairwise(requests))
        try:
            yield
        finally:
            _next_requests.clear()
            if _process and _process.pending:  # its answer would be out of date
                _stop_subprocess()


def start_early() -> None:
    """Start the subprocess now, so that it imports h5py while the caller imports other things."""
    with _lock, contextlib.suppress(OSError):
        _running_subprocess()


@contextlib.contextmanager
def in_this_process() -> Iterator[None]:
    """Do without the subprocess, for a command that reads only what it has just recorded."""
    global _uses_subprocess
    before = _uses_subprocess
    _uses_subprocess = False
    try:
        yield
    finally:
        _uses_subprocess = before


def _request(path: Path, names: list[str] | None) -> str:
    return json.dumps([os.path.abspath(path), names])


def _ask_subprocess(request: str) -> FileMetadata:
    if _process and _process.pending not in (None, request):  # it is working on another file
        _stop_subprocess()
    while True:
        process = _running_subprocess()
        was_new = process.is_new
        try:
            answer = process.ask(request)
            if answer:
                if request in _next_requests:
                    process.send(_next_requests[request])
                found: FileMetadata = json.loads(answer)
                return found
        except BaseException:
            _stop_subprocess()
            raise
        if _stop_subprocess() == -signal.SIGPROF:
            return {"refusal": f"libhdf5 took over {metadata.SECONDS_FOR_A_FILE} s to open it"}
        if was_new:
            return {"refusal": "libhdf5 crashed on it"}
        # Something other than this file may have ended an old process, so a new one tries again.


def _running_subprocess() -> _MetadataProcess:
    global _process
    if _process is None:
        _process = _MetadataProcess()
    return _process


@atexit.register
def _stop_subprocess() -> int | None:
    global _process
    process = _process
    _process = None
    return process.stop() if process else None


def _forget_the_parents_subprocess() -> None:
    global _process, _lock
    _process = None
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_the_parents_subprocess)
