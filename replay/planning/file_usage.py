"""The evidence on which `leftovers.py` judges a file.

That is what the trace says the run read and wrote, what the file's name suggests, and when the file
was created.
"""

import ctypes
import functools
import os
import re
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Note

_HANDWRITTEN = re.compile(
    r".*\.(pyi?|ipynb|sh|sbatch|c|cc|cpp|cu|h|so|md|txt|ya?ml|json|jsonnet|toml|ini|cfg|conf|gin)"
    r"|\.env.*|Makefile"
)
_CHECKPOINT_WORDS = re.compile(
    r"checkpoint|ckpt|snapshot|resume|progress|(^|[^a-z])(last|latest|state)([^a-z]|$)"
    r"|(step|epoch|iter)[a-z]*[-_=.]?[0-9]",
    re.IGNORECASE,
)
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_TEMPORARY_PART = re.compile(r"[-_.](tmp|temp|part|partial|new|incomplete)\b|^\.?(tmp|temp)[-_.]")

# For Linux's statx(2).
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX_SIZE = 256
_STATX_BTIME_OFFSET = 80


class FileUsage:
    """The paths that a run used. All are absolute, and their folders are free of links."""

    def __init__(self, run: Run) -> None:
        self.saved: set[str] = set()
        self.inputs: set[str] = set()  # loaded before the same rank saved them
        self.initial_inputs: set[str] = set()  # the inputs that were loaded before training
        self.resumed_from: set[str] = set()  # the initial inputs that look like checkpoints
        self.sources: set[str] = set()
        self.working_folders: set[str] = set()
        self.named: set[str] = set()  # on a command line
        self._prepared: set[str] = set()  # saved before training, by one rank for the others
        for launch in run.launches:
            self._add_command(launch.cwd, launch.command)
        for rank in run.ranks.values():
            self._add_command(rank.process.get("cwd", "/"), rank.process.get("argv", []))
            self._add_sources(rank)
            self._add_saves_and_loads(rank)
        self.initial_inputs -= self._prepared
        self.checkpoints = self.saved | self.resumed_from

    def _add_command(self, cwd: str, command: Sequence[str]) -> None:
        self.working_folders.add(os.path.realpath(cwd))
        for argument in command[1:]:
            for word in {argument, *argument.split()}:  # an argument may be a shell's command line
                value = word.rpartition("=")[2]
                if value and "\0" not in value and os.path.exists(os.path.join(cwd, value)):
                    self.named.add(os.path.realpath(os.path.join(cwd, value)))

    def _add_sources(self, rank: Rank) -> None:
        for file in rank.file.named_notes(Note.SOURCE):
            if not file.lower().endswith(_CONFIG_SUFFIXES):  # those may lie among the outputs
                self.sources.add(_resolve_folder(file))

    def _add_saves_and_loads(self, rank: Rank) -> None:
        saved: set[str] = set()
        inputs: set[str] = set()
        calls = [*rank.of_kind(Kind.SAVE_FILE), *rank.of_kind(Kind.LOAD_FILE)]
        for call in sorted(calls, key=lambda call: call.seq):
            path = _resolve_folder(call.details["path"])
            if call.kind == Kind.SAVE_FILE:
                names = {path, _final_name(path)}
                saved |= names
                if call.step == 0 and inputs.isdisjoint(names):
                    self._prepared |= names
            elif path not in saved:
                inputs.add(path)
                if call.step == 0:
                    self.initial_inputs.add(path)
                    if call.details.get("optimizer_state") or _has_checkpoint_words(path):
                        self.resumed_from.add(path)
        self.saved |= saved
        self.inputs |= inputs


def is_handwritten_name(name: str) -> bool:
    """Whether it is a source or settings file. Editors and git create those anew on each change."""
    is_text = name.endswith((".json", ".txt"))
    is_progress_marker = is_text and is_checkpoint_name(name) and "conf" not in name
    return bool(_HANDWRITTEN.fullmatch(name)) and not is_progress_marker


def is_checkpoint_name(name: str) -> bool:
    """Whether a file's or a folder's name suggests that a script could resume from it."""
    return name.endswith(_WEIGHTS_SUFFIXES) or bool(_CHECKPOINT_WORDS.search(name))


def numbered_series(path: str) -> tuple[str, str] | None:
    """Return the folder and pattern that step_100.pt and step_300.pt share; None without digits."""
    folder, name = os.path.split(path)
    pattern, count = _NUMBER.subn("#", name)
    return (folder, pattern) if count else None


def birth_time(path: str) -> float | None:
    """Return when a path was created, which `os.stat` does not say on Linux.

    It is None where the file system does not keep that, as NFS and Lustre may not.
    """
    statx = _statx()
    if statx is None:
        return None
    status = ctypes.create_string_buffer(_STATX_SIZE)
    if statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, status) != 0:
        return None
    (known_fields,) = struct.unpack_from("I", status)
    seconds, nanoseconds = struct.unpack_from("qI", status, _STATX_BTIME_OFFSET)
    if not known_fields & _STATX_BTIME or not seconds:
        return None
    return float(seconds + nanoseconds / 1e9)


@functools.cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def _resolve_folder(path: str) -> str:
    """Resolve the links in a path's folder, but not the last part, which may be a link to hide."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _has_checkpoint_words(path: str) -> bool:
    """Whether the file's name, or its folder's, has a word such as "checkpoint" or "last"."""
    return any(_CHECKPOINT_WORDS.search(name) for name in Path(path).parts[-2:])


def _final_name(path: str) -> str:
    """Return last.pt for last.pt.tmp, since careful scripts save to the one and then rename it."""
    *parents, folder, name = path.split("/")
    return "/".join([*parents, folder.removesuffix(".tmp"), _TEMPORARY_PART.sub("", name) or name])
