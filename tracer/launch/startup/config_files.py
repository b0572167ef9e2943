"""Keeps copies of the configuration files that this process reads, until the recorder stores them.

A file is copied when it is read, since the next experiment may edit it while torch is still being
imported. A child process inherits the copies, because the parent of mp.spawn has no trace of its
own. `file_watch` reports the files, and `config_filter` says which of them hold settings.
"""

import contextlib
import os
import re
import stat
from collections import deque
from typing import Any

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.file_watch import watch_files

_PARENT_COPIES_VARIABLE = "RANKTRACE_CONFIGS"  # names a JSON file with the parent's copies

# These bound the memory and the time that a program which reads many files can cost.
_MAX_COPIES = 64
_MAX_PATHS_CONSIDERED = 10_000

# More JSON files than this, in one folder or with names that differ only in numbers, are a dataset.
_MAX_JSON_IN_FOLDER = 16
_MAX_JSON_IN_SERIES = 4

_SETTINGS_NAME = re.compile(r"conf|cfg|setting|param|option|args", re.IGNORECASE)


class ConfigFiles:
    """The config files of this process. The recorder reads and sets the public attributes."""

    def __init__(self) -> None:
        self.copies: dict[str, dict[str, Any]] = {}  # by path, each as its `source:` note
        self.unsaved: deque[str] = deque()  # paths that are new or changed since the last save
        self.has_trace = False  # whether the recorder has opened a trace in this process
        self.is_training = False  # from then on, most JSON files that are read are samples
        self._seen: set[str] = set()
        self._json_groups: dict[str, list[str]] = {}  # paths, by folder and by series
        self._launch_folder = ""
        self._working_folder = ""
        self._own_folders: tuple[str, ...] = ()  # ranktrace's own files are not the job's settings

    def watch(self, launch_folder: str, replay_folder: str = "") -> None:
        """Begin to copy config files. Each `ranktrace.record()` calls this, and starts afresh."""
        if not self._launch_folder:
            watch_files(self._on_open)
        self._launch_folder = launch_folder
        self.copies = {}
        self.is_training = False
        self._seen = set()
        self._json_groups = {}
        run_folder = os.path.dirname(os.path.dirname(launch_folder))
        self._own_folders = (f"{run_folder}/", f"{replay_folder or run_folder}/")
        try:
            self._working_folder = os.getcwd()
        except OSError:  # the working folder has been removed
            self._working_folder = "/"
        self._inherit_from_parent()

    def _on_open(self, given_path: str, is_writing: bool) -> None:
        try:
            from ranktrace._tracer.runtime.process.signals import handlers_deferred
        except ImportError:  # Python is shutting down
            return
        # Whatever goes wrong in here, the program's own call has succeeded.
        with handlers_deferred(), contextlib.suppress(Exception):
            self._note_access(os.path.abspath(given_path), is_writing)

    def _note_access(self, path: str, is_writing: bool) -> None:
        if path.startswith(self._own_folders):
            return
        if is_writing and path in self.copies:
            self._mark_rewritten(path)
        if path not in self._seen and len(self._seen) < _MAX_PATHS_CONSIDERED:
            self._seen.add(path)
            if not is_writing:
                self._copy_if_config(path)

    def _mark_rewritten(self, path: str) -> None:
        note = self.copies[path]
        if not note.get("rewritten"):
            note["rewritten"] = True
            self._mark_unsaved(path)

    def _copy_if_config(self, path: str) -> None:
        from ranktrace._tracer.launch.startup import config_filter

        if not config_filter.may_be_config(path, self._working_folder):
            return
        if path.lower().endswith(".json") and not config_filter.is_named_in_command(path):
            if self.is_training and not _SETTINGS_NAME.search(os.path.basename(path)):
                return  # most likely a sample
            if self._is_in_dataset(path):
                return
        if len(self.copies) >= _MAX_COPIES:
            return
        if note := _read_as_note(path):
            self.copies[path] = note
            self._mark_unsaved(path)

    def _is_in_dataset(self, path: str) -> bool:
        """Count a JSON file, and return whether its folder or its series has too many."""
        series = re.sub(r"[0-9]+", "#", path)
        folder_is_dataset = self._add_to_group(os.path.dirname(path), path, _MAX_JSON_IN_FOLDER)
        series_is_dataset = self._add_to_group(series, path, _MAX_JSON_IN_SERIES)
        return folder_is_dataset or series_is_dataset

    def _add_to_group(self, key: str, path: str, limit: int) -> bool:
        """Return whether the group is over `limit`, and if so drop the copies of its files."""
        group = self._json_groups.setdefault(key, [])
        group.append(path)
        if len(group) == limit + 1:
            for earlier in group:
                self.copies.pop(earlier, None)
            self._share_with_children()
        return len(group) > limit

    def _mark_unsaved(self, path: str) -> None:
        self.unsaved.append(path)
        self._share_with_children()

    def _share_with_children(self) -> None:
        """Write the copies to a file in the launch's folder, and name it in the environment."""
        # Training must not wait for the run's folder, and `ranktrace.record()` covers no child.
        if self.has_trace or variables.PARENT_KEY not in os.environ:
            return
        import json

        path = os.path.join(self._launch_folder, f"configs-{os.environ[variables.PARENT_KEY]}")
        descriptor = os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            json.dump(dict(self.copies), file)
        os.replace(f"{path}.tmp", path)
        os.environ[_PARENT_COPIES_VARIABLE] = path

    def _inherit_from_parent(self) -> None:
        path = os.environ.get(_PARENT_COPIES_VARIABLE, "")
        if os.path.dirname(path) != self._launch_folder:
            return
        import json

        with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            self.copies = json.load(file)


def _read_as_note(path: str) -> dict[str, Any] | None:
    """Return the file's `source:` note without secrets, or None if it holds no settings."""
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
