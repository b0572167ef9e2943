"""Finds and deletes the snapshots of attempts that have ended, so that restarts do not fill a disk.

Such an attempt is of this launch, as after torchrun has restarted its ranks, or of an earlier
launch into the same run, which has finished or was killed.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ranktrace._tracer.format import run_folder, shared_files
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in
from ranktrace._tracer.launch.supervisor.stored_snapshots import (
    note_dropped,
    silent_since,
    size_on_disk,
)

# The ranks of one attempt write a snapshot within this time. Another may have the same step.
_SAME_ATTEMPT_SECONDS = 30


class _Snapshot(NamedTuple):
    is_last: bool  # its rank's newest, or the one from which its failure is replayed
    written: float
    file: TensorFile
    size: int
    needs: frozenset[str]


class EarlierAttempts:
    """The snapshots in some folders of tensors to which nothing is written any more."""

    def __init__(self, run: Path, folders: Iterable[Path]) -> None:
        self.other_files: list[TensorFile] = []  # such as black boxes
        self._run = run
        self._snapshots: list[_Snapshot] = []
        for folder in folders:
            with contextlib.suppress(OSError, TraceError):  # another launch is thinning it too
                self._add_folder(folder)
        self._snapshots.sort(key=lambda each: (each.is_last, each.written))

    @property
    def needs(self) -> set[str]:
        """The names of the shared files of all these snapshots."""
        return set().union(*(each.needs for each in self._snapshots))

    def size(self, counted: Collection[str]) -> int:
        """Return their bytes, without the shared files that are `counted` elsewhere."""
        shared = sum(map(shared_files.size_in_name, self.needs.difference(counted)))
        return shared + sum(each.size for each in self._snapshots)

    def drop_oldest(self, *, even_the_last: bool) -> bool:
        """Delete the oldest step's snapshots. Return False if there are none that may go."""
        if not self._snapshots or (self._snapshots[0].is_last and not even_the_last):
            return False
        first = self._snapshots[0]
        dropped: dict[Path, _Snapshot] = {}
        for each in self._snapshots:
            if (each.is_last, each.file.step) != (first.is_last, first.file.step):
                break
            if each.written - first.written > _SAME_ATTEMPT_SECONDS:
                break
            dropped[each.file.path.parent] = each
        del self._snapshots[: len(dropped)]

        finished_needs: set[str] = set()
        for folder, each in dropped.items():
            each.file.path.unlink(missing_ok=True)
            if folder.name == run_folder.TENSORS:
                self._delete_live_links(each)
            else:
                finished_needs |= each.needs
        self._delete_finished(finished_needs - self.needs)
        return True

    def _add_folder(self, folder: Path) -> None:
        files = tensor_files_in(folder)
        snapshots = [file for file in files if file.purpose == TensorFilePurpose.SNAPSHOT]
        failures = [file.step for file in files if file.purpose == TensorFilePurpose.BLACK_BOX]
        steps = [file.step for file in snapshots]
        before_failure = [step for step in steps if all(step < failure for failure in failures)]
        last_step = max(before_failure or steps, default=0)
        self.other_files += [file for file in files if file not in snapshots]
        for file in snapshots:
            written = file.path.stat().st_mtime
            size = size_on_disk(file.path)
            self._snapshots.append(
                _Snapshot(file.step == last_step, written, file, size, _needs(file))
            )

    def _delete_live_links(self, snapshot: _Snapshot) -> None:
        folder = snapshot.file.path.parent
        shared_files.needs_path(folder, snapshot.file.step).unlink(missing_ok=True)
        note_dropped(folder.parent, TensorFilePurpose.SNAPSHOT, snapshot.file.step)
        unneeded = set(filter(shared_files.is_shared_name, shared_files.names_in(folder)))
        for file in tensor_files_in(folder):
            unneeded -= _needs(file)
        for name in unneeded:
            (folder / name).unlink(missing_ok=True)
        shared_files.leave_pool(self._run, unneeded)

    def _delete_finished(self, names: set[str]) -> None:
        """Delete those of these files that no live rank has a link to, and no finished rank needs.

        In this order, since a rank keeps its links until its finished snapshots have appeared.
        """
        unlinked = set()
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if (self._run / run_folder.SHARED / name).stat().st_nlink == 1:
                    unlinked.add(name)
        if not unlinked:
            return
        known = {each.file for each in self._snapshots}
        for folder in sorted_glob(self._run, f"*.{run_folder.TENSORS}"):
            for file in set(tensor_files_in(folder)) - known:
                unlinked -= _needs(file)
        for name in unlinked:
            (self._run / run_folder.SHARED / name).unlink(missing_ok=True)


def restarted_processes(processes: list[Path]) -> list[Path]:
    """Return those of a launch's processes that ended before another began to store tensors."""
    starts = [0.0]
    for process in processes:
        nanoseconds = process.name.rpartition("-")[2]
        if nanoseconds.isdecimal() and (process / run_folder.TENSORS).exists():
            starts.append(int(nanoseconds) / 1e9)
    return [each for each in processes if (silent_since(each) or math.inf) < max(starts)]


def folders_of_earlier_launches(launch_folder: Path, began: float) -> list[Path]:
    """Return the folders of tensors of the run's ranks that ended before the time `began`."""
    run = launch_folder.parent.parent
    folders = []
    for path in run_folder.finished_files(run):
        if path.stat().st_mtime < began:
            folders.append(run_folder.tensors_folder(path))
    for process in run_folder.segment_folders(run):
        is_earlier = process.parent != launch_folder and (silent_since(process) or began) < began
        if is_earlier and not run_folder.is_running(process):
            folders.append(process / run_folder.TENSORS)
    return folders


def _needs(file: TensorFile) -> frozenset[str]:
    if file.purpose != TensorFilePurpose.SNAPSHOT:
        return frozenset()
    folder = file.path.parent
    if folder.name == run_folder.TENSORS:
        return shared_files.read_needs(shared_files.needs_path(folder, file.step))
    return _needs_in_index(file, file.path.stat().st_mtime_ns)


@functools.cache  # each search would otherwise open every snapshot of every finished rank
def _needs_in_index(file: TensorFile, _modified: int) -> frozenset[str]:
    return frozenset(filter(shared_files.is_shared_name, file.read_index().get("shared", ())))
