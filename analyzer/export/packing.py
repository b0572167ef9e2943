"""Makes one archive of a run, to share: the work of `trace pack`.

In the archive every process is a finished file, even if it is still running. Secrets are always
left out, and source, whole tensors and seeds unless the user asks for them. docs/sharing.md says
what a pack reveals.
"""

import os
import stat
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from ranktrace._analyzer.check.config import ignore_comments
from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.opening import open_process, open_run, verifying_all_rows
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.filesystem.permissions import EVERYONE, OWNER, mode_for_traces
from ranktrace._tracer.format.launch import LAUNCH_FILE
from ranktrace._tracer.format.maintenance.redacted_copy import (
    copy_trace,
    secrets_of,
    tensor_file_without_secrets,
)
from ranktrace._tracer.format.maintenance.sample_hashes import SampleHashHider
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.salvage import salvage
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.format.secrets.seeds import SeedHider
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in
from ranktrace._tracer.format.vocabulary import Note

_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
_READABLE_BY_ALL = 0o644  # the mode, in the archive, of a trace that is not private

# Adds a file to the archive, given its name and its mode there.
_AddFile = Callable[[Path, str, int], None]


@dataclass
class PackContents:
    """What the run has, whether or not it went into the archive. The command reports this."""

    archive: Path
    folder: str  # that the archive unpacks into
    damage: list[str]  # goes into the archive, which must not seem whole
    processes: int = 0
    sources: set[str] = field(default_factory=set)
    tensor_files: Counter[TensorFilePurpose] = field(default_factory=Counter)  # the tensor files
    others: list[str] = field(default_factory=list)  # no part of the recording, such as capsules
    warnings: list[str] = field(default_factory=list)


def pack(
    run: Path, output: Path | None, *, tensors: bool, source: bool, force: bool
) -> PackContents:
    """Write the archive, by default `RUN.tar.gz`. With `force`, it may replace a file."""
    with verifying_all_rows():
        opened = open_run(run)
    secrets = secrets_of(opened.ranks[min(opened.ranks)].file, os.environ)
    name = secrets.hide_in_code(run.resolve().name) or "run"
    target = output or _default_target(run, name)
    _check_target(target, run, force)
    while True:  # again if a live process is compacted meanwhile
        live = run_folder.segment_folders(run)
        contents = PackContents(target, name, [*opened.damage])
        try:
            with (
                atomic_output(
                    target, run, f"{name}.tar.gz", mode=OWNER if tensors else EVERYONE
                ) as stream,
                _open_archive(stream, target) as add_file,
                tempfile.TemporaryDirectory(prefix=".pack-", dir=target.parent) as scratch,
            ):
                _Packer(run, contents, add_file, Path(scratch), tensors, source).add_run()
                _require_still_live(live)
            return contents
        except TraceError:
            if all(map(run_folder.holds_segments, live)):
                raise


def _default_target(run: Path, name: str) -> Path:
    is_inside_the_run = Path.cwd().is_relative_to(run.resolve())
    folder = run.resolve().parent if is_inside_the_run else Path()
    return folder / f"{name}.tar.gz"


def _check_target(target: Path, run: Path, force: bool) -> None:
    if os.path.isdir(target):
        raise TraceError(f"{target} is a folder; -o names the archive, such as run.tar.gz")
    if not target.name.endswith(_SUFFIXES):
        raise TraceError(f"{target} does not end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    if _lies_inside(target, run):
        raise TraceError(f"{target} lies inside the run; choose another -o")
    if os.path.lexists(target) and not force:
        raise TraceError(f"{target} exists; choose another -o, or add --force")


def _lies_inside(path: Path, run: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(run.resolve())


def _require_still_live(processes: list[Path]) -> None:
    for path in processes:
        if not run_folder.holds_segments(path):
            raise TraceError(f"{path} is gone")


# Archives. They compress little or not at all: tables are compressed, and weights hardly shrink.


def _open_archive(stream: BinaryIO, target: Path) -> AbstractContextManager[_AddFile]:
    return _open_zip(stream) if target.name.endswith(".zip") else _open_tar(stream, target)


@contextmanager
def _open_zip(stream: BinaryIO) -> Iterator[_AddFile]:
    with zipfile.ZipFile(stream, "w", strict_timestamps=False) as archive:

        def add_file(path: Path, name: str, mode: int) -> None:
            archive.write(path, name)
            archive.getinfo(name).external_attr = (stat.S_IFREG | mode) << 16

        yield add_file


@contextmanager
def _open_tar(stream: BinaryIO, target: Path) -> Iterator[_AddFile]:
    options: Any = {"mode": "w:gz", "compresslevel": 1}
    if target.suffix == ".tar":
        options = {"mode": "w"}
    with tarfile.open(target.name, fileobj=stream, **options) as archive:

        def add_file(path: Path, name: str, mode: int) -> None:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                entry = tarfile.TarInfo(name)  # made by hand, so that it names no user
                entry.size = status.st_size
                entry.mtime = int(status.st_mtime)
                entry.mode = mode
                archive.addfile(entry, file)

        yield add_file


@dataclass
class _Packer:
    """Adds a run's processes to an open archive, and notes in `contents` what they have."""

    run: Path
    contents: PackContents
    add_file: _AddFile
    scratch: Path  # for the redacted copies
    with_tensors: bool
    with_source: bool
    seeds: SeedHider = field(default_factory=SeedHider)
    samples: SampleHashHider = field(default_factory=SampleHashHider)
    shared_names: set[str] = field(default_factory=set)  # of the shared files in the archive

    def add_run(self) -> None:
        contents = self.contents
        live = {}
        for path in run_folder.segment_folders(self.run):
            if file := self._open(path):
                live[path] = file
        names_of_the_recording = {run_folder.LIVE, run_folder.SHARED}
        for place in run_folder.places(self.run, live.values()):
            name = place.finished_name if place.path in live else place.path.name
            names_of_the_recording |= {name, f"{name.removesuffix('.h5')}.{run_folder.TENSORS}"}
            if file := live.pop(place.path, None) or self._open(place.path):
                self._add_process(file, name)
        if not contents.processes:
            reasons = contents.warnings + contents.damage
            raise TraceError(reasons[0] if reasons else f"{self.run} holds nothing to pack")
        contents.others = sorted(
            {path.name for path in self.run.iterdir()} - names_of_the_recording
        )

    def _open(self, path: Path) -> TraceFile | None:
        parts = [path]
        if path.is_dir():
            parts += [*sorted_glob(path, "*"), path.parent / LAUNCH_FILE]
        if not all(map(self._check_inside, parts)):
            return None
        return open_process(path, self.contents.damage)

    def _check_inside(self, path: Path) -> bool:
        """Return whether a path stays inside the run, and warn if it does not."""
        if _lies_inside(path, self.run):
            return True
        self.contents.warnings.append(f"left out: {path} is a link that leads out of the run")
        return False

    def _add_process(self, file: TraceFile, name: str) -> None:
        copy = self.scratch / name
        try:
            salvage(file.tables)
            secrets = secrets_of(file, os.environ)
            # Snapshots hold the generators' states and data, so with them nothing is hidden.
            seeds = None if self.with_tensors else self.seeds
            samples = None if self.with_tensors else self.samples
            copy_trace(file, copy, self._changed_notes(file), secrets, seeds, samples)
        except TraceError as error:
            self.contents.damage.append(str(error))
            return
        is_private = mode_for_traces([file.path], self.run) != EVERYONE
        mode = OWNER if is_private else _READABLE_BY_ALL
        self.add_file(copy, f"{self.contents.folder}/{name}", mode)
        self.contents.processes += 1
        self._add_tensor_files(file, run_folder.tensors_folder(copy).name, secrets)
        copy.unlink()

    def _add_tensor_files(self, file: TraceFile, folder_name: str, secrets: Secrets) -> None:
        folder = run_folder.tensors_folder(file.path)
        if not self.with_tensors:
            self.contents.tensor_files.update(each.purpose for each in tensor_files_in(folder))
            return
        if not self._check_inside(folder):
            return
        for tensor_file in tensor_files_in(folder):
            if self._check_inside(tensor_file.path) and tensor_file.path.is_file():
                name = f"{self.contents.folder}/{folder_name}/{tensor_file.path.name}"
                try:
                    self._add_tensor_file(tensor_file, name, secrets)
                except TraceError as error:
                    warning = f"left out: {error}"  # many snapshots may lack one shared file
                    if warning not in self.contents.warnings:
                        self.contents.warnings.append(warning)

    def _add_tensor_file(self, tensor_file: TensorFile, name: str, secrets: Secrets) -> None:
        with (
            suppress(FileNotFoundError),  # a running job drops old snapshots
            tempfile.TemporaryDirectory(dir=self.scratch) as empty_folder,
        ):
            resource_limits.extend_budget(tensor_bytes=tensor_file.path.stat().st_size)
            path = tensor_file_without_secrets(tensor_file, secrets, Path(empty_folder))
            for shared_file in tensor_file.shared_files():
                self._add_shared_file(shared_file)
            self.add_file(path, name, OWNER)
            self.contents.tensor_files[tensor_file.purpose] += 1

    def _add_shared_file(self, path: Path) -> None:
        if path.name in self.shared_names:
            return
        if not _lies_inside(path, self.run):
            raise TraceError(f"{path} is a link that leads out of the run")
        resource_limits.extend_budget(tensor_bytes=path.stat().st_size)
        self.add_file(path, f"{self.contents.folder}/{run_folder.SHARED}/{path.name}", OWNER)
        self.shared_names.add(path.name)

    def _changed_notes(self, file: TraceFile) -> dict[str, Any]:
        """Return the notes that the copy has in place of the process's own, or besides them."""
        notes = run_folder.last_notes(file)
        earlier_pack = file.note(Note.PACKED) or {}  # the run may have been unpacked from one
        warnings = list(earlier_pack.get("warnings", ()))
        if launch := run_folder.launch_of(file):
            if file.path.is_dir() and launch.is_running(file.path.parent):
                launch = replace(launch, interrupted=True)  # or its ranks would seem to have died
                warnings.append("the job was still running when it was packed")
            notes[Note.LAUNCH] = asdict(launch)
        self.contents.warnings += warnings

        damage = self.contents.damage
        if file.tables.damage and not any(file.tables.damage in known for known in damage):
            damage.append(file.tables.damage)
        notes |= self._emptied_source_notes(file)
        left_out = self._left_out(earlier_pack.get("left_out", ()))
        notes[Note.PACKED] = {"left_out": left_out, "warnings": warnings, "damage": damage}
        return notes

    def _emptied_source_notes(self, file: TraceFile) -> dict[str, Any]:
        """Count the source files. Unless they are wanted, keep only their `ignore` comments."""
        emptied = {}
        for prefix in (Note.SOURCE, Note.LIBRARY):
            for path in file.named_notes(prefix):
                note = file.note(prefix + path) or {}
                if not note.get("text"):
                    continue
                self.contents.sources.add(path)
                if not self.with_source:
                    comments = ignore_comments(note["text"])
                    emptied[prefix + path] = note | {"text": "", "comments": comments}
        return emptied

    def _left_out(self, left_out_earlier: list[str]) -> list[str]:
        wanted = {
            "tensors": self.with_tensors,
            "seeds": self.with_tensors,
            "source": self.with_source,
        }
        return [part for part in wanted if not wanted[part] or part in left_out_earlier]
