"""Finds the run that the user means, and opens it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tracer.format import folder as layout
from tracer.format import scout
from tracer.format.errors import TraceError, Unreadable
from tracer.format.folder import RUNS, Place
from tracer.format.launch import Launch
from tracer.format.locks import is_locked
from tracer.format.reader import TraceFile
from tracer.format.salvage import salvage
from tracer.format.schema import TABLES
from tracer.format.tables import Tables
from tracer.format.trust import require_plain
from tracer.format.vocabulary import Kind, Note

from . import allowance
from .rank import Rank
from .run import Run
from .strangers import strangers

# Bytes of rows. In a larger run, damage shows only where it is read.
_VERIFIED_AT_ONCE = 64 << 20
_is_thorough = False
_opened_processes: ContextVar[set[Path]] = ContextVar("opened_processes")

Result = TypeVar("Result")


@contextmanager
def thoroughly() -> Iterator[None]:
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
    last: Run | None = None

    def reopen() -> Run:
        nonlocal last
        last = open_run(path, attempt, last)
        return last

    return reopen


def open_run(
    path: Path | None = None, attempt: int | None = None, earlier: Run | None = None
) -> Run:
    """Without `attempt`, the last one that trained."""
    path = latest_run() if path is None else path
    _require_run(path)
    while True:  # again if a rank was compacted meanwhile
        processes = layout.segment_folders(path)
        try:
            run = _open(path, processes, attempt, earlier)
        except TraceError:
            if all(map(layout.holds_segments, processes)):
                raise
            continue
        if all(map(layout.holds_segments, processes)):
            _opened_processes.get(set()).update(processes)
            return run


def despite_compaction(read: Callable[[], Result]) -> Result:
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


def _open(path: Path, processes: list[Path], attempt: int | None, earlier: Run | None) -> Run:
    allowance.grant(runs=1)
    running = set(filter(layout.is_running, processes))
    unreadable: list[str] = []
    known = {rank.file.path: rank for rank in earlier.ranks.values()} if earlier else {}
    files = (open_process(each, unreadable, known.get(each)) for each in processes)
    live = {file.path: file for file in files if file}
    places = [place for place in layout.places(path, live.values()) if place.rank is not None]
    attempts = sorted({place.attempt for place in places})
    if attempt is not None and attempt not in attempts:
        listed = ", ".join(map(str, attempts)) or "none"
        raise TraceError(f"{path} has no attempt {attempt}; it has {listed}")

    runs = []
    for number in reversed(attempts) if attempt is None else [attempt]:
        problems = list(unreadable)
        its_places = [place for place in places if place.attempt == number]
        ranks = _ranks(its_places, live, running, problems)
        if not ranks:
            raise TraceError(problems[0])
        ranks |= {
            n: old.again(is_running=rank.is_running)
            for n, rank in ranks.items()
            if (old := known.get(rank.file.path)) and old.file is rank.file and old.number == n
        }
        runs.append(Run(path, ranks, number, attempts, problems, [*strangers([*ranks.values()])]))
        if len(attempts) == 1 or any(map(_has_trained, ranks.values())):
            return runs[-1]
    if not runs:
        raise TraceError(
            unreadable[0] if unreadable else f"no rank has recorded anything in {path}"
        )
    return runs[0]


def _has_trained(rank: Rank) -> bool:
    return any(record.kind == Kind.BACKWARD for record in rank.file.records())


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


def _ranks(
    places: list[Place], live: dict[Path, TraceFile], running: set[Path], unreadable: list[str]
) -> dict[int, Rank]:
    with scout.expecting([place.path for place in places if place.path not in live], [*TABLES]):
        files = {
            place: live.get(place.path) or open_process(place.path, unreadable) for place in places
        }
    size = sum(file.tables.size for file in files.values() if file)
    ranks = {}
    for place, file in files.items():
        if file and place.rank is not None:
            with _noting(unreadable):
                # Segments have passed their checksums.
                if place.path not in live and (_is_thorough or size <= _VERIFIED_AT_ONCE):
                    salvage(file.tables)
                # A command begins again instead, and then has the job's end too.
                if place.path in live and _opened_processes.get(None) is None:
                    file.tables.survive_compaction(place.path.parents[2], f"rank{place.rank}.*h5")
                ranks[place.rank] = Rank(place.rank, file, is_running=place.path in running)
    return ranks


def open_process(
    path: Path, unreadable: list[str], earlier: Rank | None = None
) -> TraceFile | None:
    """A finished file or a folder of segments. Why it cannot be read is added to `unreadable`."""
    with _noting(unreadable):
        for folder in path.parents[:2] if path.is_dir() else ():
            require_plain(folder)
        tables = Tables(path, earlier.file.tables if earlier else None)
        allowance.grant(stored_bytes=tables.stored_bytes)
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
