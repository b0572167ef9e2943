"""Remembers which commands this user recorded here, since a trace from elsewhere can name any."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from tracer.format.launch import Launch


def remember(launch: Launch) -> None:
    """Without a place to write, replay will merely ask."""
    with contextlib.suppress(OSError, RuntimeError):
        mark = _mark(launch)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def is_own(launch: Launch) -> bool:
    try:
        return _mark(launch).exists()
    except (OSError, RuntimeError):
        return False


def _mark(launch: Launch) -> Path:
    """Named by all that decides what runs, so that an edited trace is no longer one's own."""
    facts = json.dumps([launch.id, launch.command, launch.cwd, launch.environment], sort_keys=True)
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "ranktrace" / "recorded" / hashlib.sha256(facts.encode()).hexdigest()
