"""Environment variables: ranktrace's own, those that launchers set, and those that a trace keeps.

`trace record` and `trace replay` talk to the job's processes through the first group. A trace keeps
only an allow-list of the user's environment, since any other variable may hold a secret.
"""

import os
import re
from collections.abc import Mapping
from enum import Enum, auto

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

# Open MPI passes only its own variables to other nodes, and those that these parameters list. The
# better known mca_base_env_list would make Open MPI 4 reject the user's own -x.
_OPEN_MPI_4_NAMES = "OMPI_MCA_mca_base_env_list_internal"
_OPEN_MPI_5_PATTERNS = "PMIX_MCA_pmdl_ompi_include_envars"


class VariableKind(Enum):
    """What a recorded variable is about, which decides where a replay takes its value from."""

    DEVICE = auto()  # which GPUs the process has
    NETWORK = auto()  # the cluster's interfaces and plugins
    CACHE = auto()  # where compilers keep their results
    RENDEZVOUS = auto()  # where and how the ranks meet
    JOB = auto()  # the scheduler's name for the job
    PLACE = auto()  # the process's place in the job
    COMPUTATION = auto()  # it may change what is computed


# The first pattern that matches counts.
_PATTERNS = {
    VariableKind.DEVICE: r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MPS_\w+)",
    VariableKind.NETWORK: r"(NCCL|GLOO)_SOCKET_\w+|NCCL_(NET|IB_\w+|NET_\w+|TOPO_FILE)",
    VariableKind.CACHE: (
        r"(TORCHINDUCTOR_CACHE|TRITON_CACHE|TORCH_EXTENSIONS)_DIR|TRITON_HOME"
        r"|(CUDA|PYTORCH_KERNEL)_CACHE_PATH"
    ),
    VariableKind.RENDEZVOUS: r"MASTER_(ADDR|PORT)|NCCL_COMM_ID|PET_\w+",
    VariableKind.JOB: r"SLURM_JOB_?ID",
    VariableKind.PLACE: (
        r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|OMPI_COMM_WORLD_\w+|PMI_(RANK|SIZE)"
        r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT)"
        r"|SLURM_(STEP_ID|PROCID|LOCALID|NODEID|NNODES|NTASKS|RESTART_COUNT|NPROCS|STEP_NUM_TASKS"
        r"|N?TASKS_PER_NODE|JOB_NUM_NODES|(JOB_|STEP_)?NODELIST|JOB_NAME|CPUS_PER_TASK)"
    ),
    VariableKind.COMPUTATION: (
        r"(ACCELERATE|ATEN|BNB|CUBLAS|CUBLASLT|CUDA|CUDNN|DNNL|DS|FLASH_ATTENTION|FSDP|GLOO|KMP|MKL"
        r"|NCCL|NVIDIA_TF32|NVTE|OMP|ONEDNN|OPENBLAS|PYTORCH|TORCH|TORCHAO|TORCHDYNAMO"
        r"|TORCHINDUCTOR|TRITON|XFORMERS)_\w+"
        r"|PATH|PYTHONPATH|PYTHONHASHSEED|LD_LIBRARY_PATH|LD_PRELOAD|DISABLE_ADDMM_CUDA_LT"
        r"|SLURM_ARRAY_TASK_ID"  # by which a sweep's script picks its settings
    ),
}
_SECRET = r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY"

# A launch says which version of these patterns it was recorded with. Version 2 added the following.
LIST_VERSION = 2
_SINCE_VERSION_2 = (
    r"(BNB|CUBLASLT|FLASH_ATTENTION|NVTE|PET|TORCHAO|XFORMERS)_\w+|LD_PRELOAD|DISABLE_ADDMM_CUDA_LT"
    r"|SLURM_(?!(JOB_ID|STEP_ID|PROCID|LOCALID|NODEID|NNODES|NTASKS|RESTART_COUNT)$)\w+"
)
# Search paths, whose libraries are compared by version, and the settings of logs and watchdogs.
_CHANGES_NO_BITS = (
    r"\w*(PATH|_DIR|_FILE|_HOME)|PYTHONHASHSEED|KMP_\w+|TORCH_NCCL_\w+|NCCL_HOSTID"
    r"|\w*(DEBUG|_LOG|_TRACE|VERBOSE|TIMEOUT|ERROR_HANDLING)\w*"
)


def kind_of(name: str) -> VariableKind | None:
    """Return what a variable is about, or None if a trace must not hold it."""
    if re.search(_SECRET, name):
        return None
    for kind, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, name):
            return kind
    return None


def was_listed(name: str, list_version: int) -> bool:
    """Return whether a launch with this version of the list would have recorded the variable."""
    return list_version >= LIST_VERSION or not re.fullmatch(_SINCE_VERSION_2, name)


def may_change_bits(name: str) -> bool:
    """Return whether another value of a variable could explain another result."""
    return kind_of(name) == VariableKind.COMPUTATION and not re.fullmatch(_CHANGES_NO_BITS, name)


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environment` that a trace may hold, sorted by name."""
    return {name: value for name, value in sorted(environment.items()) if kind_of(name)}


def passed_on_by_mpirun(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` in which mpirun takes our variables to all nodes."""
    ours = [name for name in environment if name.startswith("PYTHON_RANKTRACE_")]
    result = dict(environment)
    for parameter, separator, default in [
        (_OPEN_MPI_4_NAMES, ";", ""),
        (_OPEN_MPI_5_PATTERNS, ",", "OMPI_*,OPAL_*"),
    ]:
        listed = environment.get(parameter, default).split(separator)
        names = dict.fromkeys(filter(None, [*listed, "PYTHONPATH", *ours]))
        result[parameter] = separator.join(names)
    return result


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
