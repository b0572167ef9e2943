"""Lists one launch's snapshots with their shared files, says what they take, and deletes them.

`size_limit` decides which of them go. All methods work on steps, since a replay needs the snapshots
of all ranks.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ranktrace._tracer.format import shared_files
from ranktrace._tracer.format.filesystem.locks import is_locked
from ranktrace._tracer.format.run_folder import DROPPED_FILE, HEARTBEAT_FILE, TENSORS
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, parse_tensor_file

_PRESUMED_DEAD_SECONDS = 10  # without a heartbeat, since its lock may not show on this host
_FILE_SYSTEM_BLOCK_BYTES = 4096
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`


@dataclass
class _ProcessFiles:
    """What one process's folder of tensors held when it was listed."""

    folder: Path
    snapshots: dict[int, Path] = field(default_factory=dict)  # by step
    # By step. A snapshot's list of shared files is written first, and its own file last.
    needs: dict[int, frozenset[str]] = field(default_factory=dict)
    inodes: dict[str, int] = field(default_factory=dict)  # of its shared files, by name

    @property
    def steps(self) -> set[int]:
        return self.snapshots.keys() | self.needs.keys()


class StoredSnapshots:
    """The snapshots of a launch's live processes, as of the last `scan`."""

    def __init__(self, run: Path) -> None:
        self.other_files: list[TensorFile] = []  # kept tensors and black boxes
        self._run = run
        self._processes: list[_ProcessFiles] = []
        self._dropped: set[tuple[Path, int]] = set()  # folders of tensors, and steps
        # These never change, so each is asked of the file system once.
        self._sizes: dict[Path | str, int] = {}  # of snapshots, and by name of whole shared files
        self._needs: dict[Path, frozenset[str]] = {}

    def scan(self, processes: Iterable[Path]) -> None:
        """List the processes' folders of tensors, and delete shared files that nothing needs."""
        self.other_files = []
        known_needs, self._needs = self._needs, {}
        scanned = [self._scan_folder(process / TENSORS, known_needs) for process in processes]
        self._processes = [process for process in scanned if process.steps]
        present: set[Path | str] = set()
        for process in scanned:
            for step in process.steps:
                if (process.folder, step) in self._dropped:  # it was dropped while being written
                    self._unlink_snapshot(process, step)
            self._delete_unneeded(process)
            present.update(process.snapshots.values(), process.inodes)
        self._sizes = {key: size for key, size in self._sizes.items() if key in present}

    def steps(self) -> set[int]:
        """Return the steps at which any process has begun a snapshot."""
        return set().union(*(process.steps for process in self._processes))

    def steps_by_process(self) -> list[set[int]]:
        """Return, for each process that takes snapshots, the steps at which it has begun one."""
        return [process.steps for process in self._processes]

    def is_being_written(self, step: int) -> bool:
        """Return whether a process that has begun this snapshot cannot use it yet."""
        for process in self._processes:
            if step not in process.needs:
                continue
            if step not in process.snapshots:
                return True
            if not all(self._is_whole(process, name) for name in process.needs[step]):
                return True
        return False

    def has_lost_a_writer(self, step: int) -> bool:
        """Return whether a process has ended between beginning this snapshot and finishing it."""
        for process in self._processes:
            is_unfinished = step in process.needs and step not in process.snapshots
            if is_unfinished and silent_since(process.folder.parent) is not None:
                return True
        return False

    def needs(self) -> set[str]:
        """Return the names of all their shared files."""
        names: set[str] = set()
        for process in self._processes:
            names.update(*process.needs.values())
        return names

    def size(self, steps: Collection[int]) -> int:
        """Return the bytes that these snapshots take together once they are written."""
        total = 0
        inodes_by_name: dict[str, set[int]] = {}  # several where there are no hard links
        for process in self._processes:
            names: set[str] = set()
            for step in steps:
                names.update(process.needs.get(step, ()))
                if path := process.snapshots.get(step):
                    if path not in self._sizes:
                        self._sizes[path] = size_on_disk(path)
                    total += self._sizes[path]
            for name in names:
                inodes = inodes_by_name.setdefault(name, set())
                if name in process.inodes:
                    inodes.add(process.inodes[name])
        for name, inodes in inodes_by_name.items():
            total += max(len(inodes), 1) * self._sizes.get(name, shared_files.size_in_name(name))
        return total

    def drop(self, step: int) -> int:
        """Delete all processes' snapshots of a step, and return the bytes freed."""
        size_before = self.size(self.steps())
        for process in self._processes:
            if step in process.steps:
                self._unlink_snapshot(process, step)
                self._dropped.add((process.folder, step))
                note_dropped(process.folder.parent, TensorFilePurpose.SNAPSHOT, step)
                self._delete_unneeded(process)
        return size_before - self.size(self.steps())

    def _scan_folder(self, folder: Path, known_needs: dict[Path, frozenset[str]]) -> _ProcessFiles:
        process = _ProcessFiles(folder)
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                if shared_files.is_shared_name(entry.name):
                    process.inodes[entry.name] = entry.inode()
                    continue
                path = folder / entry.name
                step = shared_files.step_of_needs(entry.name)
                file = parse_tensor_file(path)
                if step is not None:
                    self._needs[path] = known_needs.get(path) or shared_files.read_needs(path)
                    process.needs[step] = self._needs[path]
                elif file and file.purpose == TensorFilePurpose.SNAPSHOT:
                    process.snapshots[file.step] = path
                elif file:
                    self.other_files.append(file)
        return process

    def _is_whole(self, process: _ProcessFiles, name: str) -> bool:
        if name not in self._sizes and shared_files.is_whole(process.folder / name):
            self._sizes[name] = size_on_disk(process.folder / name)
        return name in self._sizes

    def _unlink_snapshot(self, process: _ProcessFiles, step: int) -> None:
        if path := process.snapshots.pop(step, None):
            path.unlink(missing_ok=True)
        if process.needs.pop(step, None) is not None:
            shared_files.needs_path(process.folder, step).unlink(missing_ok=True)

    def _delete_unneeded(self, process: _ProcessFiles) -> None:
        """Delete a process's shared files that are in none of its lists.

        The process writes a new list first, and then looks for the files. Here the files are put
        aside first, and then the lists are read again. So one of the two sees what the other did.
        """
        folder = process.folder
        unneeded = set(process.inodes).difference(*process.needs.values())
        if not unneeded:
            return
        put_aside = {}
        for name in unneeded:
            del process.inodes[name]
            with contextlib.suppress(FileNotFoundError):
                put_aside[name] = (folder / name).rename(folder / f"{name}.dropped")
        needed: set[str] = set()
        for name in shared_files.names_in(folder):
            step = shared_files.step_of_needs(name)
            if step is not None and step not in process.needs:
                needed |= shared_files.read_needs(folder / name)
        for name, path in put_aside.items():
            if name in needed and not (folder / name).exists():
                path.rename(folder / name)
            else:
                path.unlink()
        shared_files.leave_pool(self._run, unneeded - needed)


def silent_since(process: Path) -> float | None:
    """Return the time of a process's last heartbeat if it has ended, and else None."""
    try:
        last_beat = (process / HEARTBEAT_FILE).stat().st_mtime
    except OSError:
        return None
    if time.time() - last_beat < _PRESUMED_DEAD_SECONDS or is_locked(process):
        return None
    return last_beat


def note_dropped(process: Path, what: str, which: object) -> None:
    """Note in a process's folder what was dropped, so that readers can say what is missing."""
    with (process / DROPPED_FILE).open("a") as file:
        print(json.dumps([what, which]), file=file)


def size_on_disk(path: Path) -> int:
    """Return the space that a file takes, which for a sparse segment is less than its length."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    whole_blocks = math.ceil(status.st_size / _FILE_SYSTEM_BLOCK_BYTES) * _FILE_SYSTEM_BLOCK_BYTES
    return min(whole_blocks, status.st_blocks * _STAT_BLOCK_BYTES) or status.st_size
