"""Runs a capsule. It may come from a stranger, so that happens in a confined child process.

In the `trace` process:

- `supervisor.py`  `run_capsule` starts the child, and reports whatever ends it.
- `messages.py`    What the two processes tell each other; `details.py` is the result's content.

In the child, in this order:

- `landlock.py`     Takes away writing files and opening connections.
- `child.py`        The child's main function, under the time and memory limits of `limits.py`.
- `validate.py`     Reads the index, and refuses one that is malformed.
- `interpreter.py`  Runs the tape's entries, on `memory.py` and `devices.py`, after
                    `kernel_guards.py` has checked their arguments.
- `verify.py`       Compares each result with its fingerprint.
- `find_fault.py`   Finds the op that made a NaN or raised.
- `float64_shadow.py`  Is `--precision`, with `rounding_error.py` and `precision_ranking.py`.
"""
