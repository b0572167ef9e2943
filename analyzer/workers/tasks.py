"""Runs a pickled task on a worker, and carries its result or its exception back as bytes."""

import pickle
import traceback
from typing import Any

from ranktrace._tracer.format.errors import TraceError


def perform(task: bytes) -> bytes:
    """`task` is a pickled function and its argument."""
    try:
        function, item = pickle.loads(task)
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
    result, error = pickle.loads(outcome)
    if error is not None:
        raise error
    return result
