"""Runs capsules as `run_capsule` does, but forks for each, so that torch is imported once.

It reads a line of JSON with the arguments, and answers with a line.
"""

import json
import os
import signal
import sys
from pathlib import Path

import h5py  # noqa: F401

from ranktrace._replay.capsule import child, running, summing_up  # noqa: F401
from ranktrace._replay.capsule.confining import confine
from ranktrace._replay.capsule.typed import to_plain
from ranktrace._tracer.format.errors import TraceError

LONGEST_SECONDS = 120  # the child's own limit counts CPU time, and so would miss a blocked read


def fork(request, output):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        signal.alarm(LONGEST_SECONDS)
        confine()
        child.serve(json.dumps(to_plain(request)))
        os._exit(0)
    finally:
        os._exit(1)


for line in sys.stdin:
    path, *options = json.loads(line)
    try:
        answer = {"result": to_plain(running.supervise(fork, Path(path), *options))}
    except TraceError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
