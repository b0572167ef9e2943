"""Runs a capsule in a process of its own, so that no file can crash or hang the caller."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ranktrace._location import SEARCH_PATH_ENTRY
from ranktrace._replay.capsule.request import Request
from ranktrace._replay.capsule.result import CapsuleResult
from ranktrace._replay.capsule.typed import from_plain, to_plain
from ranktrace._tracer.format.capsule_file import is_capsule
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch import variables

__all__ = ["CapsuleResult", "is_capsule", "run_capsule"]

PATIENCE = 30.0  # CPU seconds for one op, besides those that its tensors' sizes earn

# The child imports this very copy of ranktrace, which need not be installed.
_PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
import ranktrace
del sys.path[0]
from ranktrace._replay.capsule.confining import confine
confine()
from ranktrace._replay.capsule.child import serve
serve(sys.argv[2])
"""


def run_capsule(path: Path, *, device: str | None = None, precision: bool = False) -> CapsuleResult:
    """Raises TraceError if the file is no valid capsule, or cannot be run here."""
    return supervise(_spawn, path, device, precision, PATIENCE)


def supervise(
    start: Callable[[Request, IO[bytes]], int],
    path: Path,
    device: str | None,
    precision: bool,
    patience: float,
) -> CapsuleResult:
    """`start` has a process serve the request and print to that file, and returns its status."""
    if not path.is_file():
        raise TraceError(f"there is no file {path}")
    scratch = tempfile.TemporaryFile
    with scratch() as progress, scratch() as answer, scratch() as output:
        request = Request(
            str(path), device, precision, patience, progress.fileno(), answer.fileno()
        )
        status = start(request, output)
        doing, text, said = (_text_of(file) for file in (progress, answer, output))
    if status or not text:
        raise TraceError(f"{path} cannot be run: {_cause(status, doing or 'starting', said)}")
    if "error" in (plain := json.loads(text)):
        raise TraceError(plain["error"])
    return from_plain(CapsuleResult, plain["result"], "result")


def _spawn(request: Request, output: IO[bytes]) -> int:
    environment = variables.without_bootstrap(os.environ) | {"HDF5_PLUGIN_PRELOAD": "::"}
    return subprocess.run(
        [
            sys.executable,
            "-P",
            "-c",
            _PROGRAM,
            str(SEARCH_PATH_ENTRY),
            json.dumps(to_plain(request)),
        ],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=(request.progress, request.answer),
    ).returncode


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def _cause(status: int, doing: str, said: str) -> str:
    if status == -signal.SIGPROF:
        return f"{doing} took far longer than its size explains, and was stopped"
    if status == -signal.SIGKILL:
        return f"it was killed during {doing}, perhaps for lack of memory"
    if status < 0:
        return f"{doing} crashed with {signal.Signals(-status).name}; it may be damaged or crafted"
    return f"{doing} failed: {said.rpartition(chr(10))[2][:300] or f'exit status {status}'}"
