"""Keeps a launch's files within --max-size by dropping the least useful data, outside training.

Data is dropped in this order, until the launch fits:

1. Snapshots that are neither essential nor exponentially spaced. These always go.
2. The exponentially spaced snapshots, the oldest first.
3. The fingerprints of single tensors in old segments. Calls and roll-up hashes stay.
4. The tensors of --keep, except for the newest step.
5. As a last resort, all remaining files of whole tensors.

Each drop is noted in the process's folder, so that readers can say what is missing.
"""

import contextlib
import json
import math
from collections.abc import Collection, Iterable
from pathlib import Path

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.drop_detail import drop_detail
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.run_folder import DROPPED_FILE, FIRST_SEGMENT, TENSORS
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in

_NEWEST_SEGMENTS_SPARED = 2  # of each process: the one that is being written, and the one before
_NEWEST_SNAPSHOTS_KEPT = 2
_LAST_RESORT_ORDER = (
    TensorFilePurpose.KEPT,
    TensorFilePurpose.SNAPSHOT,
    TensorFilePurpose.BLACK_BOX,
)

_FILE_SYSTEM_BLOCK_BYTES = 4096
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`


class SizeLimiter:
    """Drops data from one launch's folder. `LaunchFolder` calls it at regular intervals."""

    def __init__(self, folder: Path, max_size: int, pinned_steps: Collection[int] = ()) -> None:
        """The snapshots of `pinned_steps` count as essential."""
        self._folder = folder
        self._max_size = max_size
        self._pinned_steps = pinned_steps
        self._reduced_segments: set[Path] = set()

    def keep_limit(self, headroom: int = 0) -> bool:
        """Drop whatever it takes. Return False if the steps' calls alone are over the limit.

        The tensors that `tidy` leaves may use `headroom` bytes beyond the limit.
        """
        excess = self.tidy()
        if excess <= 0:
            return True
        try:
            files = _tensor_files_of(self._process_folders())
            calls_fit = excess <= sum(_size_on_disk(file.path) for file in files)
            for group in _least_useful_first(files):
                if excess > headroom:
                    excess -= _drop_all(group)
        except (OSError, TraceError):
            return True
        return calls_fit

    def tidy(self) -> int:
        """Drop what no replay needs, and return the bytes by which the limit is still passed."""
        with contextlib.suppress(OSError, TraceError):
            processes = self._process_folders()
            files = _tensor_files_of(processes)
            snapshots = [file for file in files if file.purpose == TensorFilePurpose.SNAPSHOT]
            essential, spaced = _snapshot_steps_to_keep(files)
            essential.update(self._pinned_steps)
            _drop_all(file for file in snapshots if file.step not in essential | spaced)

            # Tensors that were written since they were listed are left to the next round.
            paths = [*self._folder.glob("*/*.h5"), *(file.path for file in files)]
            excess = sum(map(_size_on_disk, paths)) - self._max_size
            excess -= _drop_steps(snapshots, sorted(spaced - essential), excess)
            excess -= self._drop_old_detail(processes, excess)
            kept = [file for file in files if file.purpose == TensorFilePurpose.KEPT]
            kept_steps = sorted({file.step for file in kept})
            excess -= _drop_steps(kept, kept_steps[:-1], excess)
            return excess
        return 0

    def _process_folders(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"*/{FIRST_SEGMENT}"))

    def _drop_old_detail(self, processes: list[Path], excess: int) -> int:
        """Drop the oldest detail first, on all ranks alike, and return the bytes freed."""
        candidates: set[Path] = set()
        for process in processes:
            candidates.update(sorted(process.glob("*.h5"))[:-_NEWEST_SEGMENTS_SPARED])
        candidates -= self._reduced_segments

        trace: TraceFile | None = None
        freed = 0
        for segment in sorted(candidates, key=lambda path: (path.name, path)):
            if freed >= excess:
                break
            if trace is None or trace.path != segment.parent:
                trace = TraceFile(segment.parent)
            size_before = _size_on_disk(segment)
            drop_detail(trace, segment)
            self._reduced_segments.add(segment)
            _note_dropped(segment.parent, "detail", segment.name)
            freed += size_before - _size_on_disk(segment)
        return freed


def exponentially_spaced(steps: list[int]) -> set[int]:
    """Return, for each power of two, the newest step that is an odd multiple of it.

    The choice depends on the numbers alone, so that nodes which never talk keep the same steps.
    """
    newest_by_lowest_bit = {step & -step: step for step in sorted(steps)}
    return set(newest_by_lowest_bit.values())


def _tensor_files_of(processes: list[Path]) -> list[TensorFile]:
    files: list[TensorFile] = []
    for process in processes:
        files += tensor_files_in(process / TENSORS)
    return files


def _failed_steps(files: Iterable[TensorFile]) -> list[int]:
    """Return the steps in which a failure made the recorder write its black box."""
    return [file.step for file in files if file.purpose == TensorFilePurpose.BLACK_BOX]


def _snapshot_steps_to_keep(files: Collection[TensorFile]) -> tuple[set[int], set[int]]:
    """Return the steps of the essential snapshots, and of those that stay while there is room."""
    steps_by_process: dict[Path, set[int]] = {}
    for file in files:
        if file.purpose == TensorFilePurpose.SNAPSHOT:
            steps_by_process.setdefault(file.path.parent, set()).add(file.step)
    if not steps_by_process:
        return set(), set()

    # A replay needs the snapshots of all ranks.
    complete = sorted(set.intersection(*steps_by_process.values()))
    essential = set(complete[-_NEWEST_SNAPSHOTS_KEPT:])

    # A newer snapshot may still be on its way on some ranks.
    newest_complete = complete[-1] if complete else -1
    for steps in steps_by_process.values():
        newer = sorted(step for step in steps if step > newest_complete)
        essential.update(newer[-_NEWEST_SNAPSHOTS_KEPT:])

    # The replay of a failure needs a sound step before the failing one.
    for failure in _failed_steps(files):
        for latest in (failure, failure - 1):
            earlier = [step for step in complete if step <= latest]
            if earlier:
                essential.add(earlier[-1])
    return essential, exponentially_spaced(complete)


def _least_useful_first(files: Collection[TensorFile]) -> list[list[TensorFile]]:
    """Group the files by purpose and step, since a replay needs those of all ranks.

    Within a purpose, files from after the first failure go first, and then the oldest.
    """
    first_failure = min(_failed_steps(files), default=math.inf)
    groups: dict[tuple[int, bool, int], list[TensorFile]] = {}
    for file in files:
        leads_to_failure = file.step <= first_failure
        key = (_LAST_RESORT_ORDER.index(file.purpose), leads_to_failure, file.step)
        groups.setdefault(key, []).append(file)
    return [groups[key] for key in sorted(groups)]


def _drop_steps(files: Collection[TensorFile], steps: list[int], excess: int) -> int:
    """Drop the files of one step after another until `excess` is freed. Return the bytes freed."""
    freed = 0
    for step in steps:
        if freed >= excess:
            break
        freed += _drop_all(file for file in files if file.step == step)
    return freed


def _drop_all(files: Iterable[TensorFile]) -> int:
    """Delete these files, and return the bytes freed."""
    freed = 0
    for file in files:
        freed += _size_on_disk(file.path)
        file.path.unlink(missing_ok=True)
        _note_dropped(file.path.parent.parent, file.purpose, file.step)
    return freed


def _note_dropped(process: Path, what: str, which: object) -> None:
    with (process / DROPPED_FILE).open("a") as file:
        print(json.dumps([what, which]), file=file)


def _size_on_disk(path: Path) -> int:
    """Return the space that a file takes, which for a sparse segment is less than its length."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    whole_blocks = math.ceil(status.st_size / _FILE_SYSTEM_BLOCK_BYTES) * _FILE_SYSTEM_BLOCK_BYTES
    return min(whole_blocks, status.st_blocks * _STAT_BLOCK_BYTES) or status.st_size
