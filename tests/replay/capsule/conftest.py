import json
import subprocess
import sys

import pytest

from replay.capsule.result import CapsuleResult
from replay.capsule.running import PATIENCE
from replay.capsule.typed import from_plain
from tests.commands import PROGRAMS, environment
from tests.replay.capsule.support import ALONE, ON_RANKS
from tracer.format.errors import TraceError


@pytest.fixture(scope="session")
def taped(ran):
    """The capsule of a scenario of tests/programs/taped.py."""

    def capsule(name, rank=0):
        names = next((group for group in (ALONE, ON_RANKS) if name in group), (name,))
        done = ran("taped", *names, ranks=2 if name in ON_RANKS else 1)
        return done.folder / f"{name}{rank or ''}.h5"

    return capsule


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Like `run_capsule`, in a tenth of the time."""
    with subprocess.Popen(
        [sys.executable, PROGRAMS / "capsule_server.py"],
        cwd=tmp_path_factory.mktemp("server"),
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run_capsule(path, *, device=None, precision=False, patience=PATIENCE):
            print(
                json.dumps([str(path), device, precision, patience]), file=server.stdin, flush=True
            )
            answer = json.loads(server.stdout.readline())
            if "error" in answer:
                raise TraceError(answer["error"])
            return from_plain(CapsuleResult, answer["result"], "result")

        yield run_capsule
