"""The process that opens and runs a capsule. If it crashes, `running.py` says where."""

import json
import os
from pathlib import Path
from typing import Any

from ranktrace._replay.capsule.index import Index, Op, views_of
from ranktrace._replay.capsule.request import Request
from ranktrace._replay.capsule.result import CapsuleResult
from ranktrace._replay.capsule.run import limits
from ranktrace._replay.capsule.run.validate import read_index
from ranktrace._replay.capsule.typed import Malformed, from_plain, to_plain
from ranktrace._tracer.format.capsule_file import DamagedCapsule, open_capsule
from ranktrace._tracer.format.errors import TraceError

_PROGRESS_BYTES = 200
_LOADING_TORCH_SECONDS = 600


def serve(text: str) -> None:
    request = from_plain(Request, json.loads(text), "request")
    path = Path(request.path)
    answer: dict[str, Any]
    try:
        answer = {"result": to_plain(_run(request, path))}
    except TraceError as error:
        answer = {"error": str(error)}
    except (Malformed, RecursionError) as error:
        answer = {"error": str(DamagedCapsule(path, str(error)))}
    except Exception as error:  # torch's own, for shapes that fit no op or memory that runs out
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}".rstrip(": ")
        doing = os.pread(request.progress, _PROGRESS_BYTES, 0).decode().strip()
        answer = {"error": f"{path} cannot be run: {doing} ended in {cause}"}
    limits.limit_time(request.patience)
    with os.fdopen(request.answer, "w") as file:
        json.dump(answer, file)


def _run(request: Request, path: Path) -> CapsuleResult:
    def begin(doing: str, size: int, patience: float = request.patience) -> None:
        os.pwrite(request.progress, doing.ljust(_PROGRESS_BYTES).encode(), 0)
        limits.limit_time(patience, size, deadline)

    def announce(number: int) -> None:
        entry = index.entries[number]
        name = f" ({entry.name[:100]})" if isinstance(entry, Op) else ""
        begin(f"entry {number}{name}", _bytes_under(index, number))

    limits.forbid_core_dumps()
    size = path.stat().st_size if path.is_file() else 0
    deadline = limits.deadline_for(size)
    begin("reading it", size)
    limits.limit_memory_for_reading(0)
    with open_capsule(path) as file:
        limits.limit_memory_for_reading(file.size("index"))
        index = read_index(file)
        if not any(isinstance(entry, Op) for entry in index.entries):
            raise TraceError(f"{path} holds no op that a capsule can run")
        begin("loading torch", size, _LOADING_TORCH_SECONDS)
        limits.lift_memory_limit()
        from ranktrace._replay.capsule.summing_up import execute

        return execute(file, index, request.device, request.precision, announce)


def _bytes_under(index: Index, number: int) -> int:
    storages = {index.views[view].storage for view in views_of(index.entries[number])}
    return min(sum(index.storages[storage].size for storage in storages), 1 << 40)
