"""Runs of several nodes, other launchers, and later attempts. No script here sets a seed."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ask, environment, python_on, trace
from tests.conftest import once
from tests.replay.test_replay import contents
from tests.tracer.launch.test_launchers import record, two_agents

DAEMON = PROGRAMS / "node_daemon.py"

pytestmark = pytest.mark.matrix


def refusing(*syscalls):
    """Arguments with which Python runs the next ones, as in a container that blocks calls."""
    code = (
        "import os, sys; sys.path.append(sys.argv[1]); from seccomp import refuse; "
        f"list(map(refuse, {syscalls!r})); "
        "os.execv(sys.executable, [sys.executable, *sys.argv[2:]])"
    )
    return ["-c", code, Path(__file__).parent / "sandbox/programs"]


@pytest.fixture(scope="module")
def two_nodes(shared_folder):
    def work(folder):
        logs = "open('log.txt', 'a').write('started')\n"
        (folder / "ranks.py").write_text(logs + (PROGRAMS / "ranks.py").read_text())
        return two_agents(folder, ["run", "run"])[0]

    return once(shared_folder / "two-nodes", work).folder


@contextlib.contextmanager
def daemon(*wrapper):
    command = [sys.executable, *wrapper, DAEMON, "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as server:
        try:
            launcher = [sys.executable, DAEMON, "launch", server.stdout.readline().strip()]
            yield [*launcher, "ranks.py"], psutil.Process(server.pid)
        finally:
            server.kill()


def test_two_nodes_replay_on_this_machine(two_nodes, tmp_path):
    result = ask("replay", "run", "--step", 1, "-o", tmp_path / "again", cwd=two_nodes)
    assert (result["exact"], result["ranks"]) == (True, [0, 1])
    assert len(open_run(tmp_path / "again").launches) == 2


def test_another_launcher_starts_all_ranks_on_one_node(two_nodes):
    done = trace("replay", "run", "--step", 1, "--", *python_on(2), "ranks.py", cwd=two_nodes)
    assert "Step 1 replayed exactly on ranks 0-1." in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("refused", ["unshare", "landlock"])
def test_ranks_outside_the_sandbox_protect_the_files_and_are_ended(two_nodes, refused):
    before = contents(two_nodes)
    with daemon(*refusing(refused)) as (launcher, server):
        done = trace("replay", "run", "--step", 1, "--network", "--", *launcher, cwd=two_nodes)
        assert "Step 1 replayed exactly on ranks 0-1." in done.stdout, done.stdout + done.stderr
        assert {child.status() for child in server.children()} <= {psutil.STATUS_ZOMBIE}
    assert contents(two_nodes) == before
    assert not list(two_nodes.glob(".ranktrace-*"))


def test_ranks_that_cannot_protect_the_files_refuse(two_nodes):
    before = contents(two_nodes)
    with daemon(*refusing("landlock", "unshare")) as (launcher, _):
        done = trace("replay", "run", "--step", 1, "--network", "--", *launcher, cwd=two_nodes)
    assert done.returncode == 2
    assert "has no Landlock" in done.stderr
    assert contents(two_nodes) == before


def test_a_launcher_that_does_not_exist_is_named(two_nodes):
    done = trace("replay", "run", "--step", 1, "--", "no-such-launcher", "x.py", cwd=two_nodes)
    assert done.returncode == 2
    assert "the command 'no-such-launcher' was not found" in done.stderr


def test_a_later_attempt_resumes_from_what_the_earlier_one_left(tmp_path):
    shutil.copy(PROGRAMS / "resumes.py", tmp_path)
    record(
        tmp_path, "sh", "-c", "test -e checkpoints || STOP=2 python resumes.py; python resumes.py"
    )
    assert open_run(tmp_path / "run").attempt == 1
    result = ask("replay", "run", "--step", 1, cwd=tmp_path)
    assert result["exact"], result


def test_the_attempt_after_an_elastic_restart_replays(tmp_path):
    shutil.copy(PROGRAMS / "ranks.py", tmp_path)
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    record(tmp_path, "torchrun", *meeting, *options, "ranks.py", "fail-once")
    assert ask("replay", "run", "--step", 1, "--attempt", 1, cwd=tmp_path)["exact"]
