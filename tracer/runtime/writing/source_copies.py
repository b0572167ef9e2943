"""Copies source and configuration files into a process's trace, so that reports can quote them.

The user's files are copied when a stack first names them. An installed package's file is copied
only if that package runs the training loop. The trace is made as private as the copied files are.
"""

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

_LOOP_KINDS = (Kind.BATCH, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
# A line of the user's below which this many of those kinds happen, such as `trainer.fit()`, has
# handed the training loop over to a library.
_KINDS_IN_A_LOOP = 2


class SourceCopier:
    """Adds files to the trace as notes. It is not thread-safe: `TraceLog` calls it under a lock."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._copied_files: set[str] = set()
        self._marked_keys: set[str] = set()  # of the `library:` and `loop:` notes
        # By the user's line: what has happened below it, and the packages' files that it called.
        self._kinds: dict[Frame, set[str]] = defaultdict(set)
        self._libraries: dict[Frame, set[str]] = defaultdict(set)
        config_files.has_trace = True
        config_files.unsaved.clear()
        config_files.unsaved.extend(list(config_files.copies))

    def keep_files_of(self, kind: str, stack: Stack) -> None:
        """Copy the files that a stack needs, before it is first written with this kind of event."""
        innermost_file, _, _ = stack[0]
        user_frames = stack
        if innermost_file in library_files:
            user_frames = stack[1:]
            self._mark(Note.LIBRARY + innermost_file)
            if user_frames:
                self._libraries[user_frames[0]].add(innermost_file)
            else:
                self._copy(Note.LIBRARY, innermost_file)
        if kind in _LOOP_KINDS:
            config_files.is_training = True
            for frame in user_frames:
                self._kinds[frame].add(kind)
        for frame in user_frames:
            file, _, _ = frame
            self._copy(Note.SOURCE, file)
            is_loop = len(self._kinds[frame]) >= _KINDS_IN_A_LOOP
            if self._libraries[frame] and (is_loop or _is_trainer_crash(kind, user_frames)):
                self._keep_loop(frame)

    def keep_configs(self) -> None:
        """Store the configuration files that the program has read since the last commit."""
        while config_files.unsaved:
            path = config_files.unsaved.popleft()
            if note := config_files.copies.get(path):
                self._writer.restrict_like(path)
                self._writer.add_note(Note.SOURCE + path, secrets().hide_in_fields(note))

    def _keep_loop(self, caller: Frame) -> None:
        loop_lines.add(loop_name(caller))
        self._mark(Note.LOOP + loop_name(caller))
        for file in self._libraries[caller]:
            self._copy(Note.LIBRARY, file)

    def _mark(self, key: str) -> None:
        if key not in self._marked_keys:
            self._marked_keys.add(key)
            self._writer.add_note(key, {})

    def _copy(self, note: Note, file: str) -> None:
        if file in self._copied_files:
            return
        self._copied_files.add(file)
        source = read_source(file)
        if not source:
            return
        if "sha256" in source:  # a notebook's cell has no file
            self._writer.restrict_like(file)
        if note is Note.LIBRARY:  # a hash would make two programs seem to share source
            source = {"text": source["text"]}
        self._writer.add_note(note + file, secrets().hide_in_fields(source))


def _is_trainer_crash(kind: str, user_frames: Stack) -> bool:
    """Return whether a trainer that a console script started has crashed before its loop ran."""
    return kind == Kind.EXCEPTION and len(user_frames) == 1 and is_launcher_script()
