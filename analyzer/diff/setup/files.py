"""The settings that differ between the configuration files that two runs read."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from ranktrace._analyzer.diff.sections import SetupDifference
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.secrets.config_changes import config_changes
from ranktrace._tracer.format.vocabulary import Note

_MOST_KEYS = 20  # of one file

_Configs = dict[str, dict[str, Any]]  # notes, by the file's short name


def config_differences(
    runs: tuple[Run, Run], ranks: tuple[Rank, Rank]
) -> Iterator[SetupDifference]:
    ours, theirs = _configs(runs[0], ranks[0]), _configs(runs[1], ranks[1])
    if not ours or not theirs:  # one may be of a release that kept none
        return
    for name in list(ours):
        if name in theirs:
            yield from _differences(name, name, ours.pop(name), theirs.pop(name))
    for name in list(ours):
        if other := _counterpart(name, ours, theirs):
            yield from _differences(f"{name} / {other}", name, ours.pop(name), theirs.pop(other))
    for name in ours:
        yield SetupDifference("config", name, "read", None)
    for name in theirs:
        yield SetupDifference("config", name, None, "read")


def file_name(run: Run, file: str) -> str:
    """Short enough to be the same in two checkouts."""
    path = PurePosixPath(run.short_path(file))
    return "/".join(path.parts[-2:]) if path.is_absolute() else str(path)


def _configs(run: Run, rank: Rank) -> _Configs:
    configs = {}
    for file in rank.file.named_notes(Note.SOURCE):
        note = rank.file.note(Note.SOURCE + file) or {}
        if note.get("config"):
            name = file_name(run, file)
            configs[file if name in configs else name] = note
    return configs


def _counterpart(name: str, ours: _Configs, theirs: _Configs) -> str | None:
    """The file that the other run read instead, as with `--config big.yaml` for `small.yaml`."""
    path = PurePosixPath(name)
    same_format = [other for other in theirs if PurePosixPath(other).suffix == path.suffix]
    same_folder = [other for other in same_format if PurePosixPath(other).parent == path.parent]
    same_name = [other for other in same_format if PurePosixPath(other).name == path.name]
    for candidates in (same_name, same_folder, same_format if len(ours) == 1 else []):
        if len(candidates) == 1:
            return candidates[0]
    return None


def _differences(
    label: str, file: str, ours: dict[str, Any], theirs: dict[str, Any]
) -> Iterator[SetupDifference]:
    if not ours.get("text") or not theirs.get("text"):  # packed without its source
        digests = [f"sha256 {note.get('sha256', '')}"[:19] for note in (ours, theirs)]
        if digests[0] != digests[1]:
            yield SetupDifference("config", label, *digests)
        return
    changes = config_changes(ours["text"], theirs["text"], file)
    for key, before, after in changes[:_MOST_KEYS]:
        yield SetupDifference("config", f"{label}: {key}", before, after)
    if more := changes[_MOST_KEYS:]:
        yield SetupDifference("config", f"{label}: {counted(len(more), 'more key')}", "...", "...")
