"""Compares the files that two runs read: the keys of configuration files, and the source code."""

from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ranktrace._analyzer.diff.sections import SetupDifference
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.secrets.config_changes import config_changes
from ranktrace._tracer.format.vocabulary import Note

_MAX_KEYS_PER_FILE = 20
_DIGEST_CHARACTERS = 12

_SourceNote = Mapping[str, Any]  # what a trace keeps of one file


class RunFiles(NamedTuple):
    """The files that one rank of a run has read."""

    run: Run
    rank: Rank

    @property
    def paths(self) -> list[str]:
        return list(self.rank.file.named_notes(Note.SOURCE))

    def short_name(self, path: str) -> str:
        """Return a name that is short enough to be the same in two checkouts."""
        short = PurePosixPath(self.run.short_path(path))
        return "/".join(short.parts[-2:]) if short.is_absolute() else str(short)

    def configs(self) -> dict[str, _SourceNote]:
        """Return the configuration files by short name, or by path where that name is taken."""
        configs: dict[str, _SourceNote] = {}
        for path in self.paths:
            note = self.rank.file.note(Note.SOURCE + path)
            if note and note.get("config"):
                name = self.short_name(path)
                configs[path if name in configs else name] = note
        return configs


def config_differences(our_files: RunFiles, their_files: RunFiles) -> Iterator[SetupDifference]:
    """Yield the keys that differ between configuration files, and the files only one run read."""
    ours, theirs = our_files.configs(), their_files.configs()
    if not ours or not theirs:  # one trace may be of a release that kept none
        return
    # Files are taken out of the two dictionaries as they are paired.
    for name in list(ours):
        if name in theirs:
            yield from _changed_keys(name, name, ours.pop(name), theirs.pop(name))
    for name in list(ours):
        if other := _read_instead(name, theirs, is_last=len(ours) == 1):
            yield from _changed_keys(f"{name} / {other}", name, ours.pop(name), theirs.pop(other))
    for name in ours:
        yield SetupDifference("config", name, "read", None)
    for name in theirs:
        yield SetupDifference("config", name, None, "read")


def _read_instead(name: str, theirs: Collection[str], *, is_last: bool) -> str | None:
    """Return the file that the other run read instead, as `big.yaml` for `small.yaml`.

    It is the only one with the same file name, or else in the same folder. For our last unpaired
    file, the only one of the same format will do.
    """
    path = PurePosixPath(name)
    same_format = [other for other in theirs if PurePosixPath(other).suffix == path.suffix]
    same_folder = [other for other in same_format if PurePosixPath(other).parent == path.parent]
    same_name = [other for other in same_format if PurePosixPath(other).name == path.name]
    if len(same_name) == 1:
        return same_name[0]
    if len(same_folder) == 1:
        return same_folder[0]
    if is_last and len(same_format) == 1:
        return same_format[0]
    return None


def _changed_keys(
    label: str, file: str, ours: _SourceNote, theirs: _SourceNote
) -> Iterator[SetupDifference]:
    if not ours.get("text") or not theirs.get("text"):  # a run was packed without its source
        a, b = _short_digest(ours), _short_digest(theirs)
        if a != b:
            yield SetupDifference("config", label, f"sha256 {a}", f"sha256 {b}")
        return
    changes = config_changes(ours["text"], theirs["text"], file)
    for key, before, after in changes[:_MAX_KEYS_PER_FILE]:
        yield SetupDifference("config", f"{label}: {key}", before, after)
    if more := changes[_MAX_KEYS_PER_FILE:]:
        yield SetupDifference("config", f"{label}: {counted(len(more), 'more key')}", "...", "...")


def source_differences(ours: RunFiles, theirs: RunFiles) -> Iterator[SetupDifference]:
    """Yield the first edited line of each source file that both runs executed."""
    our_paths = {ours.short_name(path): path for path in ours.paths}
    their_paths = {theirs.short_name(path): path for path in theirs.paths}
    for name, our_path in our_paths.items():
        if name not in their_paths:
            continue
        our_note = ours.run.source(our_path) or {}
        if our_note.get("config"):
            continue
        our_lines = ours.run.source_lines(our_path)
        their_lines = theirs.run.source_lines(their_paths[name])
        if not our_lines or not their_lines:  # a run was packed without its source
            a = _short_digest(our_note)
            b = _short_digest(theirs.run.source(their_paths[name]) or {})
            if a and b and a != b:
                yield SetupDifference("source", name, f"sha256 {a}", f"sha256 {b}")
        elif our_lines != their_lines:
            yield _first_edit(name, our_lines, their_lines)


def _first_edit(name: str, ours: list[str], theirs: list[str]) -> SetupDifference:
    opcodes = SequenceMatcher(None, ours, theirs).get_opcodes()
    first, *others = [ranges for tag, *ranges in opcodes if tag != "equal"]
    our_start, our_end, their_start, their_end = first
    more = f" and {counted(len(others), 'more place')}" if others else ""
    return SetupDifference(
        "source",
        f"{name}:{our_start + 1}{more}",
        _first_text(ours[our_start:our_end]),
        _first_text(theirs[their_start:their_end]),
    )


def _first_text(lines: list[str]) -> str | None:
    for line in lines:
        if line.strip():
            return line.strip()
    return None


def _short_digest(note: _SourceNote) -> str:
    return str(note.get("sha256", ""))[:_DIGEST_CHARACTERS]
