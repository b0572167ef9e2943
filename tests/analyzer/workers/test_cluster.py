"""`--scheduler`, against a real `dask scheduler` and real workers, all on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from ranktrace._analyzer.workers import cluster as cluster_module
from tests.analyzer.diff.sampling.many_ranks import RANKS, ManyRanks
from tests.commands import ROOT, environment, trace
from tests.fabricate import fabricate

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
IMPATIENT = {"DASK_RANKTRACE__TIMEOUT": "1"}


class Cluster(ExitStack):
    def __init__(self, folder):
        import distributed

        super().__init__()
        self.folder, self.workers, file = folder, {}, folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        options = {"scheduler_file": str(file), "timeout": 120, "set_as_default": False}
        self.client = distributed.Client(**options)
        self.address = self.client.scheduler.address

    def add_worker(self, **variables):
        known = set(self.client.nthreads())
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", self.folder]
        process = self._start("worker", self.address, *options, **variables)
        while not (new := set(self.client.nthreads()) - known):
            assert process.poll() is None
            time.sleep(0.1)
        self.workers[new.pop()] = process

    def kill(self, address):
        self.workers.pop(address).kill()

    def _start(self, *words, **variables):
        command = [sys.executable, "-m", "dask", *words, *ON_LOOPBACK]
        options = {"cwd": self.folder, "env": environment(**variables)}
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def __exit__(self, *details):
        self.client.close()
        super().__exit__(*details)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its replicas are undeclared and no majority agrees, so that every kind of task is needed."""
    program = ManyRanks("by hand", {"gradient": (6, range(RANKS // 2))})
    return fabricate(tmp_path_factory.mktemp("many_ranks"), program, RANKS).path


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def refusal(*words, cwd, **variables):
    done = trace(*words, cwd=cwd, **variables)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def after_each_result(monkeypatch, act):
    original = cluster_module.result_of
    monkeypatch.setattr(cluster_module, "result_of", lambda each: (act(), original(each))[1])


def test_answers_equal_the_local_ones_even_if_a_worker_is_killed(cluster, run, cli, monkeypatch):
    (cluster.folder / "analyzer.py").write_text("raise ImportError('this is not ours')")
    cluster.add_worker()
    cluster.add_worker()
    monkeypatch.chdir(run.parent)  # the workers are elsewhere
    commands = [(name, run.name, "--format", "json") for name in ("diff", "check")]
    local = [cli(*words, "--jobs", 1) for words in commands]
    assert json.loads(local[0].out)["first"]["blame"] == list(range(RANKS // 2))
    assert json.loads(local[1].out)["findings"]
    assert [cli(*words, "--jobs", 2) for words in commands] == local
    assert [cli(*words, "--scheduler", cluster.address) for words in commands] == local

    def kill_a_busy_worker():
        work = cluster.client.processing(), cluster.client.has_what()
        busy = [address for address in cluster.workers if any(each[address] for each in work)]
        if len(cluster.workers) == 2 and busy:
            cluster.kill(busy[0])

    after_each_result(monkeypatch, kill_a_busy_worker)
    for words, expected in zip(commands, local, strict=True):
        if len(cluster.workers) < 2:
            cluster.add_worker()
        assert cli(*words, "--scheduler", cluster.address) == expected
        assert len(cluster.workers) == 1


@pytest.mark.matrix
def test_a_cluster_that_cannot_do_the_work(cluster, run, tmp_path, cli, monkeypatch):
    scheduler = ("--scheduler", cluster.address)
    assert "has no workers" in refusal("diff", run, *scheduler, cwd=tmp_path, **IMPATIENT)

    other = tmp_path / "other" / "ranktrace"
    skipped = shutil.ignore_patterns("__pycache__", "fingerprint", "assets")
    shutil.copytree(ROOT / "ranktrace", other, ignore=skipped)
    (other / "_analyzer" / "newer.py").write_text("IS_NEWER = True")
    cluster.add_worker(PYTHONPATH=str(tmp_path / "other"))
    assert "has ranktrace" in refusal("diff", run, *scheduler, cwd=tmp_path)

    cluster.kill(*cluster.workers)
    cluster.add_worker()
    # Like a node's own disk, this path leads somewhere else for each process.
    own = f"/proc/self/cwd/{run.name}"
    assert f"cannot see {own}/rank0.h5" in refusal("diff", own, *scheduler, cwd=run.parent)

    after_each_result(monkeypatch, lambda: (cluster.scheduler.kill(), cluster.scheduler.wait()))
    done = cli("diff", run, *scheduler)
    assert (done.status, done.err) == (2, f"trace: lost the Dask scheduler at {cluster.address}\n")


def test_nothing_at_the_address(run):
    with socket.create_server(("127.0.0.1", 0)) as held:
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
    message = refusal("diff", run, "--scheduler", address, cwd=run, **IMPATIENT)
    assert message == f"trace: no Dask scheduler answers at {address}\n"


@pytest.mark.parametrize("address", ["", "pigeon://127.0.0.1:1", "tcp://127.0.0.1:port"])
def test_what_is_no_address(run, cli, address):
    done = cli("diff", run, "--scheduler", address)
    assert (done.status, done.err.count("\n"), "address" in done.err) == (2, 1, True)


def test_without_dask(run, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert cli("diff", run).status == 1
    done = cli("diff", run, "--scheduler", "tcp://127.0.0.1:1")
    assert (done.status, "pip install 'ranktrace[dask]'" in done.err) == (2, True)
