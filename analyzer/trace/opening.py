"""Finds the run that the user means, and opens it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ranktrace._analyzer.trace import resource_limits
from ranktrace._analyzer.trace.attempts import (
    AttemptRanks,
    attempt_of_helper,
    by_content,
    by_name,
    last_sign_of_life,
)
from ranktrace._analyzer.trace.mixed_runs import mixed_run_warnings
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format import run_folder as layout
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
_is_thorough = False
_opened_processes: ContextVar[set[Path]] = ContextVar("opened_processes")

Result = TypeVar("Result")


@contextmanager
def verifying_all_rows() -> Iterator[None]:
    """Meanwhile even a large run is read whole when it is opened, to leave out what is damaged."""
    global _is_thorough
    _is_thorough = True
    try:
        yield
    finally:
        _is_thorough = False


def latest_run() -> Path:
    """The current folder if it is a run, else the last one written in `traces/`."""
    if layout.is_run(Path()):
        return Path()
    runs = [path for path in RUNS.glob("*/") if layout.is_run(path)]
    if not runs:
        raise TraceError(f"there is no run in {RUNS}/; name one, or make one with `trace record`")
    return max(runs, key=lambda path: (path.stat().st_mtime_ns, path.name))


def is_being_recorded(path: Path) -> bool:
    """Also while a `trace record` whose command has ended is compacting its files."""
    if any(map(is_locked, layout.segment_folders(path))):
        return True
    launches = ((folder, Launch.load(folder)) for folder in layout.launch_folders(path))
    return any(each and replace(each, exit_status=None).is_running(at) for at, each in launches)


def reopener(path: Path, attempt: int | None = None) -> Callable[[], Run]:
    """Opens a running job again and again. A rank that has written nothing is not read again."""
    last: list[Run] = []

    def reopen() -> Run:
        last[:] = [_with_folder(path, last, lambda folder: folder.run(attempt))]
        return last[0]

    return reopen


def open_run(path: Path | None = None, attempt: int | None = None) -> Run:
    """Without `attempt`, the last one that trained."""
    path = latest_run() if path is None else path
    return _with_folder(path, [], lambda folder: folder.run(attempt))


def with_other_attempts(run: Run, earlier: Sequence[Run] = ()) -> list[Run]:
    """`run` and then the rest of its attempts, unless it was asked for by its number.

    A rank of the `earlier` runs that has written nothing since is not read again.
    """
    if run.was_chosen or len(run.attempts) == 1:
        return [run]
    return [run, *_with_folder(run.path, earlier, lambda folder: folder.others_than(run))]


def attempt_of(file: Path) -> int | None:
    """Of a rank's finished file."""
    attempts = _with_folder(file.parent, [], lambda folder: folder.attempts)
    for number, attempt in attempts.items():
        if any(place.path == file for place in attempt.places):
            return number
    return None


def _with_folder(path: Path, earlier: Sequence[Run], read: Callable[["_Folder"], Result]) -> Result:
    _require_run(path)
    while True:  # again if a rank was compacted meanwhile
        processes = layout.segment_folders(path)
        try:
            result = read(_Folder(path, processes, earlier))
        except TraceError:
            if all(map(layout.holds_segments, processes)):
                raise
            continue
        if all(map(layout.holds_segments, processes)):
            _opened_processes.get(set()).update(processes)
            return result


def retry_on_compaction(read: Callable[[], Result]) -> Result:
    """Begins again whenever a run that `read` has opened loses segments to compaction."""
    while True:
        token = _opened_processes.set(processes := set[Path]())
        try:
            return read()
        except Unreadable:
            if all(map(layout.holds_segments, processes)):
                raise
        finally:
            _opened_processes.reset(token)


class _Folder:
    """A run's processes at one moment, by attempt."""

    def __init__(self, path: Path, processes: list[Path], earlier: Sequence[Run]) -> None:
        resource_limits.extend_budget(runs=1)
        self._path, self._live = path, set(processes)
        self._running = set(filter(layout.is_running, processes))
        self._known = {rank.file.path: rank for run in earlier for rank in run.ranks.values()}
        self._files: dict[Path, TraceFile] = {}
        self._problems: dict[Path, list[str]] = {}
        live = self._open(processes)
        self._unplaced = [problem for each in processes for problem in self._problems[each]]

        places = layout.places(path, live.values())
        self.attempts = self._grouped([place for place in places if place.rank is not None])
        self._add_helpers([place.path for place in places if place.rank is None])

    def run(self, number: int | None) -> Run:
        if number is not None:
            return self._chosen(number)
        found, problems = [], list(self._unplaced)
        # A helper is the default only if no rank has trained.
        order = sorted(
            self.attempts, key=lambda n: (self.attempts[n].attempt_context.is_helper, -n)
        )
        for each in order:
            if run := self._attempt(each, problems):
                found.append(run)
                if len(order) == 1 or any(_has_trained(rank.file) for rank in run.ranks.values()):
                    found = [run]
                    break
        if not found:
            nothing = f"no rank has recorded anything in {self._path}"
            raise TraceError(problems[0] if problems else nothing)
        found[0].add_damage(problems)
        return found[0]

    def others_than(self, run: Run) -> list[Run]:
        """An attempt of which nothing can be read becomes damage of `run`."""
        others: list[Run] = []
        problems: list[str] = []
        for number in self.attempts:
            if number != run.attempt and (other := self._attempt(number, problems)):
                others.append(other)
        run.add_damage(problems)
        return others

    def _chosen(self, number: int) -> Run:
        if number not in self.attempts:
            listed = ", ".join(map(str, self.attempts)) or "none"
            raise TraceError(f"{self._path} has no attempt {number}; it has {listed}")
        problems: list[str] = []
        if not (run := self._attempt(number, problems)):
            raise TraceError(problems[0])
        run.add_damage(self._unplaced)
        run.was_chosen = True
        return run

    def _grouped(self, places: list[ProcessPlace]) -> dict[int, AttemptRanks]:
        if len({place.attempt for place in places}) <= 1:
            return by_name(places)
        files = self._open([place.path for place in places])
        attempts = by_content({place: files[place.path] for place in places if place.path in files})
        for place in places:
            if place.path not in files:  # so only its name can tell
                attempts.setdefault(place.attempt, AttemptRanks([])).places.append(place)
        return dict(sorted(attempts.items()))

    def _add_helpers(self, paths: list[Path]) -> None:
        """Those that trained are attempts too. They come last, so the ranks keep their numbers."""
        files = self._open(paths)
        for path in sorted(files, key=lambda path: _started(files[path])):
            with _noting(self._problems[path]):
                if _has_trained(files[path]):
                    number = max(self.attempts, default=-1) + 1
                    self.attempts[number] = attempt_of_helper(path, files[path])
        self._unplaced += [problem for path in paths for problem in self._problems[path]]

    def _open(self, paths: Sequence[Path]) -> dict[Path, TraceFile]:
        """Those that can be read."""
        new = [path for path in paths if path not in self._problems]
        with metadata_process.prefetching(
            [path for path in new if path not in self._live], [*TABLES]
        ):
            for path in new:
                self._problems[path] = []
                if file := open_process(path, self._problems[path], self._known.get(path)):
                    self._files[path] = file
        return {path: self._files[path] for path in paths if path in self._files}

    def _attempt(self, number: int, lost: list[str]) -> Run | None:
        """None if no rank of it can be read. The reasons are then added to `lost`."""
        places, attempt_context = self.attempts[number]
        files = self._open([place.path for place in places])
        problems = [problem for place in places for problem in self._problems[place.path]]
        is_small = sum(file.tables.size for file in files.values()) <= _VERIFIED_AT_ONCE
        ranks = {}
        for place in places:
            if place.path in files and place.rank is not None:
                with _noting(problems):
                    # Segments have passed their checksums.
                    if place.path not in self._live and (_is_thorough or is_small):
                        salvage(files[place.path].tables)
                    ranks[place.rank] = self._rank(place.rank, place.path, number)
        if not ranks:
            lost += problems
            return None
        foreign = list(mixed_run_warnings(list(ranks.values())))
        return Run(
            self._path, ranks, number, list(self.attempts), problems, foreign, attempt_context
        )

    def _rank(self, number: int, path: Path, attempt: int) -> Rank:
        file, is_running = self._files[path], path in self._running
        if is_running and len(self.attempts) > 1:  # its command may have gone on to another
            is_running = _is_alive(file)
        if path in self._live and not is_running and not file.tables.damage:
            file.tables.damage = _tensors_beyond_its_end(file)
        # A command begins again instead, and then has the job's end too.
        if path in self._live and _opened_processes.get(None) is None:
            is_helper = self.attempts[attempt].attempt_context.is_helper
            names = "helper-*.h5" if is_helper else f"rank{number}.*h5"
            file.tables.survive_compaction(self._path, names)
        old = self._known.get(path)
        if old and old.file is file and old.number == number:
            return old.again(is_running=is_running)
        return Rank(number, file, is_running=is_running)


def _is_alive(file: TraceFile) -> bool:
    """Other hosts may not see its lock, but they see its heartbeat."""
    if is_locked(file.path):
        return True
    is_recent = time.time() - last_sign_of_life(file) < _PRESUMED_DEAD_SECONDS
    return is_recent and not file.has_event(Kind.EXIT)


def _tensors_beyond_its_end(file: TraceFile) -> str | None:
    """A power cut can take the last rows with their commits, and leave a later snapshot."""
    count = file.tables.length("events")
    last = int(file.tables.rows("events", max(count - 1, 0), count)["step"].max(initial=0))
    for bundle in tensor_files_in(layout.tensors_folder(file.path)):
        if bundle.step > last + 1:
            return f"{file.path} has lost its end, since it has tensors of step {bundle.step}"
    return None


def _started(file: TraceFile) -> float:
    return float((file.note(Note.PROCESS) or {}).get("started", 0))


def _has_trained(file: TraceFile) -> bool:
    return file.has_event(Kind.BACKWARD, Kind.OPTIMIZER_STEP)


def _require_run(path: Path) -> None:
    if not path.exists():
        raise TraceError(f"{path} does not exist")
    if not path.is_dir():
        hint = f"; did you mean {path.parent}?" if layout.is_run(path.parent) else ""
        raise TraceError(f"{path} is a file, and a run is a folder{hint}")
    if not layout.is_run(path):
        inner = sorted(each for each in path.glob("*/") if layout.is_run(each))
        hint = f"; did you mean {inner[-1]}?" if inner else ""
        raise TraceError(f"{path} is not a run: it holds no rank0.h5 or other rank's file{hint}")


def open_process(
    path: Path, unreadable: list[str], earlier: Rank | None = None
) -> TraceFile | None:
    """A finished file or a folder of segments. Why it cannot be read is added to `unreadable`."""
    with _noting(unreadable):
        for folder in path.parents[:2] if path.is_dir() else ():
            require_plain(folder)
        if earlier is not None and not path.is_dir() and not earlier.file.tables.was_compacted:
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


@contextmanager
def _noting(unreadable: list[str]) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        unreadable.append(str(error))
