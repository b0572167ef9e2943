"""What a process says about itself once: where it runs, with what, and as which rank."""

import os
import platform
import socket
import sys
import time
from typing import Any

import torch

from ranktrace._tracer.fingerprint import native
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup import process_origin
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.torch_private.tensors import has_process_group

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


def process_facts() -> dict[str, Any]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    facts = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": time.time(),
        "argv": [str(word) for word in sys.argv],
        "cwd": os.getcwd(),
        "versions": {
            "python": platform.python_version(),
            **{name: str(version) for name, version in versions.items() if version},
        },
        "machine": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cuda": torch.version.cuda,
        "fingerprint_kernel": "c" if native.available() else "numpy",
        "environment": variables.allowed(variables.without_bootstrap(os.environ)),
        "founder": process_origin.current(),
    }
    return dict(secrets().hide_facts(facts))


def rank_facts() -> dict[str, Any]:
    """RANK misleads, since helpers inherit it and mp.spawn sets none, so the group comes first."""
    grouped = has_process_group()
    return {
        "rank": torch.distributed.get_rank()
        if grouped
        else variables.first_integer(variables.RANKS, 0),
        "world_size": torch.distributed.get_world_size()
        if grouped
        else variables.first_integer(variables.WORLD_SIZES, 1),
        "from_process_group": grouped,
        "restarts": variables.first_integer(variables.RESTARTS, 0),
        "store": _store() if grouped else None,
    }


def _store() -> str | None:
    """The port or the file at which the group met. It tells apart groups that train at once."""
    get_store = getattr(torch.distributed.group.WORLD, "get_group_store", None)
    store: Any = get_store() if get_store else None
    while getattr(store, "underlying_store", None) is not None:  # a PrefixStore
        store = store.underlying_store
    address = getattr(store, "port", None) or getattr(store, "path", None)
    return None if address is None else secrets().hide(str(address))


def ranks_sharing_the_limit() -> int:
    """Those that one `trace record` started: a node's under torchrun, else the whole job's."""
    return max(variables.first_integer(variables.LOCAL_SIZES, rank_facts()["world_size"]), 1)


def ranks_on_this_host() -> int:
    """Where no launcher says, a node's usual eight at most."""
    guess = min(rank_facts()["world_size"], 8)
    return max(variables.first_integer(variables.LOCAL_SIZES, guess), 1)
