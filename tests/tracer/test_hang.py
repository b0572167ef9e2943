"""A real hang: the trace can be read while it lasts, and after everything is killed."""

import shutil
import subprocess
import time

import psutil
import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError
from tests.commands import TRACE, ask, environment, trace
from tests.corpus.cases import Case


def has_stalled(path):
    try:
        ranks = open_run(path).ranks.values()
    except TraceError:
        return False
    return len(ranks) == 2 and all(rank.of_kind("stall") for rank in ranks)


@pytest.mark.matrix
def test_the_watchdog_says_where_every_thread_stands(tmp_path):
    case = Case.named("uneven_batches_hang")
    shutil.copy(case.path, tmp_path / "train.py")
    command = [TRACE, "record", "-o", "run", "-n", "2", "train.py"]
    process = psutil.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 300
        while not has_stalled(tmp_path / "run"):
            assert time.monotonic() < deadline
            time.sleep(1)
        assert ask("show", "run", cwd=tmp_path)["status"] == "running"
    finally:
        victims = [process, *process.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for victim in victims:
                act(victim)
        psutil.wait_procs(victims, timeout=30)  # a rank counts as running until it is gone

    run = open_run(tmp_path / "run")
    assert (run.status, run.step_count) == ("killed", 4)
    stall = run.rank(0).of_kind("stall")[0]
    assert stall.stack[0].line in case.culprits
    (main,) = (thread for thread in stall.details["threads"] if thread["name"] == "MainThread")
    assert "backward" in [function for _, _, function in main["frames"]]
    assert run_folder.last_notes(run.rank(0).file)["alive"] > run.rank(0).process["started"] + 25
    assert "inside all_reduce, stalled" in trace("show", "run", cwd=tmp_path).stdout
    assert ask("replay", "run", "--step", 4, cwd=tmp_path)["exact"]
