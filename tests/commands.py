"""Runs `trace` and training scripts as a user would: in processes of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
BIN = Path(sys.executable).parent
TRACE = BIN / "trace"
TIMEOUT_SECONDS = 600


def environment(**extra):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
    return inherited | {"PATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | extra


def run(*words, cwd, **variables):
    return subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def trace(*words, cwd, **variables):
    return run(TRACE, *words, cwd=cwd, **variables)


def ask(*words, cwd):
    """A command's JSON answer, which must be strict."""
    done = trace(*words, "--format", "json", cwd=cwd)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout, parse_constant=lambda name: 1 / 0)


def python_on(ranks):
    """The command that starts a script without the recorder."""
    if ranks == 1:
        return [sys.executable]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]


def evidence(stdout):
    """What a corpus script measured about itself."""
    return re.findall(r"evidence: (\S+)", stdout)[-1]


def hit_gloo_exit_race(status, stderr):
    """gloo sometimes aborts while Python shuts down, with or without a recorder.

    Such a job is run once more, and must then end well: an abort that the recorder causes repeats.
    """
    return status != 0 and "terminate called without an active exception" in stderr


def despite_gloo_exit_race(start_job):
    """Return the outcome of `start_job()`, which must be able to run twice."""
    done = start_job()
    if hit_gloo_exit_race(done.returncode, done.stderr):
        done = start_job()
    return done
