"""Finds the run that the user means, and opens it. `open_run` is the way in.

A folder may hold several attempts, damaged files, and processes that are still writing. A live
process's segments can also be compacted into a finished file at any moment, even while they are
read. A command then begins again, under `retry_on_compaction`. For other callers, the rank's tables
switch to the finished file.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.attempts import (
    AttemptRanks,
    attempt_of_helper,
    group_by_content,
    group_by_name,
    last_sign_of_life,
)
from ranktrace._analyzer.trace.mixed_runs import mixed_run_warnings
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.filesystem.locks import is_locked
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.salvage import salvage
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.run_folder import RUNS, ProcessPlace
from ranktrace._tracer.format.schema import TABLES
from ranktrace._tracer.format.tensor_files import tensor_files_in
from ranktrace._tracer.format.vocabulary import Kind, Note

# Bytes of rows. In a larger run, damage shows only where it is read.
_VERIFIED_AT_ONCE = 64 << 20
_PRESUMED_DEAD_SECONDS = 30  # without a heartbeat

_verifies_all_rows = False
# Under `retry_on_compaction`, the folders of segments that have been opened.
_opened_processes: ContextVar[set[Path]] = ContextVar("opened_processes")

Result = TypeVar("Result")


def open_run(path: Path | None = None, attempt: int | None = None) -> Run:
    """Open a run, by default the latest. Without `attempt`, open its last attempt that trained."""
    if path is None:
        path = latest_run()
    return _read_folder(path, [], lambda folder: folder.open_attempt(attempt))


def reopener(path: Path, attempt: int | None = None) -> Callable[[], Run]:
    """Return a function that opens a running job anew at each call.

    A rank that has written nothing since the last call is not read again.
    """
    earlier: list[Run] = []

    def reopen() -> Run:
        nonlocal earlier
        run = _read_folder(path, earlier, lambda folder: folder.open_attempt(attempt))
        earlier = [run]
        return run

    return reopen


def with_other_attempts(run: Run, earlier: Sequence[Run] = ()) -> list[Run]:
    """Return `run` and then the rest of its attempts, unless it was asked for by its number.

    A rank of the `earlier` runs that has written nothing since is not read again.
    """
    if run.was_chosen or len(run.attempts) == 1:
        return [run]
    return [run, *_read_folder(run.path, earlier, lambda folder: folder.open_others(run))]


def attempt_of(file: Path) -> int | None:
    """Return the number of the attempt to which a rank's finished file belongs."""
    attempts = _read_folder(file.parent, [], lambda folder: folder.attempts)
    for number, attempt in attempts.items():
        if any(place.path == file for place in attempt.places):
            return number
    return None


def latest_run() -> Path:
    """Return the current folder if it is a run, or else the last one written in `traces/`."""
    if run_folder.is_run(Path()):
        return Path()
    runs = [path for path in RUNS.glob("*/") if run_folder.is_run(path)]
    if not runs:
        raise TraceError(f"there is no run in {RUNS}/; name one, or make one with `trace record`")
    return max(runs, key=recency)


def recency(run: Path) -> tuple[int, str]:
    """Return a key that sorts runs by when they were last written."""
    return run.stat().st_mtime_ns, run.name


def is_being_recorded(path: Path) -> bool:
    """Return whether a run's job still runs, or its `trace record` is still compacting files."""
    if any(map(is_locked, run_folder.segment_folders(path))):
        return True
    for folder in run_folder.launch_folders(path):
        launch = Launch.load(folder)
        if launch and replace(launch, exit_status=None).is_running(folder):
            return True
    return False


@contextmanager
def verifying_all_rows() -> Iterator[None]:
    """Read even a large run whole when it is opened, so that its damaged part is left out."""
    global _verifies_all_rows
    _verifies_all_rows = True
    try:
        yield
    finally:
        _verifies_all_rows = False


def retry_on_compaction(read: Callable[[], Result]) -> Result:
    """Call `read`, and again whenever a run that it has opened loses segments to compaction."""
    while True:
        processes: set[Path] = set()
        token = _opened_processes.set(processes)
        try:
            return read()
        except Unreadable:
            if not _was_any_compacted(processes):
                raise
        finally:
            _opened_processes.reset(token)


def open_process(
    path: Path, unreadable: list[str], earlier: Rank | None = None
) -> TraceFile | None:
    """Open a finished file or a folder of segments, or else add to `unreadable` why not.

    The file of an `earlier` opening is returned if nothing has been written since.
    """
    with _collecting_damage(unreadable):
        if path.is_dir():
            for folder in path.parents[:2]:  # its launch's, and `live`
                require_plain(folder)
        elif earlier is not None and not earlier.file.tables.was_compacted:
            return earlier.file  # a finished file does not change
        tables = Tables(path, earlier.file.tables if earlier else None)
        resource_limits.extend_budget(stored_bytes=tables.stored_bytes)
        if earlier is not None and tables.has_rows_of(earlier.file.tables):
            return earlier.file
        if tables.is_truncated:
            salvage(tables)
        file = TraceFile(tables)
        for note in (Note.PROCESS, Note.RANK, Note.LAUNCH):  # every command needs these
            file.note(note)
        if tables.damage and not file.note(Note.RANK):  # nothing says whose it is
            raise Unreadable(tables.damage)
        return file
    return None


def _read_folder(
    path: Path, earlier: Sequence[Run], read: Callable[["_FolderState"], Result]
) -> Result:
    """Call `read` on a run's folder, and again if one of its ranks was compacted meanwhile."""
    _require_run(path)
    while True:
        processes = run_folder.segment_folders(path)
        try:
            result = read(_FolderState(path, processes, earlier))
        except TraceError:
            if not _was_any_compacted(processes):
                raise
            continue
        if not _was_any_compacted(processes):
            _opened_processes.get(set()).update(processes)
            return result


def _was_any_compacted(processes: Iterable[Path]) -> bool:
    return not all(map(run_folder.holds_segments, processes))


class _FolderState:
    """The processes in a run's folder at one moment, by attempt. Each is opened once at most."""

    def __init__(self, path: Path, live_processes: list[Path], earlier: Sequence[Run]) -> None:
        resource_limits.extend_budget(runs=1)
        self._path = path
        self._live = set(live_processes)
        self._running = set(filter(run_folder.is_running, live_processes))
        self._earlier_ranks: dict[Path, Rank] = {}
        for run in earlier:
            self._earlier_ranks |= {rank.file.path: rank for rank in run.ranks.values()}
        self._files: dict[Path, TraceFile] = {}  # of the processes that could be opened
        self._damage: dict[Path, list[str]] = {}  # of all that were tried

        live_files = self._open(live_processes)
        self._damage_outside_attempts = self._damage_of(live_processes)
        places = run_folder.places(path, live_files.values())
        self.attempts = self._group([place for place in places if place.rank is not None])
        self._add_helpers([place.path for place in places if place.rank is None])

    def open_attempt(self, number: int | None) -> Run:
        """Open an attempt by its number, or else the one that a user most likely means."""
        return self._open_default() if number is None else self._open_chosen(number)

    def open_others(self, run: Run) -> list[Run]:
        """Open all attempts but `run`. One of which nothing can be read becomes damage of `run`."""
        others = []
        damage: list[str] = []
        for number in self.attempts:
            if number != run.attempt:
                others.append(self._try_attempt(number, damage))
        run.add_damage(damage)
        return [other for other in others if other]

    def _open_default(self) -> Run:
        """Open the last attempt that trained, or else the last that can be read."""

        def preference(number: int) -> tuple[bool, int]:
            # A helper is the default only if no rank has trained.
            return self.attempts[number].attempt_context.is_helper, -number

        damage = list(self._damage_outside_attempts)
        default = None
        for number in sorted(self.attempts, key=preference):
            run = self._try_attempt(number, damage)
            if run is None:
                continue
            if len(self.attempts) == 1 or any(_has_trained(r.file) for r in run.ranks.values()):
                default = run
                break
            default = default or run
        if default is None:
            nothing = f"no rank has recorded anything in {self._path}"
            raise TraceError(damage[0] if damage else nothing)
        default.add_damage(damage)
        return default

    def _open_chosen(self, number: int) -> Run:
        if number not in self.attempts:
            listed = ", ".join(map(str, self.attempts)) or "none"
            raise TraceError(f"{self._path} has no attempt {number}; it has {listed}")
        damage: list[str] = []
        run = self._try_attempt(number, damage)
        if run is None:
            raise TraceError(damage[0])
        run.add_damage(self._damage_outside_attempts)
        run.was_chosen = True
        return run

    def _group(self, places: list[ProcessPlace]) -> dict[int, AttemptRanks]:
        if len({place.attempt for place in places}) <= 1:
            return group_by_name(places)
        files = self._open([place.path for place in places])
        readable = {place: files[place.path] for place in places if place.path in files}
        attempts = group_by_content(readable)
        for place in places:
            if place not in readable:  # so only its name can tell
                attempts.setdefault(place.attempt, AttemptRanks([])).places.append(place)
        return dict(sorted(attempts.items()))

    def _add_helpers(self, paths: list[Path]) -> None:
        """Add an attempt for each helper that trained. The ranks' attempts keep their numbers."""
        files = self._open(paths)
        for path in sorted(files, key=lambda path: _start_time(files[path])):
            with _collecting_damage(self._damage[path]):
                if _has_trained(files[path]):
                    number = max(self.attempts, default=-1) + 1
                    self.attempts[number] = attempt_of_helper(path, files[path])
        self._damage_outside_attempts += self._damage_of(paths)

    def _open(self, paths: Sequence[Path]) -> dict[Path, TraceFile]:
        """Return the files of those processes that can be read."""
        new = [path for path in paths if path not in self._damage]
        finished = [path for path in new if path not in self._live]
        with metadata_process.prefetching(finished, [*TABLES]):
            for path in new:
                self._damage[path] = []
                if file := open_process(path, self._damage[path], self._earlier_ranks.get(path)):
                    self._files[path] = file
        return {path: self._files[path] for path in paths if path in self._files}

    def _damage_of(self, paths: Iterable[Path]) -> list[str]:
        damage = []
        for path in paths:
            damage += self._damage[path]
        return damage

    def _try_attempt(self, number: int, reasons: list[str]) -> Run | None:
        """Open an attempt. If none of its ranks can be read, add to `reasons` why not."""
        places, context = self.attempts[number]
        paths = [place.path for place in places]
        files = self._open(paths)
        damage = self._damage_of(paths)
        is_small = sum(file.tables.size for file in files.values()) <= _VERIFIED_AT_ONCE
        ranks = {}
        for place in places:
            if place.path not in files or place.rank is None:
                continue
            with _collecting_damage(damage):
                # Segments have passed their checksums.
                if place.path not in self._live and (_verifies_all_rows or is_small):
                    salvage(files[place.path].tables)
                ranks[place.rank] = self._rank(place.rank, place.path, is_helper=context.is_helper)
        if not ranks:
            reasons += damage
            return None
        mixed = list(mixed_run_warnings(list(ranks.values())))
        return Run(self._path, ranks, number, list(self.attempts), damage, mixed, context)

    def _rank(self, number: int, path: Path, *, is_helper: bool) -> Rank:
        file = self._files[path]
        is_running = path in self._running
        if is_running and len(self.attempts) > 1:  # its command may have gone on to another
            is_running = _is_alive(file)
        if path in self._live:
            if not is_running and not file.tables.damage:
                file.tables.damage = _tensors_beyond_its_end(file)
            # A command begins again instead, and then has the job's end too.
            if _opened_processes.get(None) is None:
                names = "helper-*.h5" if is_helper else f"rank{number}.*h5"
                file.tables.survive_compaction(self._path, names)
        earlier = self._earlier_ranks.get(path)
        if earlier and earlier.file is file and earlier.number == number:
            return earlier.reopened(is_running=is_running)
        return Rank(number, file, is_running=is_running)


def _is_alive(file: TraceFile) -> bool:
    """Other hosts may not see a process's lock, but they see its heartbeat."""
    if is_locked(file.path):
        return True
    is_recent = time.time() - last_sign_of_life(file) < _PRESUMED_DEAD_SECONDS
    return is_recent and not file.has_event(Kind.EXIT)


def _tensors_beyond_its_end(file: TraceFile) -> str | None:
    """A power cut can take the last rows with their commits, and leave a later snapshot."""
    last_step = file.last_predicted_step
    for tensor_file in tensor_files_in(run_folder.tensors_folder(file.path)):
        if tensor_file.step > last_step + 1:
            return f"{file.path} has lost its end, since it has tensors of step {tensor_file.step}"
    return None


def _start_time(file: TraceFile) -> float:
    return float((file.note(Note.PROCESS) or {}).get("started", 0))


def _has_trained(file: TraceFile) -> bool:
    return file.has_event(Kind.BACKWARD, Kind.OPTIMIZER_STEP)


def _require_run(path: Path) -> None:
    if not path.exists():
        raise TraceError(f"{path} does not exist")
    if not path.is_dir():
        hint = f"; did you mean {path.parent}?" if run_folder.is_run(path.parent) else ""
        raise TraceError(f"{path} is a file, and a run is a folder{hint}")
    if not run_folder.is_run(path):
        inner_runs = sorted(filter(run_folder.is_run, path.glob("*/")))
        hint = f"; did you mean {inner_runs[-1]}?" if inner_runs else ""
        raise TraceError(f"{path} is not a run: it holds no rank0.h5 or other rank's file{hint}")


@contextmanager
def _collecting_damage(damage: list[str]) -> Iterator[None]:
    """Leave the block at an `Unreadable`, and add its message to `damage`."""
    try:
        yield
    except Unreadable as error:
        damage.append(str(error))
