"""A CUDA job replays in another allocation, under each method of the sandbox."""

import json
import os
import shutil
import sys

import pytest
import torch

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.wrapping import METHOD_VARIABLE, SandboxUnavailable
from tests.commands import PROGRAMS, ROOT, run

DEVICES = "CUDA_VISIBLE_DEVICES"


def trace(*words, cwd, **variables):
    command = [sys.executable, "-P", "-m", "ranktrace", *words]
    done = run(*command, cwd=cwd, PYTHONPATH=str(ROOT), NCCL_SOCKET_IFNAME="lo", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory, device_type):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(PROGRAMS / "on_device.py", folder / "train.py")
    job = {DEVICES: os.environ.get(DEVICES, "0").split(",")[0], "SLURM_JOB_ID": "1001"}
    trace("record", "-o", "run", "train.py", device_type, "--one-rank", cwd=folder, **job)
    return folder


def test_the_versions_of_the_driver_and_libraries_are_recorded(project, device_type):
    if device_type != "cuda":
        pytest.skip("a stand-in loads none of them")
    versions = open_run(project / "run").rank(0).versions
    cudnn = torch.backends.cudnn.version()
    assert versions["cuDNN"] == f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    assert versions["NCCL"].split(".")[0] == str(torch.cuda.nccl.version()[0])
    assert versions["cuBLAS"].split(".")[0] == torch.version.cuda.split(".")[0]
    assert int(versions["NVIDIA driver"].split(".")[0]) >= 525  # the first for CUDA 12
    count = torch.cuda.get_device_properties(0).multi_processor_count
    assert versions["multiprocessors"] == str(count)


@pytest.mark.parametrize("method", ["overlay", "read-only", "landlock", "unprotected"])
def test_a_replay_takes_todays_gpu(project, device_type, method, tmp_path):
    name = "GPU-stand-in"
    if device_type == "cuda":
        name = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    today = {DEVICES: name, "SLURM_JOB_ID": "2002"}
    options = ["--step", 3, "--yes", "--format", "json", "-o", tmp_path / "again"]
    if method == "unprotected":
        options.append("--unprotected")
    else:
        # With this network, which the sandbox closes, NCCL would refuse to start.
        today |= {METHOD_VARIABLE: method, "NCCL_NET": "IB"}
        try:
            with confine(["true"], cwd=project, env=os.environ | today, writable=[]):
                pass
        except SandboxUnavailable as reason:
            pytest.skip(str(reason))

    result = json.loads(trace("replay", "run", *options, cwd=project, **today))

    assert result["exact"], result
    seen = open_run(tmp_path / "again").rank(0).process["environment"]
    assert (seen[DEVICES], seen["SLURM_JOB_ID"]) == (name, "2002")
