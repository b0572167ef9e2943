"""Runs a pickled task on a worker, and carries its result or its exception back as bytes.

Local workers and those of a cluster both call `perform`, and the caller calls `result_of`.
"""

import pickle
import traceback
from typing import Any

from ranktrace._tracer.format.errors import TraceError


def perform(task: bytes) -> bytes:
    """Call a pickled function on its pickled argument, and return the pickled outcome."""
    try:
        function, item = pickle.loads(task)
        return pickle.dumps((function(item), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return _pickled_failure(error)


def result_of(outcome: bytes) -> Any:
    """Return the result in what `perform` returned, or raise the task's exception."""
    result, error = pickle.loads(outcome)
    if error is not None:
        raise error
    return result


def _pickled_failure(error: Exception) -> bytes:
    # Pickling loses the traceback, which any error but a message for the user needs.
    if not isinstance(error, TraceError):
        error.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    try:
        outcome = pickle.dumps((None, error))
        pickle.loads(outcome)  # some exceptions can be pickled, and not unpickled
    except Exception:
        return pickle.dumps((None, RuntimeError("".join(traceback.format_exception(error)))))
    return outcome
