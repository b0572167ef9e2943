"""Copies source and configuration into a process's trace, which stays as private as they are."""

from collections import defaultdict

from ranktrace._tracer.format.locations import loop_name
from ranktrace._tracer.format.vocabulary import Kind, Note
from ranktrace._tracer.format.writing.writer import Writer
from ranktrace._tracer.launch.startup.config_files import config_files
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import (
    Frame,
    Stack,
    is_launcher_script,
    library_files,
    loop_lines,
    read_source,
)

# A line of the user's under which two of these happen has handed over the loop.
_PARTS_OF_A_LOOP = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


class SourceCopier:
    """Not thread-safe: the log calls it under its lock."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._kept: set[str] = set()  # files, with their text
        self._marked: set[str] = set()  # the keys of `library:` and `loop:` notes
        # By the user's line: what has happened under it, and the packages' files that it called.
        self._kinds: dict[Frame, set[str]] = defaultdict(set)
        self._libraries: dict[Frame, set[str]] = defaultdict(set)
        config_files.has_trace = True
        config_files.unsaved.clear()
        config_files.unsaved.extend(list(config_files.copies))

    def keep_files_of(self, kind: str, stack: Stack) -> None:
        """Call it before an event of this kind is first written with this stack."""
        users = stack
        if (innermost := stack[0][0]) in library_files:
            users = stack[1:]
            self._mark(Note.LIBRARY + innermost)
            if users:
                self._libraries[users[0]].add(innermost)
            else:
                self._keep(Note.LIBRARY, innermost)
        if kind in _PARTS_OF_A_LOOP:
            config_files.is_training = True
            for frame in users:
                self._kinds[frame].add(kind)
        for frame in users:
            self._keep(Note.SOURCE, frame[0])
            is_loop = len(self._kinds[frame]) >= 2
            if self._libraries[frame] and (is_loop or _is_crash_in_set_up(kind, users)):
                self._keep_loop(frame)

    def keep_configs(self) -> None:
        """Call it before each commit."""
        while config_files.unsaved:
            path = config_files.unsaved.popleft()
            if note := config_files.copies.get(path):
                self._writer.restrict_like(path)
                self._writer.add_note(Note.SOURCE + path, secrets().hide_facts(note))

    def _keep_loop(self, caller: Frame) -> None:
        loop_lines.add(loop_name(caller))
        self._mark(Note.LOOP + loop_name(caller))
        for file in self._libraries[caller]:
            self._keep(Note.LIBRARY, file)

    def _mark(self, key: str) -> None:
        if key not in self._marked:
            self._marked.add(key)
            self._writer.add_note(key, {})

    def _keep(self, note: Note, file: str) -> None:
        if file in self._kept:
            return
        self._kept.add(file)
        if source := read_source(file):
            if "sha256" in source:  # a notebook's cell has no file
                self._writer.restrict_like(file)
            if note is Note.LIBRARY:  # a hash would make two programs seem to share source
                source = {"text": source["text"]}
            self._writer.add_note(note + file, secrets().hide_facts(source))


def _is_crash_in_set_up(kind: str, users: Stack) -> bool:
    """Of a trainer that a console script has started, before its loop could show."""
    return kind == Kind.EXCEPTION and len(users) == 1 and is_launcher_script()
