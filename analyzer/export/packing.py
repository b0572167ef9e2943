"""Makes one archive of a run, to share. In it, every process is a finished file."""

import os
import stat
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from ranktrace._analyzer.check.config import ignore_comments
from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.opening import open_process, open_run, verifying_all_rows
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.permissions import EVERYONE, OWNER, mode_for_traces
from ranktrace._tracer.format.launch import LAUNCH_FILE
from ranktrace._tracer.format.maintenance.redacted_copy import (
    copy_trace,
    tensor_file_without_secrets,
)
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.salvage import salvage
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.secrets.seeds import SeedHider
from ranktrace._tracer.format.tensor_files import TensorFilePurpose, tensor_files_in
from ranktrace._tracer.format.vocabulary import Note

_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
_Add = Callable[[Path, str, int], None]  # a file, and its name and mode in the archive


@dataclass
class PackContents:
    """What a run has, whether or not it was packed."""

    archive: Path
    folder: str  # that it unpacks into
    damage: list[str]  # goes into the archive, which must not seem whole
    processes: int = 0
    sources: set[str] = field(default_factory=set)
    bundles: Counter[TensorFilePurpose] = field(default_factory=Counter)
    others: list[str] = field(default_factory=list)  # no part of the recording, such as capsules
    warnings: list[str] = field(default_factory=list)


def pack(
    run: Path, output: Path | None, *, tensors: bool, source: bool, force: bool
) -> PackContents:
    with verifying_all_rows():
        opened = open_run(run)
    secrets = Secrets(next(iter(opened.ranks.values())).file.secrets.values)
    secrets.learn((), os.environ)
    name = secrets.hide_values(run.resolve().name) or "run"
    target = output or _default_target(run, name)
    _require_free(target, run, force)
    mode = OWNER if tensors else EVERYONE
    while True:
        live, contents = layout.segment_folders(run), PackContents(target, name, [*opened.damage])
        try:
            with (
                atomic_output(target, run, f"{name}.tar.gz", mode=mode) as stream,
                _archive(stream, target) as add,
                tempfile.TemporaryDirectory(prefix=".pack-", dir=target.parent) as scratch,
            ):
                _Packer(run, contents, add, Path(scratch), tensors, source).add_run()
                _require_unfinished(live)
            return contents
        except TraceError:
            if all(map(layout.holds_segments, live)):  # else they were compacted just now
                raise


def _default_target(run: Path, name: str) -> Path:
    is_inside = Path.cwd().is_relative_to(run.resolve())
    return (run.resolve().parent if is_inside else Path()) / f"{name}.tar.gz"


def _require_free(target: Path, run: Path, force: bool) -> None:
    if os.path.isdir(target):
        raise TraceError(f"{target} is a folder; -o names the archive, such as run.tar.gz")
    if not target.name.endswith(_SUFFIXES):
        raise TraceError(f"{target} does not end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    if Path(os.path.realpath(target)).is_relative_to(run.resolve()):
        raise TraceError(f"{target} lies inside the run; choose another -o")
    if os.path.lexists(target) and not force:
        raise TraceError(f"{target} exists; choose another -o, or add --force")


def _require_unfinished(live: list[Path]) -> None:
    if gone := next((path for path in live if not layout.holds_segments(path)), None):
        raise TraceError(f"{gone} is gone")


@contextmanager
def _archive(stream: BinaryIO, target: Path) -> Iterator[_Add]:
    """The tables are compressed already, and weights hardly shrink."""
    if target.name.endswith(".zip"):
        with zipfile.ZipFile(stream, "w", strict_timestamps=False) as zipped:

            def add_to_zip(path: Path, name: str, mode: int) -> None:
                zipped.write(path, name)
                zipped.getinfo(name).external_attr = (stat.S_IFREG | mode) << 16

            yield add_to_zip
        return
    options: Any = (
        {"mode": "w:gz", "compresslevel": 1} if target.suffix != ".tar" else {"mode": "w"}
    )
    with tarfile.open(target.name, fileobj=stream, **options) as tar:

        def add(path: Path, name: str, mode: int) -> None:
            with path.open("rb") as file:
                entry, status = tarfile.TarInfo(name), os.fstat(file.fileno())  # with no owner
                entry.size, entry.mtime, entry.mode = status.st_size, int(status.st_mtime), mode
                tar.addfile(entry, file)

        yield add


@dataclass
class _Packer:
    run: Path
    contents: PackContents
    add: _Add
    scratch: Path
    with_tensors: bool
    with_source: bool
    seeds: SeedHider = field(default_factory=SeedHider)

    def add_run(self) -> None:
        run, contents = self.run, self.contents
        live = {path: file for path in layout.segment_folders(run) if (file := self._open(path))}
        ours = {layout.LIVE}
        for place in layout.places(run, live.values()):
            name = place.finished_name if place.path in live else place.path.name
            ours |= {name, f"{name.removesuffix('.h5')}.{layout.TENSORS}"}
            if file := live.pop(place.path, None) or self._open(place.path):
                self._add_process(file, name)
        if not contents.processes:
            raise TraceError(
                next(iter(contents.warnings + contents.damage), f"{run} holds nothing to pack")
            )
        contents.others = sorted(path.name for path in run.iterdir() if path.name not in ours)

    def _open(self, path: Path) -> TraceFile | None:
        parts = (
            [path, *sorted_glob(path, "*"), path.parent / LAUNCH_FILE] if path.is_dir() else [path]
        )
        return (
            open_process(path, self.contents.damage) if all(map(self._is_inside, parts)) else None
        )

    def _is_inside(self, path: Path) -> bool:
        is_inside = Path(os.path.realpath(path)).is_relative_to(self.run.resolve())
        if not is_inside:
            self.contents.warnings.append(f"left out: {path} is a link that leads out of the run")
        return is_inside

    def _add_process(self, file: TraceFile, name: str) -> None:
        file.secrets.learn((), os.environ)  # an early version may have quoted one in a message
        copy = self.scratch / name
        try:
            salvage(file.tables)
            # Snapshots hold the generators' states, so with them there is nothing to hide.
            seeds = None if self.with_tensors else self.seeds
            copy_trace(file, copy, self._changed_notes(file), seeds)
        except TraceError as error:
            self.contents.damage.append(str(error))
            return
        is_shared = mode_for_traces([file.path], self.run) == EVERYONE
        self.add(copy, f"{self.contents.folder}/{name}", 0o644 if is_shared else OWNER)
        self.contents.processes += 1
        self._add_bundles(file, layout.tensors_folder(copy).name)
        copy.unlink()

    def _add_bundles(self, file: TraceFile, folder_name: str) -> None:
        folder = layout.tensors_folder(file.path)
        if self.with_tensors and not self._is_inside(folder):
            return
        for bundle in tensor_files_in(folder):
            if not self.with_tensors:
                self.contents.bundles[bundle.purpose] += 1
            elif self._is_inside(bundle.path) and bundle.path.is_file():
                name = f"{self.contents.folder}/{folder_name}/{bundle.path.name}"
                try:
                    # A running job drops old snapshots.
                    with (
                        suppress(FileNotFoundError),
                        tempfile.TemporaryDirectory(dir=self.scratch) as empty,
                    ):
                        resource_limits.extend_budget(tensor_bytes=bundle.path.stat().st_size)
                        path = tensor_file_without_secrets(bundle, file.secrets, Path(empty))
                        self.add(path, name, OWNER)
                        self.contents.bundles[bundle.purpose] += 1
                except TraceError as error:
                    self.contents.warnings.append(f"left out: {error}")

    def _changed_notes(self, file: TraceFile) -> dict[str, Any]:
        notes, earlier = layout.last_notes(file), file.note(Note.PACKED) or {}
        warnings = list(earlier.get("warnings", ()))
        if launch := layout.launch_of(file):
            if file.path.is_dir() and launch.is_running(file.path.parent):
                launch = replace(launch, interrupted=True)  # or its ranks would seem to have died
                warnings.append("the job was still running when it was packed")
            notes[Note.LAUNCH] = asdict(launch)
        self.contents.warnings += warnings
        damage = self.contents.damage
        if file.tables.damage and not any(file.tables.damage in each for each in damage):
            damage.append(file.tables.damage)
        for kind in (Note.SOURCE, Note.LIBRARY):
            for path in file.named_notes(kind):
                note = file.note(kind + path) or {}
                if text := note.get("text"):
                    self.contents.sources.add(path)
                    if not self.with_source:
                        comments = ignore_comments(text)
                        notes[kind + path] = note | {"text": "", "comments": comments}
        wanted = {
            "tensors": self.with_tensors,
            "seeds": self.with_tensors,
            "source": self.with_source,
        }
        left_out = [w for w in wanted if not wanted[w] or w in earlier.get("left_out", ())]
        return notes | {Note.PACKED: {"left_out": left_out, "warnings": warnings, "damage": damage}}
