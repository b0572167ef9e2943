"""The memory that snapshots may take: the limits of cgroups, and the rounding of pinned blocks."""

import math

import pytest
import torch

from ranktrace._tracer.runtime.process.memory import free_memory
from ranktrace._tracer.runtime.snapshots import copy_memory
from ranktrace._tracer.runtime.snapshots.copy_memory import CopyAllowance
from ranktrace._tracer.runtime.snapshots.sharing import describe_tensors
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from tests.devices import StandIn

GB = 10**9
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def host(tmp_path):
    """A node with 1,000 GB free. `levels` has the files of each cgroup, by its mounted path."""

    def make(own_cgroup, file_system, levels, root="/"):
        mount = tmp_path / "sys fs"
        escaped = str(mount).replace(" ", "\\040")
        files = {
            "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {1000 * GB // 1024} kB\n",
            "proc/self/cgroup": own_cgroup,
            "proc/self/mountinfo": (
                "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                "31 22 0:27 / /elsewhere rw - cgroup cgroup rw,cpu\n"
                f"30 22 0:26 {root} {escaped} rw shared:9 - {file_system}\n"
            ),
        }
        for level, contents in levels.items():
            files |= {mount / level / name: text for name, text in contents.items()}
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n" if isinstance(text, int) else text)
        return free_memory(tmp_path / "proc")

    return make


def v2(limit="max\n", used=0, cache=0, shared=0, high="max\n"):
    statistics = f"file {cache + shared}\nshmem {shared}\nactive_file 0\ninactive_file {cache}\n"
    files = {"max": limit, "high": high, "current": used, "stat": statistics}
    return {f"memory.{name}": text for name, text in files.items()}


def v1(limit=V1_UNLIMITED, used=0, cache=0, inherited=V1_UNLIMITED):
    statistics = f"hierarchical_memory_limit {inherited}\ntotal_active_file {cache}\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": statistics}
    return {f"memory.{name}": text for name, text in files.items()}


def test_slurms_limit_on_the_job_counts_under_version_2(host):
    job = "system.slice/slurmstepd.scope/job_7"
    levels = {
        job: v2(32 * GB, used=30 * GB, cache=10 * GB, shared=5 * GB),
        f"{job}/step_0/user": v2(32 * GB, used=4 * GB),
        f"{job}/step_0/user/task_0": v2(used=2 * GB),
    }
    assert host(f"0::/{job}/step_0/user/task_0", "cgroup2 cgroup2 rw", levels) == 12 * GB


def test_slurms_limit_on_the_job_counts_under_version_1(host):
    job = "slurm/uid_1000/job_7"
    levels = {
        job: v1(32 * GB, used=30 * GB, cache=10 * GB),
        f"{job}/step_0": v1(used=4 * GB, inherited=32 * GB),
    }
    own = f"5:cpu,cpuacct:/other\n4:memory:/{job}/step_0\n0::/"
    assert host(own, "cgroup cgroup rw,memory", levels) == 12 * GB


def test_what_a_pod_uses_counts_against_its_limit(host):
    assert host("0::/", "cgroup2 cgroup2 rw", {".": v2(64 * GB, used=63 * GB)}) == 1 * GB


def test_a_container_that_sees_only_its_own_cgroup_learns_of_the_limit_above(host):
    levels = {".": v1(used=3 * GB, inherited=8 * GB)}
    free = host("4:memory:/docker/abc", "cgroup cgroup rw,memory", levels, root="/docker/abc")
    assert free == 5 * GB


def test_a_job_above_the_level_at_which_it_is_throttled_has_nothing_free(host):
    assert host("0::/job", "cgroup2 cgroup2 rw", {"job": v2(used=9 * GB, high=8 * GB)}) == 0


def test_without_limits_the_hosts_memory_counts(host, tmp_path):
    assert host("0::/job", "cgroup2 cgroup2 rw", {"job": v2()}) == 1000 * GB
    assert free_memory(tmp_path / "no proc") == math.inf
    assert 0 < free_memory() < math.inf


def test_pinned_copies_count_with_their_rounded_sizes_and_idle_blocks_are_free(monkeypatch):
    gpu = StandIn(monkeypatch.setattr)
    bundle = TensorBundle()
    bundle.add([NamedTensor("weight", torch.zeros(2**20 + 1, dtype=torch.uint8))], "weights")
    tensors = describe_tensors(bundle).values()

    def fits_in(free):
        monkeypatch.setattr(copy_memory, "free_memory", lambda: free)
        return CopyAllowance().fits(tensors)

    assert (fits_in(2 * 2**21 - 1), fits_in(2 * 2**21)) == (False, True)
    bundle.copy()
    gpu.finish()
    assert not fits_in(0)
    del bundle
    assert fits_in(0)
