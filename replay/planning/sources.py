"""Compares a run's recorded source and configuration files with the files as they are today.

This happens before the user is asked about a foreign trace, which can name any file. So no more of
a file is read than the recorder would have kept.
"""

import hashlib
import io
import os
import tokenize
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

_MAX_SOURCE_BYTES = 1 << 20  # the recorder keeps no larger file


def changed_source_files(run: Run) -> list[str]:
    """Return the recorded source and configuration files that someone has changed since."""
    files: dict[str, None] = {}
    for rank in run.ranks.values():
        files |= dict.fromkeys(rank.file.named_notes(Note.SOURCE))
    changed = [file for file in files if has_changed(file, run.source(file) or {})]
    return [file for file in changed if not _is_written_by_job(run, file)]


def has_changed(file: str, source: Mapping[str, Any]) -> bool:
    """Whether a file differs from its recorded note. A new value of a secret is no change."""
    if source.get("sha256") is None:  # a notebook's cell
        return False
    if source.get("config"):
        return config_hash(_config_text_today(file), file) != str(source["sha256"])
    content = _read_small_file(file, _MAX_SOURCE_BYTES)
    return content is None or hashlib.sha256(content).hexdigest() != source["sha256"]


def is_config_file(run: Run, file: str) -> bool:
    """Whether a recorded file holds settings, and not Python source."""
    return bool((run.source(file) or {}).get("config"))


def describe_config_changes(run: Run, file: str) -> str:
    """Return a phrase such as "dropout was 0.1 and is 0.3".

    It is empty if the file is no configuration file, or if either text is missing.
    """
    recorded = (run.source(file) or {}).get("text")
    if not recorded or not is_config_file(run, file):
        return ""
    today = _config_text_today(file)
    if not today:
        return ""
    secrets = Secrets()
    secrets.learn((), os.environ)
    phrases = []
    for key, before, after in config_changes(recorded, without_secrets(today, file, secrets), file):
        if "REDACTED" in (before or ""):
            # Today's value may be a secret that only the recorded process knew to be one.
            phrases.append(f"{key} is different")
        else:
            phrases.append(f"{key} was {before or 'not set'} and is {after or 'not set'}")
    return some_of(phrases, 5) if phrases else ""


def recorded_source_bytes(run: Run, file: str) -> bytes | None:
    """Return a Python file's recorded text in the encoding that it declares, if that works."""
    text: str = (run.source(file) or {})["text"]
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
        return text.encode(encoding)
    except (SyntaxError, ValueError):
        return None


def recorded_config_bytes(run: Run, file: str, secrets: Mapping[str, str]) -> bytes:
    """Return a configuration file's recorded text, with its secrets put back.

    Raise TraceError if one is missing, since a placeholder must never be used as a secret.
    """
    recorded = (run.source(file) or {}).get("text", "")
    text, lacking = with_secrets(recorded, file, _config_text_today(file), secrets)
    if lacking:
        names = some_of(placeholders_in(lacking), 5)
        raise TraceError(
            f"the recorded {run.short_path(file)} has {names} in place of a secret, and today's "
            "file has none under that key; set the environment variable of that name"
        )
    return text.encode(errors="replace")


def _is_written_by_job(run: Run, file: str) -> bool:
    """Whether the job wrote this configuration file itself, as a replay will do again."""
    if not is_config_file(run, file):
        return False
    began = min((launch.started for launch in run.launches), default=0.0)
    for rank in run.ranks.values():
        note = rank.file.note(Note.SOURCE + file) or {}
        if note.get("rewritten") or note.get("modified", 0.0) > began:
            return True
    return False


def _config_text_today(file: str) -> str:
    """Return an empty text if the file is gone, or is not one that the recorder would keep."""
    try:
        return (_read_small_file(file, LARGEST_CONFIG) or b"").decode()
    except UnicodeDecodeError:
        return ""


def _read_small_file(file: str, limit: int) -> bytes | None:
    """Return None unless it is a readable, regular file of at most `limit` bytes."""
    try:
        if not os.path.isfile(file) or os.path.getsize(file) > limit:
            return None
        with open(file, "rb") as stream:
            # Not up to `limit`: a file in /proc has the size 0, and reading it may block.
            return stream.read(os.path.getsize(file))
    except OSError:
        return None
