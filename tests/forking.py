"""Runs programs in real processes, which are forked from one that has imported torch already.

That import takes longer than most programs here. Whatever tests a launcher, or how the recorder
gets into a fresh interpreter, must not use this.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from tests.commands import ROOT, TIMEOUT_SECONDS, environment

# Not from this file, whose frame would count as the user's.
_START = """
import runpy, tests.forking
script, recording = tests.forking.serve()
with recording:
    runpy.run_path(script, run_name="__main__")
"""


class Forker:
    def __init__(self, prelude=""):
        """`prelude` is code that runs once before any fork, to import more than torch."""
        self._server = subprocess.Popen(
            [sys.executable, "-c", prelude + _START],
            cwd=ROOT,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, *words, cwd, ranks=1, record_into=None, experiments=None):
        """As `python WORDS` would, under torchrun if there are several ranks.

        With `record_into`, the whole script runs inside `ranktrace.record()` of that folder. If
        `experiments` holds options of `experimenting`, it runs inside that.
        """
        words = [str(word) for word in words]
        variables = [environment(**each) for each in _places(ranks)]
        with tempfile.TemporaryDirectory() as scratch:
            outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
            recording = [record_into, experiments]
            request = [words, str(cwd), variables, [str(path) for path in outputs], recording]
            print(json.dumps(request), file=self._server.stdin, flush=True)
            status = int(self._server.stdout.readline())
            return subprocess.CompletedProcess(words, status, *(p.read_text() for p in outputs))

    def close(self):
        self._server.communicate()


def _places(ranks):
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job = meeting | {"TORCHELASTIC_RUN_ID": uuid.uuid4().hex}
    job |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    return [job | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)]


def serve():
    """Returns in each child, with the script that it is to run and the context for that."""
    for name in ("torch", "torch._dynamo"):
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        words, cwd, variables, outputs, recording = json.loads(line)
        children = set()
        for own in variables:
            if not (pid := os.fork()):
                _become_a_rank(cwd, own, outputs)
                sys.argv, sys.orig_argv = words, [sys.executable, *words]
                sys.path[0] = os.path.dirname(words[0])
                return words[0], _recording(*recording)
            children.add(pid)
        print(_wait_for(children), flush=True)
    os._exit(0)


def _recording(folder, experiments):
    if folder is None:
        return contextlib.nullcontext()
    if experiments is not None:
        from tests.experimenting import experimenting

        return experimenting(folder, **experiments)
    import ranktrace

    return ranktrace.record(folder)


def _wait_for(children):
    """The first failure ends the others."""
    failure = 0
    while children:
        pid, status = os.wait()
        children.remove(pid)
        failure = failure or os.waitstatus_to_exitcode(status)
        for other in children if failure else ():
            os.kill(other, signal.SIGTERM)
    return failure


def _become_a_rank(cwd, variables, outputs):
    import numpy
    import torch

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.alarm(TIMEOUT_SECONDS)
    numpy.random.seed()  # fresh processes would not share their generators' states
    torch.default_generator.seed()
