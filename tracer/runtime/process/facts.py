"""Facts about this process: where it runs, with which libraries, and as which rank.

The trace stores them once, as its notes `process` and `rank`.
"""

import os
import platform
import socket
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup import process_origin
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.torch_private.distributed import has_process_group

# The libraries whose versions are recorded, if the program has imported them.
_LIBRARIES = (
    "torch",
    "numpy",
    "h5py",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "peft",
    "transformers",
    "triton",
)
_USUAL_RANKS_PER_HOST = 8


def process_facts() -> dict[str, Any]:
    """Return the trace's note `process`, without secrets."""
    facts = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": time.time(),
        "argv": [str(word) for word in sys.argv],
        "cwd": os.getcwd(),
        "versions": _versions(),
        "machine": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cuda": torch.version.cuda,
        "fingerprint_kernel": "c" if native.available() else "numpy",
        "environment": variables.allowed(variables.without_bootstrap(os.environ)),
        "founder": process_origin.current(),
    }
    return dict(secrets().hide_in_fields(facts))


def rank_facts() -> dict[str, Any]:
    """Return the trace's note `rank`.

    The process group is preferred to RANK, which helpers inherit and `mp.spawn` does not set.
    """
    has_group = has_process_group()
    if has_group:
        rank = dist.get_rank()
        world_size = dist.get_world_size()
    else:
        rank = variables.first_integer(variables.RANKS, 0)
        world_size = variables.first_integer(variables.WORLD_SIZES, 1)
    return {
        "rank": rank,
        "world_size": world_size,
        "from_process_group": has_group,
        "restarts": variables.first_integer(variables.RESTARTS, 0),
        "store": _store_address() if has_group else None,
    }


def ranks_on_this_host() -> int:
    """Return how many ranks share this host's memory. Where no launcher says, it is a guess."""
    guess = min(rank_facts()["world_size"], _USUAL_RANKS_PER_HOST)
    return max(variables.first_integer(variables.LOCAL_SIZES, guess), 1)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions


def _store_address() -> str | None:
    """Return the port or file at which the group met. It tells apart groups that train at once."""
    get_store = getattr(dist.group.WORLD, "get_group_store", None)
    store: Any = get_store() if get_store else None
    while getattr(store, "underlying_store", None) is not None:  # a PrefixStore
        store = store.underlying_store
    address = getattr(store, "port", None) or getattr(store, "path", None)
    return None if address is None else secrets().hide(str(address))
