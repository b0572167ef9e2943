"""One launch's share of a run folder: claim it, point the command at it, and finish it."""

import contextlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from pathlib import Path

from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.locks import is_locked, locked
from ranktrace._tracer.format.launch import HEARTBEAT_SECONDS, LAUNCH_FILE, Launch
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.vocabulary import Kind, Note
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.startup.process_keys import CLAIMS_FOLDER, IMPORTED_TORCH
from ranktrace._tracer.launch.stop_markers import CAUSE_STALLED, FULL_FILE, mark_stopped
from ranktrace._tracer.launch.supervisor.size_limit import SizeLimiter

# Holds room for the launch's last description, so that a full disk does not lose the exit status.
_SPARE_FILE = "spare"
_LINGERING_SECONDS = 5  # for ranks that were told to stop, and whose launcher did not wait
_STALL_SECONDS = 2  # without an answer from the folder
_FASTEST_BYTES_PER_SECOND = 500e6  # at which a job writes kept tensors
_SHORTEST_PAUSE_SECONDS = 0.05
_LAST_EVENTS = 256  # among which a process's exit lies


def free_bytes(run: Path) -> int:
    """On the file system that the run will be on."""
    existing = next(path for path in (run, *run.absolute().parents) if os.path.exists(path))
    return shutil.disk_usage(existing).free


def reserve_run(name: str) -> Path:
    """Makes the folder, since two commands may choose their names in the same second."""
    try:
        layout.RUNS.mkdir(exist_ok=True)
        return next(filter(_make_folder, _default_names(name)))
    except OSError as error:
        raise TraceError(f"cannot write to {layout.RUNS}: {error.strerror}") from error


def _default_names(name: str) -> Iterator[Path]:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    yield layout.RUNS / stem
    yield from (layout.RUNS / f"{stem}-{number}" for number in itertools.count(2))


def _make_folder(path: Path) -> bool:
    """False if something was there."""
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


class LaunchFolder:
    def __init__(
        self, run: Path, launch: Launch, *, force: bool = False, is_reserved: bool = False
    ) -> None:
        self.run, self.launch = run, launch
        self.folder = run.absolute() / layout.LIVE / launch.id
        settings = launch.settings
        self._headroom = settings.max_size // 8  # for what is written between two rounds
        self._housekeeper = SizeLimiter(
            self.folder, settings.max_size - self._headroom, settings.snapshot_steps
        )
        self._beating: Future[None] | None = None
        self._housekeeping: Future[None] | None = None
        self._has_ended = threading.Event()
        self._stalls: list[tuple[float, float]] = []  # when each began and ended
        self._made_run = is_reserved
        try:
            self._made_run |= _make_folder(run)
            if not run.is_dir():
                raise TraceError(f"{run} is a file; -o names the folder for the run")
            with locked(run):  # or two jobs that begin together would both find it free
                self._make_room(force)
                self.folder.mkdir(parents=True)
                launch.save(self.folder)
            (self.folder / _SPARE_FILE).write_bytes(2 * (self.folder / LAUNCH_FILE).read_bytes())
        except OSError as error:
            with contextlib.suppress(OSError):
                self._remove_folder()
            raise TraceError(f"cannot write to {run}: {error.strerror}") from error

    def inject_into(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment in which Python processes record themselves here."""
        injected = variables.with_bootstrap(environment)
        injected.pop(variables.PARENT_KEY, None)
        injected[variables.FOLDER] = str(self.folder)
        injected[variables.ENTROPY] = self.launch.entropy
        return injected

    def heartbeat(self) -> None:
        self._touch()
        self._keep_limit()

    def start_housekeeping(self) -> None:
        """Until `finish`, on threads, so that a folder which stalls holds up no signal."""
        self._beating = in_background(self._beat)
        self._housekeeping = in_background(self._keep_house)

    def stop_housekeeping(self) -> Future[None] | None:
        """Returns its last round, which may still be under way."""
        self._has_ended.set()
        return self._housekeeping

    def wait_for(
        self, work: Future[None], patience: float, should_stop: Callable[[], bool] = bool
    ) -> bool:
        """False once the folder has not answered for `patience` seconds, or we `should_stop`."""
        probe, asked = in_background(self._touch), time.monotonic()
        while not ends_within(work, 0.1):
            if probe.done():
                probe, asked = in_background(self._touch), time.monotonic()
            if should_stop() or time.monotonic() - asked > patience:
                return False
        return True

    def why_nothing_was_recorded(self) -> str:
        """In case that is so. Ask before `finish`, which removes the evidence."""
        if not (self.folder / LAUNCH_FILE).exists():
            return f"{self.run} was deleted while the command ran"
        outcomes = {
            path.read_text(errors="replace") for path in self.folder.glob(f"{CLAIMS_FOLDER}/*")
        }
        if failures := sorted(outcomes - {"", IMPORTED_TORCH}):
            return f"the recorder could not attach: {failures[0]}"
        if IMPORTED_TORCH in outcomes:
            return "torch was imported, but no model, optimizer, data loader or collective ran"
        if outcomes:
            return "Python ran, but it never imported torch"
        return (
            "the command started no Python 3.11 or later that reads PYTHONPATH (python -I, -E "
            "and -S ignore it, and containers drop it: run `trace record` inside them)"
        )

    def finish(self, exit_status: int, *, interrupted: bool = False) -> bool:
        """Compact this launch's processes, and return whether it has any.

        A kill at any point leaves each of them whole in one place.
        """
        self.launch = replace(self.launch, exit_status=exit_status, interrupted=interrupted)
        run = self.run.absolute()
        self.stop_housekeeping()
        self._touch()
        try:
            if self.folder.exists():
                (self.folder / _SPARE_FILE).unlink(missing_ok=True)
                self.launch.save(self.folder)
            wait([each for each in (self._beating, self._housekeeping) if each is not None])
            self._await_ranks()
            self._housekeeper.keep_limit(self._headroom)
            files = {path: TraceFile(path) for path in self._processes()}
            if self._stalls:
                self._mark_lost_ends(files.values())
            places = [place for place in layout.places(run, files.values()) if place.path in files]
            # Helpers first: they are known as such only while the ranks' segments are there.
            for place in sorted(places, key=lambda place: place.rank is not None):
                self._finish_process(files.pop(place.path), place)
        except OSError as error:
            raise TraceError(f"cannot compact {self.run}: {error.strerror or error}") from error
        self._remove_folder()
        return bool(places) or self.folder.exists()

    def _touch(self) -> None:
        began = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.folder / LAUNCH_FILE)
        if time.time() - began > _STALL_SECONDS:
            self._stalls.append((began, time.time()))

    def _beat(self) -> None:
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            self._touch()

    def _keep_limit(self) -> None:
        if not self._housekeeper.keep_limit(self._headroom):
            with contextlib.suppress(OSError):
                (self.folder / FULL_FILE).touch()

    def _keep_house(self) -> None:
        """More often under a small limit, but for no more than half of the time."""
        shortest = max(self._headroom / _FASTEST_BYTES_PER_SECOND, _SHORTEST_PAUSE_SECONDS)
        pause = shortest
        while not self._has_ended.wait(min(pause, HEARTBEAT_SECONDS)):
            began = time.monotonic()
            self._keep_limit()
            pause = max(shortest, time.monotonic() - began)

    def _mark_lost_ends(self, files: Iterable[TraceFile]) -> None:
        """A process that ended during a stall could write neither its last events nor why not."""
        for file in files:
            last_alive = layout.last_notes(file)[Note.ALIVE]
            if last_alive is not None and not self._was_stalled_near(last_alive):
                continue
            count = file.tables.length("events")
            last = file.records(range(max(count - _LAST_EVENTS, 0), count))
            if not any(record.kind == Kind.EXIT for record in last):
                mark_stopped(file.path, CAUSE_STALLED)

    def _was_stalled_near(self, moment: float) -> bool:
        return any(
            began - _LINGERING_SECONDS < moment < ended + _LINGERING_SECONDS
            for began, ended in self._stalls
        )

    def _processes(self) -> list[Path]:
        folders = layout.segment_folders(self.run.absolute())
        return [path for path in folders if path.parent == self.folder]

    def _living_processes(self) -> list[Path]:
        """Also those that have yet to write a segment."""
        return list(filter(is_locked, self.folder.glob("*/")))

    def _await_ranks(self) -> None:
        """Those of a launcher that was killed train on, and must keep their segments."""
        deadline = time.monotonic() + _LINGERING_SECONDS
        while living := self._living_processes():
            if time.monotonic() > deadline:
                places = layout.places(self.run.absolute(), map(TraceFile, self._processes()))
                if set(living) - {place.path for place in places if place.rank is None}:
                    raise TraceError(f"ranks outlive the command, so {self.run} is not compacted")
                return
            time.sleep(0.05)

    def _finish_process(self, file: TraceFile, place: layout.ProcessPlace) -> None:
        if file.tables.damage:
            raise TraceError(file.tables.damage)
        notes = {Note.LAUNCH: asdict(self.launch), **layout.last_notes(file)}
        compact(file.tables, draft := self.folder / place.finished_name, notes)
        with layout.free_name(self.run.absolute(), place) as target:
            _share_tensors(layout.tensors_folder(file.path), layout.tensors_folder(target))
            draft.rename(target)
        (file.path / layout.FIRST_SEGMENT).unlink()
        shutil.rmtree(file.path)

    def _remove_folder(self) -> None:
        """But not from under a rank that has begun to record since its launcher was killed."""
        entries = sorted(self.folder.glob("*"), key=lambda path: path.name == LAUNCH_FILE)
        if self._living_processes():
            return
        for path in entries:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for folder in (self.folder, *self.folder.parents[: 1 + self._made_run]):
            with contextlib.suppress(OSError):  # another node may still be writing
                folder.rmdir()

    def _make_room(self, force: bool) -> None:
        run = self.run
        if not layout.is_run(run):
            # `live` alone is another node's launch, caught as it begins.
            if any(path.name != layout.LIVE for path in run.iterdir()):
                raise TraceError(f"{run} holds other files and is not a run; choose another -o")
            return
        earlier = [path for path in layout.finished_files(run) if not self._is_this_jobs(path)]
        processes = layout.segment_folders(run)
        # Ranks that start after their command has ended make a folder with no launch in it.
        for folder in sorted({*layout.launch_folders(run), *(path.parent for path in processes)}):
            other = Launch.load(folder)
            its_processes = [path for path in processes if path.parent == folder]
            if other is None and not _holds_a_launch(folder, its_processes):
                continue  # it has finished just now
            running = other is not None and other.is_running(folder)
            running |= any(map(is_locked, its_processes))
            if other and other.job == self.launch.job and (running or self.launch.job_is_named):
                continue
            if running:
                raise TraceError(
                    f"another job is recording to {run}; choose another -o, or give the "
                    "commands of one job the same --job-id"
                )
            earlier.append(folder)
        if earlier and not force:
            raise TraceError(f"{run} holds an earlier run; choose another -o, or add --force")
        for path in earlier:
            if path.is_file():
                shutil.rmtree(layout.tensors_folder(path), ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):  # the other nodes are clearing it too
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _is_this_jobs(self, path: Path) -> bool:
        if not self.launch.job_is_named:
            return False
        try:
            other = layout.launch_of(TraceFile(path))
        except TraceError:
            return False
        return other is not None and other.job == self.launch.job


def _holds_a_launch(folder: Path, processes: list[Path]) -> bool:
    return (folder / LAUNCH_FILE).exists() or any(map(layout.holds_segments, processes))


def _share_tensors(source: Path, target: Path) -> None:
    """By hard links, since readers look in one place until the finished file appears."""
    shutil.rmtree(target, ignore_errors=True)  # from a command that was killed right after this
    if not source.exists():
        return
    target.mkdir()
    for path in source.glob("*.h5"):
        try:
            os.link(path, target / path.name)
        except OSError:  # not every file system has them
            path.rename(target / path.name)
