"""Keeps a launch's files within their limits by dropping the least useful data, outside training.

Data is dropped in this order, until the launch fits:

1. Snapshots that are neither essential nor exponentially spaced. These always go.
2. The exponentially spaced snapshots, the oldest first.
3. Essential snapshots, down to one, if they do not fit even by themselves.
4. The marks of older checkpoints, and then the fingerprints of single tensors in old segments.
   Calls and roll-up hashes stay.
5. The tensors of --keep, except for the newest step.
6. As a last resort, all remaining files of whole tensors.

A --max-size that the user gave bounds all of it. The default leaves out the snapshots, which then
take no more of the disk than they leave free.
"""

import math
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.drop_detail import drop_detail
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.run_folder import FIRST_SEGMENT
from ranktrace._tracer.format.settings import RecordingSettings, format_size
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.launch.stop_markers import mark_no_snapshots
from ranktrace._tracer.launch.supervisor.stored_snapshots import (
    StoredSnapshots,
    note_dropped,
    size_on_disk,
)

_NEWEST_SEGMENTS_SPARED = 2  # of each process: the one that is being written, and the one before
_NEWEST_SNAPSHOTS_KEPT = 2
# By default, older snapshots stay while all take no more than this many, or than the events may.
_SIZES_OF_A_SNAPSHOT = 4
# By default, an old snapshot may stay until the new one is whole, if a quarter of the disk is left.
_DEFAULT_ROOM_WHILE_WRITING = 1.5
# Within this time all ranks begin a snapshot that they all take, and other launches drop theirs.
_SETTLING_SECONDS = 5


class SizeLimiter:
    """Drops data from one launch's folder. `LaunchFolder` calls it at regular intervals."""

    def __init__(self, folder: Path, settings: RecordingSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._snapshots = StoredSnapshots(run=folder.parent.parent)
        self._reduced_segments: set[Path] = set()
        self._first_seen: dict[int, float] = {}  # when each snapshot was, by its step
        self._last_drop = -math.inf  # of a snapshot, for want of room

    def keep_limit(self) -> bool:
        """Drop whatever it takes. Return False if the steps' calls alone are over the limit."""
        try:
            processes = sorted(path.parent for path in self._folder.glob(f"*/{FIRST_SEGMENT}"))
            self._snapshots.scan(processes)
            spare_steps = self._thin_snapshots()
            self._fit_snapshots(spare_steps)
            return self._fit_all(processes, spare_steps)
        except (OSError, TraceError):
            return True

    # Snapshots by themselves

    def _thin_snapshots(self) -> list[int]:
        """Drop those that no replay needs. Return the steps that stay only while there is room."""
        snapshots = self._snapshots
        essential, spaced = _steps_to_keep(snapshots)
        essential |= self._settings.snapshot_steps
        for step in snapshots.steps() - essential - spaced:
            snapshots.drop(step)
        return sorted(spaced - essential)

    def _fit_snapshots(self, spare_steps: list[int]) -> None:
        """Drop snapshots until they fit their room, even if there were nothing else."""
        snapshots = self._snapshots
        steps = self._settled_steps()
        if not steps:
            return
        if self._settings.max_size_is_default:
            room = self._room_on_disk()
            room_while_writing = _DEFAULT_ROOM_WHILE_WRITING * room
            several = _SIZES_OF_A_SNAPSHOT * snapshots.size([max(steps)])
            room_for_spare = min(room, max(several, self._settings.max_size))
            cause = "the free space leaves room for"
        else:
            room = room_for_spare = self._settings.usable_size
            room_while_writing = self._settings.max_size
            cause = "--max-size leaves room for"

        for step in spare_steps:
            if snapshots.size(steps) <= room_for_spare:
                return
            self._drop_for_room(step)
        if any(map(snapshots.is_being_written, steps)) and len(steps) > 1:
            limit = room_while_writing
        else:
            limit = room
        if snapshots.size(steps) <= limit:
            return
        for step in sorted(steps):
            size = snapshots.size([step])
            if size > room:
                reason = f"one needs {format_size(size)}, and {cause} {format_size(room)}"
                mark_no_snapshots(self._folder, reason)
                self._drop_for_room(step)
        for step in self._least_useful_snapshots(steps):
            if snapshots.size(steps) > limit:
                self._drop_for_room(step)

    def _settled_steps(self) -> set[int]:
        """Return the snapshots' steps, but for those that only some ranks have begun just now."""
        snapshots = self._snapshots
        now = time.monotonic()
        self._first_seen = {step: self._first_seen.get(step, now) for step in snapshots.steps()}
        settled = set()
        for step, first_seen in self._first_seen.items():
            is_new = now - first_seen < _SETTLING_SECONDS and snapshots.is_being_written(step)
            if not is_new or _is_on_all_ranks(snapshots, step):
                settled.add(step)
        return settled

    def _room_on_disk(self) -> float:
        """Return this launch's part of half the space that the run's snapshots could have."""
        own = self._snapshots.size(self._snapshots.steps())
        others = self._snapshots.size_of_other_launches()
        if not own or (others and time.monotonic() - self._last_drop < _SETTLING_SECONDS):
            return math.inf  # what this launch has dropped is free once the others have too
        free = shutil.disk_usage(self._folder).free
        return (own + others + free) / 2 * own / (own + others)

    def _drop_for_room(self, step: int) -> None:
        self._snapshots.drop(step)
        self._last_drop = time.monotonic()

    def _least_useful_snapshots(self, steps: Iterable[int]) -> list[int]:
        """First those after the first failure, then those that a rank lacks, then the oldest."""
        first_failure = _first_failure(self._snapshots.other_files)

        def usefulness(step: int) -> tuple[bool, bool, int]:
            return step <= first_failure, _is_on_all_ranks(self._snapshots, step), step

        return sorted(steps, key=usefulness)

    # All that --max-size bounds

    def _fit_all(self, processes: list[Path], spare_steps: list[int]) -> bool:
        snapshots = self._snapshots
        files = snapshots.other_files
        if self._settings.max_size_is_default and not self._settings.keep:
            # Then these are the weights before a NaN, which go by the free space as snapshots do.
            files = [file for file in files if file.purpose != TensorFilePurpose.KEPT]
        steps = set() if self._settings.max_size_is_default else self._settled_steps()
        # Tensors that were written since they were listed are left to the next round.
        excess = sum(map(size_on_disk, self._folder.glob("*/*.h5"))) - self._settings.usable_size
        excess_of_calls = excess
        excess += snapshots.size(steps) + sum(size_on_disk(file.path) for file in files)

        for step in spare_steps:
            if excess > 0 and step in steps:
                excess -= snapshots.drop(step)
        marks = _by_step(files, TensorFilePurpose.CHECKPOINT_MARK)
        for step in sorted(marks)[:-_NEWEST_SNAPSHOTS_KEPT]:
            if excess > 0:
                excess -= _drop_files(marks.pop(step))
        freed = self._drop_old_detail(processes, excess)
        excess -= freed
        excess_of_calls -= freed
        kept = _by_step(files, TensorFilePurpose.KEPT)
        for step in sorted(kept)[:-1]:
            if excess > 0:
                excess -= _drop_files(kept.pop(step))

        # The last tensors may use the room that is otherwise left for writes between two checks.
        excess -= self._settings.max_size - self._settings.usable_size
        for last_files in (*kept.values(), *marks.values()):
            if excess > 0:
                excess -= _drop_files(last_files)
        for step in self._least_useful_snapshots(steps):
            if excess > 0:
                excess -= snapshots.drop(step)
        black_boxes = _by_step(files, TensorFilePurpose.BLACK_BOX)
        for step in sorted(black_boxes, reverse=True):
            if excess > 0:
                excess -= _drop_files(black_boxes[step])
        return excess_of_calls <= 0

    def _drop_old_detail(self, processes: list[Path], excess: int) -> int:
        """Drop the oldest detail first, on all ranks alike, and return the bytes freed."""
        if excess <= 0:
            return 0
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
            size_before = size_on_disk(segment)
            drop_detail(trace, segment)
            self._reduced_segments.add(segment)
            note_dropped(segment.parent, "detail", segment.name)
            freed += size_before - size_on_disk(segment)
        return freed


def exponentially_spaced(steps: list[int]) -> set[int]:
    """Return, for each power of two, the newest step that is an odd multiple of it.

    The choice depends on the numbers alone, so that nodes which never talk keep the same steps.
    """
    newest_by_lowest_bit = {step & -step: step for step in sorted(steps)}
    return set(newest_by_lowest_bit.values())


def _steps_to_keep(snapshots: StoredSnapshots) -> tuple[set[int], set[int]]:
    """Return the steps of the essential snapshots, and of those that stay while there is room."""
    steps_by_process = snapshots.steps_by_process()
    if not steps_by_process:
        return set(), set()

    # A replay needs the snapshots of all ranks.
    on_all_ranks = sorted(set.intersection(*steps_by_process))
    complete = [step for step in on_all_ranks if not snapshots.is_being_written(step)]
    essential = set(complete[-_NEWEST_SNAPSHOTS_KEPT:])

    # A newer snapshot may still be on its way on some ranks.
    newest_complete = complete[-1] if complete else -1
    essential.update(step for step in on_all_ranks if step > newest_complete)
    for steps in steps_by_process:
        newer = sorted(step for step in steps if step > newest_complete)
        essential.update(newer[-_NEWEST_SNAPSHOTS_KEPT:])

    # The replay of a failure needs a sound step before the failing one.
    for failure in _by_step(snapshots.other_files, TensorFilePurpose.BLACK_BOX):
        for latest in (failure, failure - 1):
            earlier = [step for step in complete if step <= latest]
            if earlier:
                essential.add(earlier[-1])
    return essential, exponentially_spaced(complete)


def _is_on_all_ranks(snapshots: StoredSnapshots, step: int) -> bool:
    return all(step in steps for steps in snapshots.steps_by_process())


def _first_failure(files: Iterable[TensorFile]) -> float:
    """Return the first step in which a failure made the recorder write its black box."""
    return min(_by_step(files, TensorFilePurpose.BLACK_BOX), default=math.inf)


def _by_step(
    files: Iterable[TensorFile], purpose: TensorFilePurpose
) -> dict[int, list[TensorFile]]:
    """Group the files of one purpose, since a replay needs those of all ranks."""
    groups: dict[int, list[TensorFile]] = {}
    for file in files:
        if file.purpose == purpose:
            groups.setdefault(file.step, []).append(file)
    return groups


def _drop_files(files: Collection[TensorFile]) -> int:
    """Delete these files, and return the bytes freed."""
    freed = 0
    for file in files:
        freed += size_on_disk(file.path)
        file.path.unlink(missing_ok=True)
        note_dropped(file.path.parent.parent, file.purpose, file.step)
    return freed
