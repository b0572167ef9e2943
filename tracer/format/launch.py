"""A launch: one `trace record` command on one host, with what it ran and how that ended.

While the command runs, its launch is the file `launch.json`. Each process also copies it into its
trace as a note, so the names of the fields are keys on disk.
"""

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
HEARTBEAT_SECONDS = 1  # how often the command touches that file, which other hosts can see too
_PRESUMED_DEAD_SECONDS = 60  # without a heartbeat


@dataclass(frozen=True)
class Launch:
    """What is needed to describe a recorded command, and to run it again."""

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
    variables_version: int = 1  # of the list of variables that `environment` may hold

    @classmethod
    def from_note(cls, note: Mapping[str, Any]) -> "Launch":
        """Build a launch from its JSON. Keys that a later release has added are ignored."""
        settings = RecordingSettings(**_known_fields(RecordingSettings, note.get("settings", {})))
        return replace(cls(**_known_fields(cls, note)), settings=settings)

    @classmethod
    def load(cls, folder: Path) -> "Launch | None":
        """Read `launch.json` in a folder, or return None if that is missing or damaged."""
        try:
            return cls.from_note(json.loads((folder / LAUNCH_FILE).read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, folder: Path) -> None:
        """Write `launch.json`, so that a reader sees either the old file or the new one."""
        draft = folder / f"{LAUNCH_FILE}.tmp"
        draft.write_text(json.dumps(asdict(self), indent=2))
        draft.rename(folder / LAUNCH_FILE)

    def redacted(self, secrets: Secrets) -> "Launch":
        """Return a copy with placeholders in place of its secrets."""
        command = secrets.hide_command(self.command)
        environment = secrets.hide_environment(self.environment)
        return replace(self, command=command, environment=environment, job=secrets.hide(self.job))

    def revealed(self, values: Mapping[str, str]) -> "Launch":
        """Return a copy with the secrets put back. `values` has them by their placeholders."""
        environment = {name: reveal(value, values) for name, value in self.environment.items()}
        command = [reveal(word, values) for word in self.command]
        return replace(self, command=command, environment=environment)

    def is_running(self, folder: Path) -> bool:
        """Return whether the command still runs, by its heartbeat and, on this host, its pid."""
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
    """Return whether a process has ended but is not reaped, which in a container it may never be.

    This runs inside training too, where psutil is not imported.
    """
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False
    after_the_name = status.rpartition(b") ")[2]
    return after_the_name.startswith(b"Z")


def _known_fields(cls: Any, note: Mapping[str, Any]) -> dict[str, Any]:
    return {known.name: note[known.name] for known in fields(cls) if known.name in note}
