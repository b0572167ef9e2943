"""The recipes of docs/cluster.md under a real Slurm. Each replay gets other nodes."""

import json
import re
import shutil

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.cluster import LOGIN, NODES, running_cluster, wait_until
from tests.commands import PROGRAMS, ROOT
from tests.replay.test_replay import contents

pytestmark = pytest.mark.matrix

OLD_NODES = ["--nodes=2", "--nodelist=node[1-2]"]
NEW_NODES = ["--nodes=2", "--nodelist=node[3-4]"]
# Slurm itself writes the file of --output. The shell's write must succeed if it has an overlay.
PLAIN_JOB = """#!/bin/sh
export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=29500
task='echo began > task.log || test "$PYTHON_RANKTRACE_SANDBOX" != overlay && python train.py'
trace record -o run -- srun --output tasks.log sh -c "$task"
"""


@pytest.fixture(scope="module")
def slurm():
    with running_cluster("munged", "slurmctld", "slurmd", "srun") as cluster:
        cluster.start_slurm()
        yield cluster


def submit(slurm, folder, script, *options):
    folder.mkdir(exist_ok=True)
    shutil.copy(PROGRAMS / "on_cluster.py", folder / "train.py")
    (folder / "job.sbatch").write_text(script)
    done = slurm.run(
        LOGIN, "sbatch", "--wait", "--output=job.log", *options, "job.sbatch", cwd=folder
    )
    assert done.returncode == 0, done.stderr + (folder / "job.log").read_text()


def replay(slurm, folder, allocation, *options):
    """Replay step 2 in a new allocation, check that it left nothing, and return its own trace."""
    before = contents(folder)
    daemons = {node: set(slurm.processes_on(node)) for node in NODES}
    again = folder.with_name("again")
    words = ["trace", "replay", "--step=2", "--format=json", "-o", again, *options]
    result = json.loads(slurm.output(LOGIN, "salloc", *allocation, *words, cwd=folder))
    assert (result["exact"], result["ranks"]) == (True, [0, 1]), result
    assert contents(folder) == before
    assert not list(folder.rglob(".ranktrace-*"))
    slurm.wait_until_idle()
    for node in NODES:
        left = set(slurm.processes_on(node)) - daemons[node]
        assert not [each for each in left if each.name() != "slurmstepd"]
        assert "ranktrace" not in slurm.output(node, "ls", slurm.folder / "local", cwd="/")
    return open_run(again)


def of_ranks(run, name):
    return [rank.process["environment"].get(name) for rank in run.ranks.values()]


def test_the_manuals_recipe_with_torchrun(slurm, tmp_path):
    manual = (ROOT / "docs" / "cluster.md").read_text()
    script = re.search(r"```\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)[1]
    folder = tmp_path / "project"
    submit(
        slurm, folder, script.replace("-per-node 8", "-per-node 1"), *OLD_NODES, "--gpus-per-node=1"
    )
    (run,) = (folder / "runs").iterdir()

    again = replay(slurm, folder, [*NEW_NODES, "--gpus-per-node=1"], "--network", run)

    assert [rank.process["host"] for rank in again.ranks.values()] == ["node3", "node4"]
    assert of_ranks(again, "SLURM_JOB_ID") != of_ranks(open_run(run), "SLURM_JOB_ID")


@pytest.fixture(scope="module")
def plain_job(slurm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "project"
    submit(slurm, folder, PLAIN_JOB, *OLD_NODES, "--ntasks-per-node=1")
    for name in ("tasks.log", "task.log"):  # as if from before the run, so that they are not hidden
        (folder / name).unlink()
        (folder / name).write_text("the user's")
    return folder


@pytest.mark.parametrize("method", ["overlay", "read-only", "landlock"])
def test_tasks_find_the_new_master_and_change_no_file(slurm, plain_job, method, monkeypatch):
    monkeypatch.setenv("PYTHON_RANKTRACE_SANDBOX", method)
    shutil.rmtree(plain_job.with_name("again"), ignore_errors=True)

    again = replay(slurm, plain_job, [*NEW_NODES, "--ntasks-per-node=2"], "--network", "run")

    assert of_ranks(again, "MASTER_ADDR") == ["node3", "node3"]


def test_srun_is_refused_without_the_network_or_an_allocation(slurm, plain_job):
    words = ["trace", "replay", "run", "--step=2"]
    closed = slurm.run(LOGIN, *words, cwd=plain_job)
    assert (closed.returncode, "add --network" in closed.stderr) == (2, True), closed.stderr
    outside = slurm.run(LOGIN, *words, "--network", cwd=plain_job)
    assert outside.returncode == 2
    assert "srun needs an allocation" in " ".join(outside.stderr.split())


def test_one_command_for_each_task_replays_on_one_node_with_that_nodes_gpus(slurm, tmp_path):
    script = PLAIN_JOB.partition("task=")[0] + "srun trace record -o run train.py\n"
    folder = tmp_path / "project"
    submit(slurm, folder, script, *OLD_NODES, "--ntasks-per-node=1", "--gpus-per-node=1")
    assert of_ranks(open_run(folder / "run"), "CUDA_VISIBLE_DEVICES") == ["0", "0"]
    # Somebody else has the first two GPUs of the replay's node.
    other = ["sbatch", "--parsable", "--output=/dev/null", "-w", "node3", "--gpus=2"]
    other_job = slurm.output(LOGIN, *other, "--wrap=sleep 600", cwd="/").strip()
    states = ["squeue", "-h", "-o", "%t"]
    wait_until(lambda: slurm.output(LOGIN, *states, cwd="/").strip() == "R", "the other job runs")

    words = ["trace", "replay", "run", "--step=2", "-o", tmp_path / "again"]
    output = slurm.output(LOGIN, "srun", "-w", "node3", "--gpus=2", *words, cwd=folder)

    slurm.output(LOGIN, "scancel", other_job, cwd="/")
    assert "Step 2 replayed exactly on ranks 0-1." in output
    assert of_ranks(open_run(tmp_path / "again"), "CUDA_VISIBLE_DEVICES") == ["2", "3"]
