"""Environment variables: ranktrace's own, those that launchers set, and those that a trace keeps.

`trace record` and `trace replay` talk to the job's processes through the first group. A trace keeps
only an allow-list of the user's environment, since any other variable may hold a secret.
"""

import os
import re
from collections.abc import Mapping

from ranktrace._location import PACKAGE_FOLDER

# Names begin with PYTHON if they must reach other nodes: DeepSpeed's launcher passes on no others.
FOLDER = "PYTHON_RANKTRACE_FOLDER"  # where this launch's processes write
ENTROPY = "PYTHON_RANKTRACE_ENTROPY"  # the launch's random string, from which seeds are derived
TRITON = "PYTHON_RANKTRACE_TRITON"  # set by the user: 0 turns off the Triton fingerprint kernel
PARENT_KEY = "RANKTRACE_LINEAGE"  # the key of the Python process that started this one
RESTARTED = "RANKTRACE_RESTARTED"  # this process's key, across the restart that fixes the hash seed
ORIGIN = "RANKTRACE_FOUNDER"  # the parent's origin, for a child of multiprocessing

# These are set only in a replay.
AGENT = "PYTHON_RANKTRACE_AGENT"  # a module, whose attach(recorder) is called
INPUTS = "PYTHON_RANKTRACE_INPUTS"  # a module that lists the script's outside inputs
GUARD = "PYTHON_RANKTRACE_GUARD"  # a script that runs first, to confine a process on another node
PRELOAD = "RANKTRACE_PRELOAD"  # a script that runs at start-up: the sandbox's shim
RECORDED_ORIGINS = "PYTHON_RANKTRACE_FOUNDERS"  # a JSON file with the recorded processes' origins

# What torchrun, Open MPI, MPICH and Slurm call the same number, in order of preference.
RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
RESTARTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")

_BOOTSTRAP = os.path.join(PACKAGE_FOLDER, "_bootstrap")

# These change what is computed, so replay sets them again.
_COMPUTATION = re.compile(
    r"(ACCELERATE|ATEN|CUBLAS|CUDA|CUDNN|DNNL|DS|FSDP|GLOO|KMP|MKL|NCCL|NVIDIA_TF32|OMP|ONEDNN"
    r"|OPENBLAS|PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON)_\w+"
    r"|PATH|PYTHONPATH|PYTHONHASHSEED|LD_LIBRARY_PATH"
)
# These say where the process ran.
_PLACEMENT = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|OMPI_COMM_WORLD_\w+|PMI_(RANK|SIZE)"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT)"
    r"|SLURM_(JOB_ID|STEP_ID|PROCID|LOCALID|NODEID|NNODES|NTASKS|RESTART_COUNT)"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY")


def affects_computation(name: str) -> bool:
    """Return whether a variable may change results, so that a replay must set it as it was."""
    return bool(_COMPUTATION.fullmatch(name)) and not _SECRET.search(name)


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environment` that a trace may hold, sorted by name."""
    kept = {}
    for name, value in sorted(environment.items()):
        if affects_computation(name) or _PLACEMENT.fullmatch(name):
            kept[name] = value
    return kept


def with_bootstrap(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` in which Python finds our `sitecustomize` first."""
    search_path = _BOOTSTRAP
    if own_path := environment.get("PYTHONPATH"):
        search_path += os.pathsep + own_path
    return {**environment, "PYTHONPATH": search_path}


def without_bootstrap(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` with PYTHONPATH as the user had it."""
    result = dict(environment)
    entries = result.pop("PYTHONPATH", "").split(os.pathsep)
    own_entries = [entry for entry in entries if entry != _BOOTSTRAP]
    if any(own_entries):
        result["PYTHONPATH"] = os.pathsep.join(own_entries)
    return result


def first_integer(names: tuple[str, ...], default: int) -> int:
    """Return the value of the first of these variables that holds a whole number."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdecimal():
            return int(value)
    return default
