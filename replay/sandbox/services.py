"""Finds the local servers whose Unix sockets a sandboxed command must be able to reach."""

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ranktrace._replay.sandbox.launcher.plan import SandboxPlan

# The sockets in these serve user and host look-ups, and GPUs.
_SYSTEM_FOLDERS = (
    "/var/lib/sss/pipes",
    "/run/nscd",
    "/run/systemd/resolve",
    "/run/nvidia-persistenced",
    "/run/nvidia-fabricmanager",
)
_MPS_FOLDER = "/tmp/nvidia-mps"
_MPS_SOCKET = "control"
_MPS_WRITTEN_FILES = ("control_lock", "log")
# Slurm's commands get their credentials from munged, or from sackd in /run/slurm[-CLUSTER].
_SLURM_FOLDERS = ("/run/munge", "/run/slurm", "/run/slurm-*")
_SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_MUNGE_SOCKET = re.compile(r"^\s*AuthInfo\s*=(?:\S*socket=)?(/[^,\s]+)", re.I | re.MULTILINE)


def added_to(plan: SandboxPlan, env: Mapping[str, str]) -> SandboxPlan:
    """Return the plan with this machine's services."""
    paths = list(_SYSTEM_FOLDERS)
    mps_files = []
    if folder := mps_folder(env):
        paths.append(os.path.join(folder, _MPS_SOCKET))
        mps_files = [os.path.join(folder, name) for name in _MPS_WRITTEN_FILES]
    if plan.network:
        paths += _launchers_sockets(env)
    return replace(plan, services=_existing(paths), mps_files=_existing(mps_files))


def mps_folder(env: Mapping[str, str]) -> str | None:
    """Return the folder of CUDA's Multi-Process Service, if that runs here."""
    folder = env.get("CUDA_MPS_PIPE_DIRECTORY") or _MPS_FOLDER
    return folder if os.path.exists(os.path.join(folder, _MPS_SOCKET)) else None


def _launchers_sockets(env: Mapping[str, str]) -> list[str]:
    """Return where `srun` and `ssh` get the credentials with which they reach other nodes."""
    paths = [env[name] for name in ("SSH_AUTH_SOCK", "SLURM_SACK_SOCKET") if env.get(name)]
    for pattern in _SLURM_FOLDERS:
        paths += glob.glob(pattern)
    for config in (env.get("SLURM_CONF", ""), *_SLURM_CONFIGS):
        with suppress(OSError):
            return paths + _MUNGE_SOCKET.findall(Path(config).read_text(errors="replace"))
    return paths


def _existing(paths: list[str]) -> list[str]:
    return [os.path.realpath(path) for path in paths if os.path.exists(path)]
