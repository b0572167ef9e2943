"""A run's recorded configuration files, beside the files as they are today."""

import os
from collections.abc import Mapping
from typing import Any

from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.secrets.config_changes import config_changes
from ranktrace._tracer.format.secrets.config_secrets import (
    LARGEST_CONFIG,
    config_hash,
    with_secrets,
    without_secrets,
)
from ranktrace._tracer.format.secrets.redaction import Secrets, placeholders_in
from ranktrace._tracer.format.vocabulary import Note


def is_config(run: Run, file: str) -> bool:
    return bool((run.source(file) or {}).get("config"))


def is_written_by_job(run: Run, file: str) -> bool:
    """Such a file is no source: a replay writes it again, and a change to it is no edit."""
    if not is_config(run, file):
        return False
    began = min((launch.started for launch in run.launches), default=0.0)
    for rank in run.ranks.values():
        note = rank.file.note(Note.SOURCE + file) or {}
        if note.get("rewritten") or note.get("modified", 0.0) > began:
            return True
    return False


def config_has_changed(file: str, note: Mapping[str, Any]) -> bool:
    """A new value of a secret is no change."""
    return config_hash(_text_today(file), file) != str(note["sha256"])


def describe_changes(run: Run, file: str) -> str:
    """As in `dropout was 0.1 and is 0.3`. Empty if it is no config, or either text is missing."""
    recorded = (run.source(file) or {}).get("text")
    if not is_config(run, file) or not recorded or not (today := _text_today(file)):
        return ""
    secrets = Secrets()
    secrets.learn((), os.environ)
    phrases = []
    for key, before, after in config_changes(recorded, without_secrets(today, file, secrets), file):
        if "REDACTED" not in (before or ""):
            phrases.append(f"{key} was {before or 'not set'} and is {after or 'not set'}")
        else:  # today's value may be a secret that only the recorded process knew as one
            phrases.append(f"{key} is different")
    return some_of(phrases, 5) if phrases else ""


def config_to_run(run: Run, file: str, known: Mapping[str, str]) -> bytes:
    """The recorded text with its secrets put back. A placeholder must never stand in for one."""
    recorded = (run.source(file) or {}).get("text", "")
    text, lacking = with_secrets(recorded, file, _text_today(file), known)
    if lacking:
        names = some_of(placeholders_in(lacking), 5)
        raise TraceError(
            f"the recorded {run.short_path(file)} has {names} in place of a secret, and today's "
            "file has none under that key; set the environment variable of that name"
        )
    return text.encode(errors="replace")


def _text_today(file: str) -> str:
    """Empty if it is gone, or is not a file that the recorder would keep."""
    try:
        if not os.path.isfile(file) or os.path.getsize(file) > LARGEST_CONFIG:
            return ""
        with open(file, "rb") as present:
            return present.read(LARGEST_CONFIG).decode()
    except (OSError, ValueError):
        return ""
