"""Recording through the usual launchers, on one node and on several."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranktrace._analyzer.diff.ranks.diff_ranks import diff_ranks
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, hit_gloo_exit_race, trace

matrix = pytest.mark.matrix


@pytest.fixture
def folder(tmp_path):
    shutil.copy(PROGRAMS / "ranks.py", tmp_path)
    return tmp_path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def record(folder, *command, output="run", **variables):
    done = trace("record", "-o", output, "--", *command, cwd=folder, **variables)
    if hit_gloo_exit_race(done.returncode, done.stderr):
        done = trace("record", "-o", output, "--force", "--", *command, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return done


def assert_two_replicas(path):
    run = open_run(path)
    assert (list(run.ranks), run.step_count, run.warnings) == ([0, 1], 2, [])
    assert diff_ranks(run, 0, 1).first is None
    assert sorted(each.name for each in path.iterdir()) == ["rank0.h5", "rank1.h5"]


def test_a_shell_script_around_python_m_and_mp_spawn(folder):
    (folder / "job.sh").write_text("set -e\ncd .\npython -m ranks spawn\n")
    record(folder, "sh", "job.sh")
    assert_two_replicas(folder / "run")


def test_forked_ranks(folder):
    record(folder, "python", "ranks.py", "fork")
    assert_two_replicas(folder / "run")


@matrix
def test_accelerate_launch(folder):
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    record(folder, "accelerate", "launch", *options, "--main_process_ip=127.0.0.1", "ranks.py")
    assert_two_replicas(folder / "run")


@matrix
def test_the_deepspeed_launcher(folder):
    options = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    record(folder, "deepspeed", *options, "ranks.py", DS_ACCELERATOR="cpu")
    assert_two_replicas(folder / "run")


@matrix
def test_lightnings_own_subprocesses(folder):
    record(folder, "python", PROGRAMS / "lightning_own.py")
    assert_two_replicas(folder / "run")


@pytest.mark.parametrize(
    ("rank", "size"),
    [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_ranks_that_only_the_scheduler_numbers(folder, rank, size):
    record(folder, "sh", "-c", f"{rank}=2 {size}=3 python ranks.py")
    assert open_run(folder / "run").warnings == ["there is no trace of ranks 0-1"]


def two_agents(folder, outputs):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def node(number):
        command = ["torchrun", *meeting, f"--node-rank={number}", "ranks.py"]
        return record(folder, *command, output=outputs[number])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(node, (0, 1)))


@matrix
def test_two_nodes_share_a_folder(folder):
    two_agents(folder, ["run", "run"])
    assert_two_replicas(folder / "run")
    assert len(open_run(folder / "run").launches) == 2


@matrix
def test_two_nodes_folders_are_copied_together(folder):
    two_agents(folder, ["first", "second"])
    shutil.copytree(folder / "second", folder / "first", dirs_exist_ok=True)
    assert_two_replicas(folder / "first")


@matrix
def test_an_elastic_restart_is_a_further_attempt(folder):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    record(folder, "torchrun", *meeting, *options, "ranks.py", "fail-once")
    first, second = (open_run(folder / "run", attempt) for attempt in (0, 1))
    assert (first.step_count, first.status, list(first.ranks)) == (1, "crashed", [0, 1])
    assert (second.step_count, second.status, list(second.ranks)) == (2, "complete", [0, 1])
    assert open_run(folder / "run").attempt == 1
