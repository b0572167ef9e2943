"""One `trace record` command on one host: what it ran, and how that ended."""

import json
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ranktrace._tracer.format.secrets.redaction import Secrets, reveal
from ranktrace._tracer.format.settings import RecordingSettings

LAUNCH_FILE = "launch.json"
HEARTBEAT_SECONDS = 1
_PRESUMED_DEAD_SECONDS = 60


@dataclass(frozen=True)
class Launch:
    id: str
    job: str  # shared by the commands of one job on several nodes
    job_is_named: bool  # by the user or a scheduler; otherwise it is a guess that can recur
    host: str
    pid: int
    started: float
    command: list[str]  # with placeholders for its secrets, as `job` and `environment` have
    cwd: str
    environment: dict[str, str]
    entropy: str  # from which every process's unseeded randomness derives; empty if it does not
    settings: RecordingSettings = field(default_factory=RecordingSettings)
    exit_status: int | None = None  # negative: ended by that signal
    interrupted: bool = False  # a signal to stop was passed on to the command
    replayed_period: list[float] = field(default_factory=list)  # when the original began and ended

    @classmethod
    def from_note(cls, note: dict[str, Any]) -> "Launch":
        settings = RecordingSettings(**_known_fields(RecordingSettings, note.get("settings", {})))
        return replace(cls(**_known_fields(cls, note)), settings=settings)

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

    def redacted(self, secrets: Secrets) -> "Launch":
        command = secrets.hide_command(self.command)
        environment = secrets.hide_environment(self.environment)
        return replace(self, command=command, environment=environment, job=secrets.hide(self.job))

    def revealed(self, values: Mapping[str, str]) -> "Launch":
        environment = {name: reveal(value, values) for name, value in self.environment.items()}
        command = [reveal(word, values) for word in self.command]
        return replace(self, command=command, environment=environment)

    def is_running(self, folder: Path) -> bool:
        """The command touches its file every second, which other hosts can see too."""
        try:
            silence = time.time() - (folder / LAUNCH_FILE).stat().st_mtime
            if self.exit_status is not None or silence > _PRESUMED_DEAD_SECONDS:
                return False
            if self.host == socket.gethostname():
                os.kill(self.pid, 0)
                return not _is_zombie(self.pid)
        except PermissionError:
            pass  # alive, and another user's
        except OSError:
            return False
        return True


def _is_zombie(pid: int) -> bool:
    """Ended, and not yet reaped, which in a container may never happen."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False


def _known_fields(cls: Any, note: dict[str, Any]) -> dict[str, Any]:
    return {each.name: note[each.name] for each in fields(cls) if each.name in note}
