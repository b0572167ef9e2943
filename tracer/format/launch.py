"""One `trace record` command on one host: what it ran, and how that ended."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

LAUNCH_FILE = "launch.json"
HEARTBEAT_SECONDS = 5
_PRESUMED_DEAD_SECONDS = 60


@dataclass(frozen=True)
class Launch:
    id: str
    job: str  # shared by the commands of one job on several nodes
    job_is_named: bool  # by the user or a scheduler; otherwise it is a guess that can recur
    host: str
    pid: int
    started: float
    command: list[str]
    cwd: str
    environment: dict[str, str]
    entropy: str  # from which every process's unseeded randomness derives
    exit_status: int | None = None  # negative: ended by that signal
    interrupted: bool = False  # a signal to stop was passed on to the command

    @classmethod
    def from_note(cls, note: dict[str, Any]) -> "Launch":
        return cls(**{field.name: note[field.name] for field in fields(cls) if field.name in note})

    @classmethod
    def load(cls, folder: Path) -> "Launch | None":
        try:
            return cls.from_note(json.loads((folder / LAUNCH_FILE).read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, folder: Path) -> None:
        draft = folder / f"{LAUNCH_FILE}.tmp"
        draft.write_text(json.dumps(asdict(self), indent=2))
        draft.rename(folder / LAUNCH_FILE)

    def is_running(self, folder: Path) -> bool:
        """The command touches its file every few seconds, which other hosts can see too."""
        try:
            silence = time.time() - (folder / LAUNCH_FILE).stat().st_mtime
            if self.exit_status is not None or silence > _PRESUMED_DEAD_SECONDS:
                return False
            if self.host == socket.gethostname():
                os.kill(self.pid, 0)
        except PermissionError:
            pass  # alive, and another user's
        except OSError:
            return False
        return True
