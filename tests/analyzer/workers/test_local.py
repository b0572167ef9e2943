"""Local worker processes: their order of results, their errors, and how they end."""

import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ranktrace._analyzer.trace.resource_limits import ResourceBudget, enforce_budget
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem import trust
from tests.analyzer.diff.sampling.many_ranks import RANKS, ManyRanks
from tests.analyzer.workers import work
from tests.commands import ROOT, run

CALLER = """
import sys
from pathlib import Path
from ranktrace._analyzer.workers.executor import Executor
from tests.analyzer.workers import work
with Executor(2) as executor:
    list(executor.map({}, label="reading ranks", seconds=0))
"""


def mapped(executor, function, items, seconds=0):
    return executor.map(function, items, label="working", seconds=seconds)


def pids(executor, seconds=0):
    return {pid for _, pid in mapped(executor, work.pid_after, [0] * 4, seconds)}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_come_in_order_from_workers_that_stay_until_the_end():
    delays = [0.3, 0, 0.1, *[0] * 20]
    with Executor(2) as executor:
        results = list(mapped(executor, work.pid_after, delays))
        workers = {pid for _, pid in results}
        assert ([delay for delay, _ in results], len(workers)) == (delays, 2)
        assert pids(executor) == workers
    assert all(map(is_gone, workers))


def test_small_work_and_one_core_start_no_process():
    cores = os.sched_getaffinity(0)
    with Executor() as executor:
        assert pids(executor, seconds=0.5) == {os.getpid()}
        os.sched_setaffinity(0, [min(cores)])
        try:
            assert pids(executor, seconds=100) == {os.getpid()}
        finally:
            os.sched_setaffinity(0, cores)
        assert (pids(executor, seconds=100) == {os.getpid()}) == (len(cores) == 1)


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_error_comes_at_its_turn_and_spoils_no_later_work(jobs):
    with Executor(jobs) as executor:
        results = mapped(executor, work.refuse_two, range(20))
        assert [next(results), next(results)] == [0, 1]
        with pytest.raises(TraceError, match=r"^two is damaged$"):
            next(results)
        assert list(mapped(executor, work.refuse_two, [5, 4, 3])) == [5, 4, 3]


@pytest.mark.parametrize(
    ("function", "item", "message"),
    [
        (signal.raise_signal, signal.SIGKILL, "a worker was killed, as when memory runs out"),
        (os._exit, 3, r"a worker died \(exit status 3\)"),
    ],
)
def test_a_worker_that_dies(function, item, message):
    with Executor(2) as executor, pytest.raises(TraceError, match=message):
        list(mapped(executor, function, [item] * 2))


def test_workers_keep_to_their_callers_limits(monkeypatch):
    monkeypatch.delenv(trust.VARIABLE, raising=False)
    with (
        Executor(2) as executor,
        enforce_budget(ResourceBudget(seconds=1)),
        pytest.raises(TraceError, match="reading took over 1 s of CPU time"),
    ):
        list(mapped(executor, work.compute_for, [10] * 2))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_end_with_their_caller(tmp_path, ending):
    script = CALLER.format("work.sign_in_and_wait, [Path(sys.argv[1])] * 2")
    command = [sys.executable, "-c", script, tmp_path]
    options = {"cwd": ROOT, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as caller:
        try:
            eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        finally:
            os.killpg(caller.pid, ending)  # as a terminal does
        try:
            eventually(lambda: all(is_gone(int(each.name)) for each in tmp_path.iterdir()))
            caller.wait(30)
        finally:
            caller.kill()
        assert caller.stderr.read().count(b"Traceback") == (ending == signal.SIGINT)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal(is_terminal):
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    command = [sys.executable, "-c", CALLER.format("work.pid_after, [1] * 4")]
    subprocess.run(command, cwd=ROOT, stderr=writer, env=os.environ | {"TERM": "xterm"}, check=True)
    os.write(writer, b".")
    shown = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)
    assert (b"reading ranks" in shown, shown == b".") == (is_terminal, not is_terminal)


def test_a_program_that_owns_our_names_and_has_no_main_guard(make_run, tmp_path):
    path = make_run(ManyRanks("by hand", {"weight": (6, [9])}), RANKS).path
    for name in ("analyzer", "tracer", "replay"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "program.py").write_text(
        "import sys, analyzer, ranktrace\n"
        "print('begun')\n"
        "print(ranktrace.diff(sys.argv[1], jobs=2).first.step, analyzer.MINE)\n"
    )
    done = run(sys.executable, "program.py", path, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("begun\n6 True\n", "")


def test_jobs_and_scheduler_exclude_each_other(cli):
    done = cli("diff", "--jobs", 2, "--scheduler", "tcp://127.0.0.1:1")
    assert (done.status, "does not go with --scheduler" in done.err) == (2, True)
