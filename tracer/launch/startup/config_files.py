"""Holds the configuration files that this process has read, until its trace takes them.

A file is copied when it is read, since the next experiment may edit it while torch is still being
imported. A child process inherits the copies, because the parent of mp.spawn has no trace.
"""

import contextlib
import os
import re
import stat
from collections import deque
from typing import Any

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.file_watch import watch_files

_LISTING_VARIABLE = "RANKTRACE_CONFIGS"  # names a file with the parent's copies
_MOST_FILES, _MOST_PATHS = 64, 10_000
# More JSON files than this, in one folder or with one name but for numbers, are a dataset.
_MOST_IN_A_FOLDER, _MOST_IN_A_SERIES = 16, 4
_SAYS_SETTINGS = re.compile(r"conf|cfg|setting|param|option|args", re.IGNORECASE)


class ConfigFiles:
    def __init__(self) -> None:
        self.copies: dict[str, dict[str, Any]] = {}  # the `source:` notes, by path
        self.unsaved: deque[str] = deque()  # paths that are new or changed since the trace looked
        self.has_trace = self.is_training = False
        self._seen: set[str] = set()
        self._groups: dict[str, list[str]] = {}
        self._folder = self._working_folder = ""
        self._ours: tuple[str, ...] = ()

    def watch(self, folder: str, replay_folder: str = "") -> None:
        """`folder` is the launch's."""
        if not self._folder:
            watch_files(self._on_open)
        run = os.path.dirname(os.path.dirname(folder))
        self._folder, self._working_folder = folder, "/"
        self.copies, self._seen, self._groups = {}, set(), {}  # `ranktrace.record()` may recur
        self.is_training = False
        self._ours = (f"{run}/", f"{replay_folder or run}/")
        with contextlib.suppress(OSError):  # the working folder may have been removed
            self._working_folder = os.getcwd()
        self._inherit()

    def _on_open(self, given: str, is_writing: bool) -> None:
        try:
            from ranktrace._tracer.runtime.process.signals import handlers_deferred
        except ImportError:  # Python is shutting down
            return
        # Whatever goes wrong in here, the program's own call has succeeded.
        with handlers_deferred(), contextlib.suppress(Exception):
            self._note_access(os.path.abspath(given), is_writing)

    def _note_access(self, path: str, is_writing: bool) -> None:
        if path.startswith(self._ours):
            return
        if is_writing and path in self.copies:
            self._mark_rewritten(path)
        if path not in self._seen and len(self._seen) < _MOST_PATHS:
            self._seen.add(path)
            if not is_writing:
                self._consider(path)

    def _mark_rewritten(self, path: str) -> None:
        note = self.copies[path]
        if not note.get("rewritten"):
            note["rewritten"] = True
            self._announce(path)

    def _consider(self, path: str) -> None:
        from ranktrace._tracer.launch.startup.config_filter import (
            is_named_in_command,
            may_be_config,
        )

        if not may_be_config(path, self._working_folder):
            return
        if path.lower().endswith(".json") and not is_named_in_command(path):
            if self.is_training and not _SAYS_SETTINGS.search(os.path.basename(path)):
                return  # most likely a sample
            if self._is_in_dataset(path):
                return
        if len(self.copies) < _MOST_FILES and (copy := _copy_of(path)):
            self.copies[path] = copy
            self._announce(path)

    def _is_in_dataset(self, path: str) -> bool:
        """Once that shows, the copies of the dataset's earlier files are dropped too."""
        series = re.sub(r"[0-9]+", "#", path)
        found = False
        for key, most in ((os.path.dirname(path), _MOST_IN_A_FOLDER), (series, _MOST_IN_A_SERIES)):
            group = self._groups.setdefault(key, [])
            group.append(path)
            found |= len(group) > most
            if len(group) == most + 1:
                for earlier in group:
                    self.copies.pop(earlier, None)
                self._pass_on()
        return found

    def _announce(self, path: str) -> None:
        self.unsaved.append(path)
        self._pass_on()

    def _pass_on(self) -> None:
        # Training must not wait for the run's folder, and `ranktrace.record()` covers no child.
        if self.has_trace or variables.PARENT_KEY not in os.environ:
            return
        import json

        listing = os.path.join(self._folder, f"configs-{os.environ[variables.PARENT_KEY]}")
        descriptor = os.open(f"{listing}.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            json.dump(dict(self.copies), file)
        os.replace(f"{listing}.tmp", listing)
        os.environ[_LISTING_VARIABLE] = listing

    def _inherit(self) -> None:
        listing = os.environ.get(_LISTING_VARIABLE, "")
        if os.path.dirname(listing) == self._folder:
            import json

            with contextlib.suppress(OSError, ValueError), open(listing, encoding="utf-8") as file:
                self.copies = json.load(file)


def _copy_of(path: str) -> dict[str, Any] | None:
    from pathlib import Path

    from ranktrace._tracer.format.secrets.config_secrets import (
        LARGEST_CONFIG,
        config_hash,
        without_secrets,
    )
    from ranktrace._tracer.launch.startup.config_filter import holds_settings
    from ranktrace._tracer.runtime.process.secrecy import secrets

    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= LARGEST_CONFIG:
        return None  # reading a pipe would take its content from the program
    text = Path(path).read_bytes().decode()
    if not holds_settings(text, path):
        return None
    return {
        "text": without_secrets(text, path, secrets()),
        "sha256": config_hash(text, path),
        "config": True,
        "modified": status.st_mtime,
    }


config_files = ConfigFiles()
