"""The description of a sandbox, which `confine` writes to a file for the launcher."""

import errno
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

GUARD_VARIABLE = "PYTHON_RANKTRACE_GUARD"
SHARED_MEMORY = "/dev/shm"
ONLY_PYTHON_IS_REDIRECTED = (
    "Only Python's writes are redirected: those of shell commands and most native code fail."
)

Method = Literal["overlay", "read-only", "landlock"]


@dataclass(frozen=True)
class SandboxPlan:
    """What to protect, and by which method. All paths are absolute and free of symbolic links."""

    method: Method
    cwd: str
    scratch: str  # the temporary folder that receives the writes
    writable: list[str]  # folders in which writes are real
    network: bool  # whether the real network stays reachable
    aliases: list[str] = field(default_factory=list)  # in a private network: this machine's names
    hidden: list[str] = field(default_factory=list)  # paths that appear deleted; may end in a link
    replaced: dict[str, str] = field(default_factory=dict)  # path -> file with its content
    originals: dict[str, str] = field(default_factory=dict)  # overlay: path -> real file it shows
    foreign: list[str] = field(default_factory=list)  # overlay: paths to copy up in advance
    not_overlaid: list[str] = field(default_factory=list)  # overlay: mounts that it cannot cover
    proxy_ports: list[int] = field(default_factory=list)  # landlock: more TCP ports to close
    services: list[str] = field(default_factory=list)  # sockets within reach, or their folders
    mps_files: list[str] = field(default_factory=list)  # which a client of CUDA's MPS writes to
    has_peers_outside: bool = False  # other ranks of the job have sandboxes of their own

    @property
    def has_private_network(self) -> bool:
        """Whether the command gets a network namespace of its own."""
        return self.method != "landlock" and not self.network and not self.has_peers_outside

    @property
    def blocked_file(self) -> str:
        """The file that gets a line for each signal or connection that was blocked."""
        return f"{self.scratch}/shared/blocked"

    def require_cwd_outside_shared_memory(self) -> None:
        """Raise OSError if the working folder is in the one place that only an overlay protects."""
        if is_within(self.cwd, [os.path.realpath(SHARED_MEMORY)]):
            raise OSError(errno.ENOTSUP, f"it cannot protect a working folder in {SHARED_MEMORY}")

    def save(self, path: str) -> None:
        with open(path, "w") as file:
            json.dump(asdict(self), file)

    @classmethod
    def load(cls, path: str) -> "SandboxPlan":
        with open(path) as file:
            return cls(**json.load(file))


def is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Return whether `path` is one of the folders, or lies below one."""
    return any(path == folder or is_below(path, folder) for folder in folders)
