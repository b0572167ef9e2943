"""Copies source files into a process's trace, and keeps the trace as private as they are."""

from pathlib import Path
from typing import Any

from ..format.permissions import EVERYONE, mode_for_copy
from ..format.vocabulary import Note
from .secrecy import secrets
from .stacks import Stack, read_source


class Sources:
    """Not thread-safe: the log calls it under its lock."""

    def __init__(self, writer: Any, folder: Path) -> None:
        self._writer, self._folder = writer, folder
        self._files: set[str] = set()

    def keep_files_of(self, kind: str, stack: Stack) -> None:
        """Call it before an event of this kind is first written with this stack."""
        for file, _, _ in stack:
            if file not in self._files:
                self._files.add(file)
                self._keep(Note.SOURCE, file)

    def keep_configs(self) -> None:
        """Call it before each commit."""

    def _keep(self, note: Note, file: str) -> None:
        if source := read_source(file):
            is_file = "sha256" in source  # and not a notebook's cell
            self._writer.restrict(mode_for_copy(file, self._folder) if is_file else EVERYONE)
            self._writer.add_note(note + file, secrets().hide_facts(source))
