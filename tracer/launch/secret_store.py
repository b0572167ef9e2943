"""Keeps the secrets of a recorded command out of its trace, where only this user can read them.

They go by the launch's entropy, which each of its processes knows, and a replay's too.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path


def state_folder() -> Path:
    base = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME", "")))
    if not base.is_absolute():  # the specification calls that invalid, and each folder would differ
        base = Path.home() / ".local/state"
    return base / "ranktrace"


def save(entropy: str, values: Mapping[str, str]) -> None:
    """Without a place to write, a replay will say what it lacks."""
    if values:
        with contextlib.suppress(OSError, RuntimeError):
            (path := _file(entropy)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                json.dump(dict(values), file)


def load(entropy: str) -> dict[str, str]:
    """By their placeholders."""
    try:
        return {name: str(value) for name, value in json.loads(_file(entropy).read_text()).items()}
    except (OSError, RuntimeError, ValueError, AttributeError):
        return {}


def _file(entropy: str) -> Path:
    return state_folder() / "secrets" / hashlib.sha256(ascii(entropy).encode()).hexdigest()
