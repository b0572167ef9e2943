"""Kubeflow's variables and Open MPI, on nodes that have network namespaces of their own."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.cluster import LOGIN, running_cluster
from tests.commands import PROGRAMS
from tests.replay.test_replay import contents

pytestmark = pytest.mark.matrix

# What Kubeflow Trainer's torch plugin sets in each pod, beside PET_NODE_RANK.
TRAIN_JOB = {
    "PET_NNODES": "2",
    "PET_NPROC_PER_NODE": "1",
    "PET_MASTER_ADDR": "node1",
    "PET_MASTER_PORT": "29500",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    shutil.copy(PROGRAMS / "on_cluster.py", tmp_path / "project" / "train.py")
    return tmp_path / "project"


def start_pods(cluster, project, **variables):
    def pod(number):
        words = ["trace", "record", "-o", "run", "--", "torchrun", "train.py"]
        env = TRAIN_JOB | {"PET_NODE_RANK": str(number)} | variables
        return cluster.run(f"node{number + 1}", *words, cwd=project, **env)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(pod, (0, 1)))


def test_a_kubeflow_job_is_restarted_as_a_whole_and_replays_in_another_pod(project):
    with running_cluster() as cluster:
        assert [pod.returncode for pod in start_pods(cluster, project, FAIL="1")] == [1, 1]
        restarted = start_pods(cluster, project)
        assert [pod.returncode for pod in restarted] == [0, 0], restarted
        attempts = [open_run(project / "run", number) for number in (0, 1)]
        assert [(each.step_count, list(each.ranks)) for each in attempts] == [
            (1, [0, 1]),
            (3, [0, 1]),
        ]

        # The replay's pod is a job of one node, and under Landlock no host name is an alias.
        own = {"PET_NNODES": "1", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "node4"}
        own["PYTHON_RANKTRACE_SANDBOX"] = "landlock"
        words = ["trace", "replay", "run", "--step=2", "--format=json"]
        result = json.loads(cluster.output("node4", *words, cwd=project, **own))
        assert (result["exact"], result["ranks"]) == (True, [0, 1]), result

        # As the manual has it, in a pod that knows nothing of the recording.
        own = {"XDG_STATE_HOME": str(project.with_name("state"))}
        words += ["--yes", "--", "torchrun", "--standalone", "--nnodes", "1"]
        words += ["--nproc-per-node", "2", "train.py"]
        result = json.loads(cluster.output("node3", *words, cwd=project, **own))
        assert (result["exact"], result["ranks"]) == (True, [0, 1]), result


def test_mpirun_records_and_replays_the_ranks_of_other_nodes(project, tmp_path):
    with running_cluster("mpirun", "ompi_info") as cluster:
        # As ssh does, this starts a command on a node with none of the caller's variables.
        lines = ["#!/bin/sh", 'node=$1; shift; case "$node" in']
        for node in ("node1", "node2"):
            enter = " ".join(cluster.on(node, "/"))
            lines.append(f'{node}) exec {enter} -i PATH="$PATH" HOME="$HOME" sh -c "$*";;')
        remote_shell = tmp_path / "remote-shell"
        remote_shell.write_text("\n".join([*lines, "esac\n"]))
        remote_shell.chmod(0o755)
        mpirun = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", remote_shell]
        mpirun += ["--host", "node1,node2", "--bind-to", "none"]
        for variable in ("MASTER_ADDR=node1", "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=eth0"):
            mpirun += ["-x", variable]

        words = ["trace", "record", "-o", "run", "--", *mpirun, "python", "train.py"]
        cluster.output(LOGIN, *words, cwd=project)
        ranks = open_run(project / "run").ranks.values()
        assert [rank.process["host"] for rank in ranks] == ["node1", "node2"]

        before = contents(project)
        words = ["trace", "replay", "run", "--step=2", "--network", "--format=json"]
        result = json.loads(cluster.output(LOGIN, *words, cwd=project))
        assert (result["exact"], result["ranks"]) == (True, [0, 1]), result
        assert contents(project) == before
