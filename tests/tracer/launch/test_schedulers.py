"""Which commands are one job, and which start is a restart, by what a scheduler sets."""

import json
import os
import signal
from dataclasses import asdict

import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch.supervisor.job import new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder, pause_between_checks
from tests.fabricate import FabricatedRank, healthy

KUBEFLOW = {"PET_NNODES": "2", "PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"}
PLAIN_POD = {"KUBERNETES_SERVICE_HOST": "kubernetes.invalid"}


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start_command(variables, *arguments, host="job-x7k2p", at_terminal=False, force=False):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr("socket.gethostname", lambda: host)
            patch.setattr(os, "isatty", lambda _: at_terminal)
            command = ["torchrun", *arguments, "train.py"]
            launch = new_launch(command, variables, RecordingSettings())
            return LaunchFolder(tmp_path / "run", launch, force=force)

    return start_command


def train(recording):
    rank = FabricatedRank(recording.folder / "node-0", 0, 1)
    identity = {"rank": 0, "world_size": 1, "from_process_group": True, "restarts": 0}
    rank.writer.add_note(Note.RANK, identity)
    rank.writer.add_note(Note.PROCESS, {"started": recording.launch.started})
    healthy(rank, steps=1)
    rank.writer.commit()
    rank.writer.close()


def run_until(status, recording, **ending):
    train(recording)
    recording.finish(status, **ending)
    return open_run(recording.run).attempts


def test_the_pods_of_a_kubeflow_job_share_a_run_and_another_job_is_refused(start):
    start(KUBEFLOW | {"PET_NODE_RANK": "0"})
    second = start(KUBEFLOW | {"PET_NODE_RANK": "1"})
    assert second.launch.environment == KUBEFLOW | {"PET_NODE_RANK": "1"}
    with pytest.raises(TraceError, match="another job is recording"):
        start(KUBEFLOW | {"PET_MASTER_ADDR": "other-node-0-0.other"})


@pytest.mark.parametrize("pod", [KUBEFLOW, PLAIN_POD])
@pytest.mark.parametrize(("status", "interrupted"), [(1, False), (0, True)])
def test_a_job_that_kubernetes_restarts_continues_its_run(start, pod, status, interrupted):
    run_until(status, start(pod), interrupted=interrupted)
    assert run_until(0, start(pod, host="job-9qw4z")) == [0, 1]


def test_a_pod_that_was_killed_outright_keeps_its_trace_across_the_restart(start):
    train(killed := start(KUBEFLOW))
    os.utime(killed.folder / "launch.json", (0, 0))
    start(KUBEFLOW)
    assert (killed.folder / "node-0").is_dir()


@pytest.mark.parametrize(
    ("status", "variables", "arguments", "at_terminal"),
    [
        (0, PLAIN_POD, [], False),
        (1, PLAIN_POD, ["--standalone"], False),
        (1, PLAIN_POD, [], True),
        (1, {}, [], False),
        (1, PLAIN_POD | {"MASTER_ADDR": "localhost"}, ["--standalone"], False),
        (1, {"PET_DATA_DIR": "scans"}, [], False),
    ],
    ids=["it had succeeded", "another command", "typed in a pod", "no pod", "address", "own PET"],
)
def test_what_is_no_restart_is_refused(start, status, variables, arguments, at_terminal):
    run_until(status, start(variables, at_terminal=at_terminal))
    with pytest.raises(TraceError, match=r"holds an earlier run.*the same --job-id"):
        start(variables, *arguments, at_terminal=at_terminal)


def test_a_job_that_succeeded_after_a_restart_is_not_continued_again(start):
    run_until(1, start(PLAIN_POD))
    run_until(0, start(PLAIN_POD, host="job-9qw4z"))
    with pytest.raises(TraceError, match="holds an earlier run"):
        start(PLAIN_POD, host="job-b2c4d")


def test_pods_with_like_names_that_run_side_by_side_are_not_one_job(start):
    start(PLAIN_POD, host="train-seed1")
    with pytest.raises(TraceError, match="another job is recording"):
        start(PLAIN_POD, host="train-seed2")


def test_force_replaces_the_run_of_a_failed_pod(start):
    run_until(1, start(KUBEFLOW))
    assert run_until(0, start(KUBEFLOW, force=True)) == [0]


def test_a_job_that_slurm_requeues_on_other_nodes_continues_its_run(start):
    job = {"SLURM_JOB_ID": "7"}
    run_until(-signal.SIGTERM, start(job, "--nnodes=2", "--rdzv-endpoint=node1:29500"))
    requeued = job | {"SLURM_RESTART_COUNT": "1"}
    assert run_until(0, start(requeued, "--nnodes=2", "--rdzv-endpoint=node9:29500")) == [0, 1]
    with pytest.raises(TraceError, match="holds an earlier run"):
        start(requeued | {"SLURM_JOB_ID": "8"})


def test_the_variables_of_gpu_libraries_are_recorded_without_secrets():
    kept = {"NVTE_FUSED_ATTN": "0", "FLASH_ATTENTION_DETERMINISTIC": "1", "LD_PRELOAD": "a.so"}
    secret = {
        "PET_RDZV_CONF": "timeout=900,password=plant0Zq81mVx0",
        "PET_RDZV_ENDPOINT": "etcd://me:plant1Zq81mVx0@etcd:2379",
        "PET_BACKUP_CONF": "etcd_user=root,etcd_pass=plant4Zq81mVx0",
        "PET_BACKUP_ENDPOINT": "me:plant5Zq81mVx0@etcd:2379",
        "PET_STORE_TOKEN": "plant2Zq81mVx0",
        "SLURM_JWT": "plant3Zq81mVx0",
    }
    launch = new_launch(["torchrun", "--nnodes=2", "train.py"], kept | secret, RecordingSettings())
    assert launch.environment.items() >= kept.items()
    assert "plant" not in json.dumps(asdict(launch))


def test_slow_checks_of_the_size_limit_are_spaced_out_as_far_as_the_limit_allows():
    gigabyte = 10**9
    assert pause_between_checks(0.001, 6 * gigabyte) == 1
    assert pause_between_checks(0.2, 6 * gigabyte) == 10
    assert pause_between_checks(3, 6 * gigabyte) == 12  # in which the job could fill the headroom
    assert pause_between_checks(3, gigabyte) == 3
