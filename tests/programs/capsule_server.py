"""Runs capsules as `run_capsule` does, but forks for each, so that torch is imported once.

It reads a line of JSON with the arguments, and answers with a line.
"""

import json
import os
import signal
import sys
from pathlib import Path

import h5py  # noqa: F401

from ranktrace._replay.capsule.run import child, interpreter, supervisor  # noqa: F401
from ranktrace._replay.capsule.run.landlock import confine_this_process
from ranktrace._replay.capsule.run.messages import CapsuleAnswer, encode_message
from ranktrace._tracer.format.errors import TraceError

LONGEST_SECONDS = 120  # the child's own limit counts CPU time, and so would miss a blocked read


def fork(request, output):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        signal.alarm(LONGEST_SECONDS)
        confine_this_process()
        child.serve(encode_message(request))
        os._exit(0)
    finally:
        os._exit(1)


for line in sys.stdin:
    path, *options = json.loads(line)
    try:
        answer = CapsuleAnswer(result=supervisor.supervise(fork, Path(path), *options))
    except TraceError as error:
        answer = CapsuleAnswer(error=str(error))
    print(encode_message(answer), flush=True)
