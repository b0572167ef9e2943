"""A task and its outcome as bytes, which either end reads under its own names for our packages.

The Python API loads them below `ranktrace._offline`, and so does a cluster's worker.
"""

import io
import pickle
import traceback
from pathlib import Path
from typing import Any

from tracer.format.errors import TraceError

PACKAGES = ("tracer", "analyzer", "replay")
HOME = Path(__file__).parents[2]  # where they lie
PREFIX = __name__.removesuffix("analyzer.executor.tasks")

_API_PREFIX = "ranktrace._offline."


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        plain = module.removeprefix(_API_PREFIX)
        is_ours = plain.partition(".")[0] in PACKAGES
        return super().find_class(PREFIX + plain if is_ours else module, name)


def perform(task: bytes) -> bytes:
    """`task` is a pickled function and its argument."""
    try:
        function, item = _Unpickler(io.BytesIO(task)).load()
        return pickle.dumps((function(item), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return failure(error)


def failure(error: Exception) -> bytes:
    if not isinstance(error, TraceError):
        error.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    try:
        outcome = pickle.dumps((None, error))
        pickle.loads(outcome)
    except Exception:
        return pickle.dumps((None, RuntimeError("".join(traceback.format_exception(error)))))
    return outcome


def result_of(outcome: bytes) -> Any:
    result, error = _Unpickler(io.BytesIO(outcome)).load()
    if error is not None:
        raise error
    return result
