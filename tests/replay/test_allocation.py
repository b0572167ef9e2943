"""Which variables and addresses a replay takes from the recording, and which from today."""

import os
import socket

import pytest

from ranktrace._replay.attempt.changes import environment_changes
from ranktrace._replay.attempt.nodes import node_commands
from ranktrace._replay.planning.leftovers import find_leftovers
from ranktrace._replay.planning.plan import ReplayOptions, make_plan
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import RecordingSettings
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.supervisor.job import new_launch
from tests.fabricate import fabricate, healthy

DEVICES = "CUDA_VISIBLE_DEVICES"
HERE = socket.gethostname()
UNDER_SRUN = {"SLURM_STEP_ID": "0"}


@pytest.fixture
def recording(tmp_path):
    def record(then, command=("python", "train.py"), *, host="old", of_rank=(), **launched):
        launch = new_launch(command, then, RecordingSettings())

        def program(rank):
            process = {"host": host, "started": 1e9, "cwd": str(tmp_path)}
            process["environment"] = launch.environment | dict(of_rank)
            rank.writer.add_note(Note.PROCESS, process)
            healthy(rank, steps=2)

        fields = {"environment": launch.environment, "variables_version": launch.variables_version}
        fields |= {"command": list(command), "host": host, "cwd": str(tmp_path)} | launched
        return fabricate(tmp_path / f"recording-{launch.id}", program, **fields)

    return record


@pytest.fixture
def commands(monkeypatch):
    def of_replay(run, today, **options):
        for name in variables.allowed(os.environ):
            if name != "PATH":
                monkeypatch.delenv(name)
        for name, value in today.items():
            monkeypatch.setenv(name, value)
        return node_commands(make_plan(run, 1, None, ReplayOptions(**options)))

    return of_replay


@pytest.mark.parametrize(
    ("host", "then", "today", "expected"),
    [
        ("old", "4,5,6,7", "0,1,2,3", "0,1,2,3"),
        ("old", "4,5", "GPU-a,GPU-b,GPU-c", "GPU-a,GPU-b"),
        ("old", "4,5", None, "0,1"),
        (HERE, None, "3", "3"),
        (HERE, "4,5", "1", "1"),
        (HERE, "4,5", None, "4,5"),
        ("old", "", "0,1", ""),
        ("old", None, None, None),
    ],
)
def test_the_gpus_are_todays(recording, commands, host, then, today, expected):
    run = recording({} if then is None else {DEVICES: then}, host=host)
    (node,) = commands(run, {} if today is None else {DEVICES: today})
    assert node.environment.get(DEVICES) == expected


def test_the_gpus_of_a_job_that_has_ended_are_not_used_on_the_same_host(recording, commands):
    run = recording({DEVICES: "6", "CUDA_MPS_PIPE_DIRECTORY": "/a", "SLURM_JOB_ID": "1"}, host=HERE)
    (node,) = commands(run, {"SLURM_JOB_ID": "2"})
    assert (node.environment[DEVICES], node.environment["SLURM_JOB_ID"]) == ("0", "2")
    assert "CUDA_MPS_PIPE_DIRECTORY" not in node.environment


def test_a_recorded_srun_gets_todays_job_and_master(recording, commands):
    then = {"SLURM_JOB_ID": "1001", "SLURM_NTASKS": "2", "MASTER_ADDR": "node017"}
    then |= {"MASTER_PORT": "6000", "NCCL_IB_HCA": "mlx5_0", "NCCL_SOCKET_IFNAME": "ib0"}
    then |= {"NVTE_FUSED_ATTN": "0", "SLURM_ARRAY_TASK_ID": "7"}
    shell = "torchrun --rdzv_endpoint node017:6000 --master-addr=$MASTER_ADDR train.py"
    run = recording(then, ["srun", "sh", "-c", shell], of_rank=UNDER_SRUN)
    today = {"SLURM_JOB_ID": "2002", "SLURM_JOB_NODELIST": "gpu[230-231,240],big3"}
    today |= {"SLURM_NTASKS": "16", "SLURM_NTASKS_PER_NODE": "8", "NCCL_IB_HCA": "mlx5_3"}
    today |= {"NVTE_FUSED_ATTN": "1", "BNB_CUDA_VERSION": "121"}

    (node,) = commands(run, today, network=True)

    assert variables.allowed(node.environment) == then | {
        "SLURM_JOB_ID": "2002",
        "SLURM_JOB_NODELIST": today["SLURM_JOB_NODELIST"],
        "MASTER_ADDR": "gpu230",
        "NCCL_IB_HCA": "mlx5_3",
    }
    assert node.command[-1] == shell.replace("node017", "gpu230")
    with pytest.raises(TraceError, match="through Slurm; add --network"):
        commands(run, today)


def test_a_given_launcher_gets_todays_gpus_and_master(recording, commands):
    then = {DEVICES: "4", "MASTER_ADDR": "old", "MASTER_PORT": "6000", "RANK": "0"}
    run = recording(then | {"PET_NNODES": "2", "SLURM_JOB_ID": "1"})
    today = {DEVICES: "0,1", "SLURM_JOB_NODELIST": "new,other"}
    (node,) = commands(run, today, launcher=["/bin/sh", "job.sh"])
    expected = today | {"MASTER_ADDR": "new", "MASTER_PORT": "6000"}
    assert variables.allowed(node.environment) == expected


def test_a_pod_keeps_its_place_and_meets_on_this_machine(recording, commands):
    then = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "auto", "PET_MASTER_ADDR": "job-node-0-0.job"}
    run = recording(then, ["torchrun", "train.py"], of_rank={"LOCAL_WORLD_SIZE": "4"})
    today = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "RANK": "2", "SLURM_PROCID": "0"}
    (node,) = commands(run, today)
    expected = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "4", "PET_MASTER_ADDR": "127.0.0.1"}
    assert variables.allowed(node.environment) == expected


def test_a_run_of_the_first_release_keeps_todays_value_of_what_it_did_not_list(recording, commands):
    today = {"LD_PRELOAD": "libnccl.so", "NCCL_ALGO": "Tree"}
    (node,) = commands(recording({}, variables_version=1), today)
    assert variables.allowed(node.environment) == {"LD_PRELOAD": "libnccl.so"}


def test_the_recorded_cache_is_used_while_it_exists_and_is_not_hidden(
    recording, commands, tmp_path
):
    cache = tmp_path / "outputs" / "step_triton"
    run = recording({"TRITON_CACHE_DIR": str(cache)}, replayed_period=[1, 1e10])
    today = {"TRITON_CACHE_DIR": "/today"}
    assert commands(run, today)[0].environment["TRITON_CACHE_DIR"] == "/today"

    cache.mkdir(parents=True)
    for file in (cache / "kernel.pt", cache.with_name("last.pt")):
        file.touch()
    assert commands(run, today)[0].environment["TRITON_CACHE_DIR"] == str(cache)
    hidden = [path for path in find_leftovers(run).paths if "outputs" in path]
    assert hidden == [str(cache.with_name("last.pt"))]


def test_other_libraries_and_variables_are_named_and_another_place_is_not(tmp_path):
    def rank_with(name, versions, environment, list_version=variables.LIST_VERSION):
        def program(rank):
            rank.writer.add_note(Note.PROCESS, {"environment": environment})
            rank.writer.add_note(Note.VERSIONS, versions)
            healthy(rank, steps=1)

        return fabricate(tmp_path / name, program, variables_version=list_version).rank(0)

    place = {DEVICES: "3", "NCCL_DEBUG": "INFO", "TRITON_CACHE_DIR": "/a", "SLURM_JOB_ID": "1"}
    then = rank_with("then", {"cuDNN": "9.10.2", "NCCL": "2.28.9"}, {"NCCL_ALGO": "Ring"})
    now = rank_with("now", {"cuDNN": "9.19.0", "NCCL": "2.28.9"}, place | {"NVTE_FLASH_ATTN": "0"})
    assert environment_changes(then, now) == [
        "cuDNN was 9.10.2 and is 9.19.0",
        "NCCL_ALGO was Ring and is unset",
        "NVTE_FLASH_ATTN was unset and is 0",
    ]
    assert environment_changes(rank_with("first-release", {}, {}, 1), now) == []
