"""The main function of the process that opens and runs a capsule.

Before each piece of work it notes what it is about to do, and sets a time limit for that. If it
crashes or is stopped, `supervisor.py` can then say where.
"""

import os
from pathlib import Path

from ranktrace._replay.capsule.index import (
    CapsuleIndex,
    MalformedCapsule,
    OpEntry,
    TapeEntry,
    views_of,
)
from ranktrace._replay.capsule.run import limits
from ranktrace._replay.capsule.run.details import CapsuleDetails
from ranktrace._replay.capsule.run.messages import (
    CapsuleAnswer,
    CapsuleRequest,
    decode_message,
    encode_message,
)
from ranktrace._replay.capsule.run.validate import read_capsule_index
from ranktrace._replay.result import ReplayResult
from ranktrace._tracer.format.capsule_file import DamagedCapsule, open_capsule
from ranktrace._tracer.format.errors import TraceError

_PROGRESS_BYTES = 200
_MAX_NAME_LENGTH = 100
_MAX_MESSAGE_LENGTH = 300
# Importing torch may be slow on a cold or remote disk, which is not the capsule's doing.
_LOADING_TORCH_SECONDS = 600
# The storages of a crafted capsule may be declared at any size, and a timer cannot be that long.
_MAX_COUNTED_BYTES = 1 << 40


def serve(request_text: str) -> None:
    """Run the capsule of a `CapsuleRequest`, and write a `CapsuleAnswer`."""
    request = decode_message(request_text, CapsuleRequest)
    path = Path(request.path)
    try:
        answer = CapsuleAnswer(result=_run(request, path))
    except TraceError as error:
        answer = CapsuleAnswer(error=str(error))
    except (MalformedCapsule, RecursionError) as error:
        answer = CapsuleAnswer(error=str(DamagedCapsule(path, str(error))))
    except Exception as error:  # torch's own, for shapes that fit no op or memory that runs out
        first_line = str(error).partition("\n")[0][:_MAX_MESSAGE_LENGTH]
        cause = f"{type(error).__name__}: {first_line}".rstrip(": ")
        activity = os.pread(request.progress_fd, _PROGRESS_BYTES, 0).decode().strip()
        answer = CapsuleAnswer(error=f"{path} cannot be run: {activity} ended in {cause}")
    limits.limit_time(request.seconds_per_op)
    with os.fdopen(request.answer_fd, "w") as file:
        file.write(encode_message(answer))


def _run(request: CapsuleRequest, path: Path) -> ReplayResult[CapsuleDetails]:
    limits.forbid_core_dumps()
    file_size = path.stat().st_size if path.is_file() else 0
    deadline = limits.deadline_for(file_size)

    def begin(activity: str, size: int, seconds: float = request.seconds_per_op) -> None:
        os.pwrite(request.progress_fd, activity.ljust(_PROGRESS_BYTES).encode(), 0)
        limits.limit_time(seconds, size, deadline)

    def begin_entry(number: int) -> None:
        entry = index.entries[number]
        name = f" ({entry.name[:_MAX_NAME_LENGTH]})" if isinstance(entry, OpEntry) else ""
        begin(f"entry {number}{name}", _storage_bytes(index, entry))

    begin("reading it", file_size)
    limits.limit_memory_for_reading(0)
    with open_capsule(path) as file:
        limits.limit_memory_for_reading(file.size("index"))
        index = read_capsule_index(file)
        if not any(isinstance(entry, OpEntry) for entry in index.entries):
            raise TraceError(f"{path} holds no op that a capsule can run")
        begin("loading torch", file_size, _LOADING_TORCH_SECONDS)
        limits.lift_memory_limit()
        from ranktrace._replay.capsule.run.interpreter import run_tape

        return run_tape(file, index, request.device, request.precision, begin_entry)


def _storage_bytes(index: CapsuleIndex, entry: TapeEntry) -> int:
    """Return the size of all storages that an entry uses."""
    storages = {index.views[view].storage for view in views_of(entry)}
    return min(sum(index.storages[storage].size for storage in storages), _MAX_COUNTED_BYTES)
