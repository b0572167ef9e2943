"""Stores the tokens and passwords of a recorded command outside its trace.

The trace holds only placeholders. The real values go to a file in the user's state folder that only
this user can read, from which the recorder and `trace replay` load them. The file is named after
the launch's entropy, which every process of the launch knows, in a replay too.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path


def state_folder() -> Path:
    """Return ranktrace's folder under XDG_STATE_HOME."""
    base = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME", "")))
    # The XDG specification calls a relative path invalid. It would differ in each working folder.
    if not base.is_absolute():
        base = Path.home() / ".local/state"
    return base / "ranktrace"


def save(entropy: str, secrets: Mapping[str, str]) -> None:
    """Store a launch's secrets, which are given by their placeholders.

    A failure is ignored, since a replay then says which values it lacks.
    """
    if not secrets:
        return
    with contextlib.suppress(OSError, RuntimeError):
        path = _secrets_file(entropy)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "x", opener=_open_privately) as file:
            json.dump(dict(secrets), file)


def load(entropy: str) -> dict[str, str]:
    """Return a launch's secrets by their placeholders, or nothing if they cannot be read."""
    try:
        stored = json.loads(_secrets_file(entropy).read_text())
        return {placeholder: str(value) for placeholder, value in stored.items()}
    except (OSError, RuntimeError, ValueError, AttributeError):
        return {}


def forget(entropy: str) -> None:
    """Delete the secrets of a launch whose run is not kept."""
    with contextlib.suppress(OSError, RuntimeError):
        _secrets_file(entropy).unlink()


def _secrets_file(entropy: str) -> Path:
    return state_folder() / "secrets" / hashlib.sha256(ascii(entropy).encode()).hexdigest()


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
