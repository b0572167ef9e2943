"""Environment variables: ours, those that say which rank a process is, and those worth keeping."""

import os
import re
from collections.abc import Mapping

from ranktrace._location import PACKAGE_FOLDER

# DeepSpeed's launcher passes only variables that begin with PYTHON on to other nodes.
FOLDER = "PYTHON_RANKTRACE_FOLDER"  # where this launch's processes write
ENTROPY = "PYTHON_RANKTRACE_ENTROPY"
TRITON = "PYTHON_RANKTRACE_TRITON"  # the user's: 0 keeps a GPU's fingerprints from the kernel
PARENT_KEY = "RANKTRACE_LINEAGE"  # the key of the Python process that started this one
RESTARTED = "RANKTRACE_RESTARTED"  # set only across the restart that fixes the hash seed
PRELOAD = "RANKTRACE_PRELOAD"  # a file to run at start-up: the replay sandbox's shim
ORIGIN = "RANKTRACE_FOUNDER"  # set only for a child of multiprocessing
# These are set in a replay. AGENT and INPUTS name modules, and the others name files.
AGENT = "PYTHON_RANKTRACE_AGENT"  # its attach(recorder) is called
GUARD = "PYTHON_RANKTRACE_GUARD"  # run first of all, to confine a process outside the sandbox
INPUTS = "PYTHON_RANKTRACE_INPUTS"  # imported at start-up, to list the script's outside inputs
RECORDED_ORIGINS = "PYTHON_RANKTRACE_FOUNDERS"  # lists the recorded ones

_BOOTSTRAP = os.path.join(PACKAGE_FOLDER, "_bootstrap")

RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
RESTARTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")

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
    return bool(_COMPUTATION.fullmatch(name)) and not _SECRET.search(name)


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a trace may hold."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if affects_computation(name) or _PLACEMENT.fullmatch(name)
    }


def with_bootstrap(environment: Mapping[str, str]) -> dict[str, str]:
    search_path = [_BOOTSTRAP, *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(search_path)}


def without_bootstrap(environment: Mapping[str, str]) -> dict[str, str]:
    """As the user had it."""
    own = dict(environment)
    entries = [each for each in own.pop("PYTHONPATH", "").split(os.pathsep) if each != _BOOTSTRAP]
    return own | ({"PYTHONPATH": os.pathsep.join(entries)} if any(entries) else {})


def first_integer(names: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)
