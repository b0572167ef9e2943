"""The description of a sandbox, which `confine` writes to a file for the launcher."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

GUARD_VARIABLE = "PYTHON_RANKTRACE_GUARD"
# The sockets in these serve user and host look-ups, and GPUs. They stay within reach.
SERVICE_FOLDERS = (
    "/var/lib/sss/pipes",
    "/run/nscd",
    "/run/systemd/resolve",
    "/run/nvidia-persistenced",
    "/run/nvidia-fabricmanager",
)


@dataclass(frozen=True)
class SandboxPlan:
    """What to protect, and by which method. All paths are absolute and free of symbolic links."""

    method: Literal["overlay", "landlock"]
    cwd: str
    scratch: str  # the temporary folder that receives the writes
    writable: list[str]  # folders in which writes are real
    network: bool  # whether the real network stays reachable
    aliases: list[str] = field(default_factory=list)  # overlay: more names for this machine
    hidden: list[str] = field(default_factory=list)  # paths that appear deleted; may end in a link
    replaced: dict[str, str] = field(default_factory=dict)  # path -> file with its content
    foreign: list[str] = field(default_factory=list)  # overlay: paths to copy up in advance
    proxy_ports: list[int] = field(default_factory=list)  # landlock: more TCP ports to close

    @property
    def blocked_file(self) -> str:
        """The file that gets a line for each signal or connection that was blocked."""
        return f"{self.scratch}/shared/blocked"

    def save(self, path: str) -> None:
        with open(path, "w") as file:
            json.dump(asdict(self), file)

    @classmethod
    def load(cls, path: str) -> "SandboxPlan":
        with open(path) as file:
            return cls(**json.load(file))


def is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")
