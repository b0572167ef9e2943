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
take no more of the disk than they leave free. Those of earlier attempts count too. They go before
the spaced ones, except for the last of each attempt, which goes only for the last of this one.
"""

import math
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from ranktrace._tracer.format import shared_files
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.drop_detail import drop_detail
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.run_folder import FIRST_SEGMENT, TENSORS
from ranktrace._tracer.format.settings import RecordingSettings, format_size
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.launch.stop_markers import mark_no_snapshots
from ranktrace._tracer.launch.supervisor.earlier_attempts import (
    EarlierAttempts,
    folders_of_earlier_launches,
    restarted_processes,
)
from ranktrace._tracer.launch.supervisor.stored_snapshots import (
    StoredSnapshots,
    note_dropped,
    size_on_disk,
)
from ranktrace._tracer.launch.supervisor.thinning import (
    NEWEST_SNAPSHOTS_KEPT,
    by_step,
    first_failure,
    is_on_all_ranks,
    steps_to_keep,
)

_NEWEST_SEGMENTS_SPARED = 2  # of each process: the one that is being written, and the one before
# By default, older snapshots stay while all take no more than this many, or than the events may.
_SIZES_OF_A_SNAPSHOT = 4
# By default, an old snapshot may stay until the new one is whole, if a quarter of the disk is left.
_DEFAULT_ROOM_WHILE_WRITING = 1.5
# Within this time all ranks begin a snapshot that they all take, and other launches drop theirs.
_SETTLING_SECONDS = 5
_SEARCH_SECONDS = 60  # between two searches for attempts that have ended


class SizeLimiter:
    """Drops data from one launch's folder. `LaunchFolder` calls it at regular intervals."""

    def __init__(self, folder: Path, settings: RecordingSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._snapshots = StoredSnapshots(run=folder.parent.parent)
        self._reduced_segments: set[Path] = set()
        self._first_seen: dict[int, float] = {}  # when each snapshot was, by its step
        self._last_drop = -math.inf  # of a snapshot, for want of room
        self._began = time.time()
        self._has_ended = False
        self._restarted: list[Path] = []  # the processes of this launch's earlier attempts
        self._earlier = EarlierAttempts(folder.parent.parent, [])
        self._last_search = -math.inf
        self._searched_processes = 0  # how many had snapshots then

    def keep_limit(self, *, has_ended: bool = False) -> bool:
        """Drop whatever it takes. Return False if the steps' calls alone are over the limit.

        `has_ended` says that none of the launch's ranks writes any more.
        """
        self._has_ended = has_ended
        try:
            processes = sorted(path.parent for path in self._folder.glob(f"*/{FIRST_SEGMENT}"))
            self._scan(processes)
            spare_steps = self._thin_snapshots()
            self._fit_snapshots(spare_steps)
            return self._fit_all(processes, spare_steps)
        except (OSError, TraceError):
            return True

    def _scan(self, processes: list[Path]) -> None:
        """List the present attempt's files, and now and then look for attempts that have ended."""
        snapshots = self._snapshots
        snapshots.scan(each for each in processes if each not in self._restarted)
        count = len(snapshots.steps_by_process())
        is_due = time.monotonic() - self._last_search > _SEARCH_SECONDS
        if not count or not (is_due or count > self._searched_processes):
            return
        self._restarted = restarted_processes(processes)
        folders = [process / TENSORS for process in self._restarted]
        if self._settings.max_size_is_default:
            folders += folders_of_earlier_launches(self._folder, self._began)
        self._earlier = EarlierAttempts(self._folder.parent.parent, folders)
        snapshots.scan(each for each in processes if each not in self._restarted)
        self._last_search = time.monotonic()
        self._searched_processes = len(snapshots.steps_by_process())

    def _size_with_earlier(self, steps: Collection[int]) -> int:
        return self._snapshots.size(steps) + self._earlier.size(self._snapshots.needs())

    # Snapshots by themselves

    def _thin_snapshots(self) -> list[int]:
        """Drop those that no replay needs. Return the steps that stay only while there is room."""
        snapshots = self._snapshots
        essential, spaced = steps_to_keep(snapshots)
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

        self._drop_earlier(steps, room, even_the_last=False)
        for step in spare_steps:
            if snapshots.size(steps) > room_for_spare or self._size_with_earlier(steps) > room:
                self._drop_for_room(step)
        is_writing = any(map(snapshots.is_being_written, steps)) and len(steps) > 1
        limit = room_while_writing if is_writing else room
        if self._size_with_earlier(steps) <= limit:
            return
        for step in sorted(steps):
            size = snapshots.size([step])
            if size > room:
                reason = f"one needs {format_size(size)}, and {cause} {format_size(room)}"
                mark_no_snapshots(self._folder, reason)
                self._drop_for_room(step)
        for step in self._least_useful_snapshots(steps & snapshots.steps())[:-1]:
            if self._size_with_earlier(steps) > limit:
                self._drop_for_room(step)
        self._drop_earlier(steps, limit, even_the_last=True)

    def _drop_earlier(self, steps: set[int], limit: float, *, even_the_last: bool) -> None:
        while self._size_with_earlier(steps) > limit:
            if not self._earlier.drop_oldest(even_the_last=even_the_last):
                return

    def _settled_steps(self) -> set[int]:
        """Return the snapshots' steps, but for those that only some ranks have begun just now."""
        snapshots = self._snapshots
        now = time.monotonic()
        self._first_seen = {step: self._first_seen.get(step, now) for step in snapshots.steps()}
        settled = set()
        for step, first_seen in self._first_seen.items():
            is_new = now - first_seen < _SETTLING_SECONDS and snapshots.is_being_written(step)
            if not is_new or is_on_all_ranks(snapshots, step):
                settled.add(step)
        return settled

    def _room_on_disk(self) -> float:
        """Return this launch's part of half the space that the run's snapshots could have."""
        own = self._size_with_earlier(self._snapshots.steps())
        pooled = set(shared_files.names_in(shared_files.pool_of(self._folder.parent.parent)))
        pooled -= self._snapshots.needs() | self._earlier.needs
        others = sum(map(shared_files.size_in_name, pooled))
        if not own or (others and time.monotonic() - self._last_drop < _SETTLING_SECONDS):
            return math.inf  # what this launch has dropped is free once the others have too
        free = shutil.disk_usage(self._folder).free
        return (own + others + free) / 2 * own / (own + others)

    def _drop_for_room(self, step: int) -> None:
        self._snapshots.drop(step)
        self._last_drop = time.monotonic()

    def _least_useful_snapshots(self, steps: Iterable[int]) -> list[int]:
        """First those that will never be whole, and those after the first failure.

        Then come those that a rank lacks, and then the oldest.
        """
        snapshots = self._snapshots
        failure = first_failure(snapshots.other_files)

        def usefulness(step: int) -> tuple[bool, bool, bool, float, int]:
            is_abandoned = snapshots.is_being_written(step) and (
                self._has_ended or snapshots.has_lost_a_writer(step)
            )
            is_everywhere = is_on_all_ranks(snapshots, step)
            first_seen = self._first_seen.get(step, math.inf)  # a restart counts from 0 again
            return not is_abandoned, step <= failure, is_everywhere, first_seen, step

        return sorted(steps, key=usefulness)

    # All that --max-size bounds

    def _fit_all(self, processes: list[Path], spare_steps: list[int]) -> bool:
        snapshots = self._snapshots
        files = list(snapshots.other_files)
        for file in self._earlier.other_files:
            if file.path.is_relative_to(self._folder) and file.path.exists():
                files.append(file)
        if self._settings.max_size_is_default and not self._settings.keep:
            # Then these are the weights before a NaN, which go by the free space as snapshots do.
            files = [file for file in files if file.purpose != TensorFilePurpose.KEPT]
        steps = set() if self._settings.max_size_is_default else self._settled_steps()
        # Tensors that were written since they were listed are left to the next round.
        excess = sum(map(size_on_disk, self._folder.glob("*/*.h5"))) - self._settings.usable_size
        excess_of_calls = excess
        excess += sum(size_on_disk(file.path) for file in files)
        if not self._settings.max_size_is_default:
            self._drop_earlier(steps, -excess, even_the_last=False)
            excess += self._size_with_earlier(steps)

        for step in spare_steps:
            if excess > 0 and step in steps:
                excess -= snapshots.drop(step)
        marks = by_step(files, TensorFilePurpose.CHECKPOINT_MARK)
        for step in sorted(marks)[:-NEWEST_SNAPSHOTS_KEPT]:
            if excess > 0:
                excess -= _drop_files(marks.pop(step))
        freed = self._drop_old_detail(processes, excess)
        excess -= freed
        excess_of_calls -= freed
        kept = by_step(files, TensorFilePurpose.KEPT)
        for step in sorted(kept)[:-1]:
            if excess > 0:
                excess -= _drop_files(kept.pop(step))

        # The last tensors may use the room that is otherwise left for writes between two checks.
        excess -= self._settings.max_size - self._settings.usable_size
        for last_files in (*kept.values(), *marks.values()):
            if excess > 0:
                excess -= _drop_files(last_files)
        if not self._settings.max_size_is_default:
            size = self._size_with_earlier(steps)
            self._drop_earlier(steps, size - excess, even_the_last=True)
            excess -= size - self._size_with_earlier(steps)
        for step in self._least_useful_snapshots(steps):
            if excess > 0:
                excess -= snapshots.drop(step)
        black_boxes = by_step(files, TensorFilePurpose.BLACK_BOX)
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


def _drop_files(files: Collection[TensorFile]) -> int:
    """Delete these files, and return the bytes freed."""
    freed = 0
    for file in files:
        freed += size_on_disk(file.path)
        file.path.unlink(missing_ok=True)
        note_dropped(file.path.parent.parent, file.purpose, file.step)
    return freed
