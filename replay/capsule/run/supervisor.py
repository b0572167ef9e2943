"""Runs a capsule in a child process, so that no file can crash or hang the caller."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from ranktrace._location import IMPORT_THIS_COPY
from ranktrace._replay.capsule.run.details import CapsuleDetails
from ranktrace._replay.capsule.run.messages import (
    CapsuleAnswer,
    CapsuleRequest,
    decode_message,
    encode_message,
)
from ranktrace._replay.result import ReplayResult
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.launch import variables

# An op is stopped after this much CPU time, and more if its tensors are large.
SECONDS_PER_OP = 30.0
_MAX_MESSAGE_LENGTH = 300

# The child imports this very copy of ranktrace, which need not be installed. It confines itself
# before it imports anything that may start a thread.
_CHILD_PROGRAM = f"""{IMPORT_THIS_COPY}
from ranktrace._replay.capsule.run.landlock import confine_this_process
confine_this_process()
from ranktrace._replay.capsule.run.child import serve
serve(sys.argv[1])
"""


def run_capsule(
    path: Path, *, device: str | None = None, precision: bool = False
) -> ReplayResult[CapsuleDetails]:
    """Run a capsule. Raise TraceError if the file is not a valid one, or cannot be run here."""
    return supervise(_run_child, path, device, precision, SECONDS_PER_OP)


def supervise(
    run_child: Callable[[CapsuleRequest, IO[bytes]], int],
    path: Path,
    device: str | None,
    precision: bool,
    seconds_per_op: float,
) -> ReplayResult[CapsuleDetails]:
    """Have a child serve a request, and turn its answer or its death into a result or an error.

    `run_child` is given the request and a file for the child's output, and returns its exit status.
    """
    if not path.is_file():
        raise TraceError(f"there is no file {path}")
    with TemporaryFile() as progress, TemporaryFile() as answer, TemporaryFile() as output:
        request = CapsuleRequest(
            str(path), device, precision, seconds_per_op, progress.fileno(), answer.fileno()
        )
        status = run_child(request, output)
        answer_text = _text_of(answer)
        if status != 0 or not answer_text:
            cause = _describe_death(status, _text_of(progress) or "starting", _text_of(output))
            raise TraceError(f"{path} cannot be run: {cause}")
    return decode_message(answer_text, CapsuleAnswer).require_result()


def _run_child(request: CapsuleRequest, output: IO[bytes]) -> int:
    # This value keeps libhdf5 from loading any plugin that a file asks for.
    environment = variables.without_bootstrap(os.environ) | {"HDF5_PLUGIN_PRELOAD": "::"}
    arguments = [encode_message(request)]
    return subprocess.run(
        [sys.executable, "-P", "-c", _CHILD_PROGRAM, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=(request.progress_fd, request.answer_fd),
    ).returncode


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def _describe_death(status: int, activity: str, output: str) -> str:
    """`activity` is what the child was doing, such as "entry 7 (aten.mm.default)"."""
    if status == -signal.SIGPROF:
        return f"{activity} took far longer than its size explains, and was stopped"
    if status == -signal.SIGKILL:
        return f"it was killed during {activity}, perhaps for lack of memory"
    if status < 0:
        name = signal.Signals(-status).name
        return f"{activity} crashed with {name}; it may be damaged or crafted"
    last_line = output.rpartition("\n")[2][:_MAX_MESSAGE_LENGTH]
    return f"{activity} failed: {last_line or f'exit status {status}'}"
