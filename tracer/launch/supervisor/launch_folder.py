"""Manages `RUN/live/<launch id>`, the folder into which one launch's processes write.

`trace record`, `trace replay` and `ranktrace.record()` all use it in the same way:

1. Create a `LaunchFolder`, and start the command in the environment from `inject_into`.
2. While the command runs, keep up the heartbeat and the size limit.
3. Call `finish`, which compacts each process's segments into one file in the run's folder.
"""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.locks import is_locked, locked
from ranktrace._tracer.format.launch import HEARTBEAT_SECONDS, LAUNCH_FILE, Launch
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.shared_files import clear_pool, keep_shared_files
from ranktrace._tracer.format.tensor_files import tensor_files_in
from ranktrace._tracer.format.vocabulary import Kind, Note
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.startup.process_keys import CLAIMS_FOLDER, IMPORTED_TORCH
from ranktrace._tracer.launch.stop_markers import (
    CAUSE_STALLED,
    FULL_FILE,
    mark_stopped,
    why_no_snapshots,
)
from ranktrace._tracer.launch.supervisor.output_folder import (
    make_new_folder,
    make_room,
    remove_path,
)
from ranktrace._tracer.launch.supervisor.size_limit import SizeLimiter

# Reserves room for the final launch file, so that a full disk does not lose the exit status.
_SPARE_FILE = "spare"

# How long ranks may live on after the command, if they were told to stop and it did not wait.
_LINGERING_SECONDS = 5
_LOCKING_SECONDS = 3  # that a process may need, on a busy machine, to lock its new folder
_STALL_SECONDS = 2  # a folder that takes longer than this to answer has stalled
_POLL_RANKS_SECONDS = 0.05
_POLL_WORK_SECONDS = 0.1

# A share of the size limit is left free for what the job writes between two checks. The checks are
# timed so that a job which writes kept tensors at this rate does not exceed it.
_FASTEST_BYTES_PER_SECOND = 500e6
_SHORTEST_PAUSE_SECONDS = 0.05
# A check looks at every file of every rank. On a shared file system that is a request to the server
# for each, and on NFS it flushes a file that is being written. So checks get a small share of the
# time, where the limit allows.
_PAUSE_PER_CHECK_SECOND = 50

_EXIT_SEARCH_EVENTS = 256  # a process's exit event is among this many last events


class _FolderStall(NamedTuple):
    """A period in which the folder did not answer, in seconds since the epoch."""

    began: float
    ended: float


class LaunchFolder:
    """One launch's part of a run. Creating the object creates the folder."""

    def __init__(
        self, run: Path, launch: Launch, *, force: bool = False, is_reserved: bool = False
    ) -> None:
        """`force` replaces an earlier run. `is_reserved` says that `reserve_run` made `run`."""
        self.run = run
        self.launch = launch
        self.folder = run.absolute() / layout.LIVE / launch.id
        settings = launch.settings
        self.snapshot_warning: str | None = None  # `finish` sets it if snapshots were not taken
        self._headroom = settings.max_size - settings.usable_size
        self._size_limiter = SizeLimiter(self.folder, settings)
        self._heartbeat_thread: Future[None] | None = None
        self._size_limit_thread: Future[None] | None = None
        self._has_ended = threading.Event()
        self._stalls: list[_FolderStall] = []
        self._made_run_folder = is_reserved
        try:
            self._create(force)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._remove_folder()
            raise TraceError(f"cannot write to {run}: {error.strerror}") from error

    def _create(self, force: bool) -> None:
        if make_new_folder(self.run):
            self._made_run_folder = True
        if not self.run.is_dir():
            raise TraceError(f"{self.run} is a file; -o names the folder for the run")
        with locked(self.run):  # or two jobs that begin together would both find it free
            make_room(self.run, self.launch, force)
            self.folder.mkdir(parents=True)
            self.launch.save(self.folder)
        (self.folder / _SPARE_FILE).write_bytes(2 * (self.folder / LAUNCH_FILE).read_bytes())

    def inject_into(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return a copy of `environment` in which Python processes record into this folder."""
        injected = variables.with_bootstrap(environment)
        injected.pop(variables.PARENT_KEY, None)
        injected[variables.FOLDER] = str(self.folder)
        injected[variables.ENTROPY] = self.launch.entropy
        return variables.passed_on_by_mpirun(injected)

    # While the command runs

    def heartbeat(self) -> None:
        """Tell readers that the launch is alive, and enforce the size limit, once."""
        self._touch_launch_file()
        self._enforce_size_limit()

    def start_housekeeping(self) -> None:
        """Keep up the heartbeat and the size limit until `finish`.

        Both run on threads, so that a folder which stalls holds up no signal.
        """
        self._heartbeat_thread = in_background(self._heartbeat_loop)
        self._size_limit_thread = in_background(self._size_limit_loop)

    def stop_housekeeping(self) -> Future[None] | None:
        """Tell both threads to end. Return that of the size limit, which may still be busy."""
        self._has_ended.set()
        return self._size_limit_thread

    def wait_for(
        self, work: Future[None], patience: float, should_stop: Callable[[], bool] = lambda: False
    ) -> bool:
        """Wait for background work on the folder, and return whether it has ended.

        Give up once the folder has not answered for `patience` seconds, or `should_stop` says so.
        """
        probe = in_background(self._touch_launch_file)
        probed_at = time.monotonic()
        while not ends_within(work, _POLL_WORK_SECONDS):
            if probe.done():
                probe = in_background(self._touch_launch_file)
                probed_at = time.monotonic()
            if should_stop() or time.monotonic() - probed_at > patience:
                return False
        return True

    def _touch_launch_file(self) -> None:
        began = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.folder / LAUNCH_FILE)
        if time.time() - began > _STALL_SECONDS:
            self._stalls.append(_FolderStall(began, time.time()))

    def _heartbeat_loop(self) -> None:
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            self._touch_launch_file()

    def _enforce_size_limit(self) -> None:
        if not self._size_limiter.keep_limit():
            with contextlib.suppress(OSError):
                (self.folder / FULL_FILE).touch()

    def _size_limit_loop(self) -> None:
        pause = pause_between_checks(0, self._headroom)
        while not self._has_ended.wait(pause):
            began = time.monotonic()
            self._enforce_size_limit()
            pause = pause_between_checks(time.monotonic() - began, self._headroom)

    # After the command has ended

    def why_nothing_was_recorded(self) -> str:
        """Return the explanation to give if `finish` finds no process.

        Call this before `finish`, which removes the evidence.
        """
        if not (self.folder / LAUNCH_FILE).exists():
            return f"{self.run} was deleted while the command ran"
        claims = self.folder.glob(f"{CLAIMS_FOLDER}/*")
        outcomes = {path.read_text(errors="replace") for path in claims}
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
        """Compact this launch's processes and remove its folder. Return whether it has any.

        A kill at any point leaves each process's trace whole, in one place or the other.
        """
        self.launch = replace(self.launch, exit_status=exit_status, interrupted=interrupted)
        self.stop_housekeeping()
        self._touch_launch_file()
        try:
            if self.folder.exists():
                (self.folder / _SPARE_FILE).unlink(missing_ok=True)
                self.launch.save(self.folder)
            threads = (self._heartbeat_thread, self._size_limit_thread)
            wait([thread for thread in threads if thread is not None])
            self._wait_for_ranks()
            self._size_limiter.keep_limit(has_ended=True)
            self.snapshot_warning = self._why_no_snapshots()
            has_compacted = self._compact_processes()
        except OSError as error:
            raise TraceError(f"cannot compact {self.run}: {error.strerror or error}") from error
        self._remove_folder()
        return has_compacted or self.folder.exists()

    def _process_folders(self) -> list[Path]:
        folders = layout.segment_folders(self.run.absolute())
        return [path for path in folders if path.parent == self.folder]

    def _why_no_snapshots(self) -> str | None:
        for folder in (self.folder, *self._process_folders()):
            if reason := why_no_snapshots(folder):
                return f"snapshots were not taken, so a replay may have to rerun the job: {reason}"
        return None

    def _living_processes(self) -> list[Path]:
        """Return the folders of running processes, also of those with no segment yet."""
        folders = [path for path in self.folder.glob("*/") if path.name != CLAIMS_FOLDER]
        # In this order, since a process makes its folder, then locks it, and then writes to it.
        return [path for path in folders if _is_just_made(path) or is_locked(path)]

    def _wait_for_ranks(self) -> None:
        """Wait briefly for processes that outlive the command, and raise if ranks remain.

        The ranks of a launcher that was killed go on training, and must keep their segments.
        """
        deadline = time.monotonic() + _LINGERING_SECONDS
        while living := self._living_processes():
            if time.monotonic() > deadline:
                places = layout.places(self.run.absolute(), map(TraceFile, self._process_folders()))
                helpers = {place.path for place in places if place.rank is None}
                if set(living) - helpers:
                    raise TraceError(f"ranks outlive the command, so {self.run} is not compacted")
                return
            time.sleep(_POLL_RANKS_SECONDS)

    def _compact_processes(self) -> bool:
        """Turn each process's segments into a finished file, and return whether there were any."""
        files = {path: TraceFile(path) for path in self._process_folders()}
        if self._stalls:
            self._mark_ends_lost_in_stalls(files.values())
        all_places = layout.places(self.run.absolute(), files.values())
        places = [place for place in all_places if place.path in files]
        # Helper processes go first: they are known as such only while the ranks' segments exist.
        for place in sorted(places, key=lambda place: place.rank is not None):
            self._compact_process(files.pop(place.path), place)
        return bool(places)

    def _compact_process(self, file: TraceFile, place: layout.ProcessPlace) -> None:
        if file.tables.damage:
            raise TraceError(file.tables.damage)
        notes = {Note.LAUNCH: asdict(self.launch), **layout.last_notes(file)}
        draft = self.folder / place.finished_name
        compact(file.tables, draft, notes)
        keep_shared_files(layout.tensors_folder(file.path), self.run.absolute())
        with layout.free_name(self.run.absolute(), place) as target:
            _link_tensors(layout.tensors_folder(file.path), layout.tensors_folder(target))
            draft.rename(target)
        (file.path / layout.FIRST_SEGMENT).unlink()
        shutil.rmtree(file.path)

    def _mark_ends_lost_in_stalls(self, files: Iterable[TraceFile]) -> None:
        """Mark the processes that ended during a stall, and so could not write their exit."""
        for file in files:
            last_alive = layout.last_notes(file)[Note.ALIVE]
            if last_alive is not None and not self._was_stalled_near(last_alive):
                continue
            count = file.tables.length("events")
            last_records = file.records(range(max(count - _EXIT_SEARCH_EVENTS, 0), count))
            if not any(record.kind == Kind.EXIT for record in last_records):
                mark_stopped(file.path, CAUSE_STALLED)

    def _was_stalled_near(self, moment: float) -> bool:
        return any(
            stall.began - _LINGERING_SECONDS < moment < stall.ended + _LINGERING_SECONDS
            for stall in self._stalls
        )

    def _remove_folder(self) -> None:
        """Remove the launch's folder, unless a rank has begun to record in it meanwhile."""
        launch_file_last = sorted(self.folder.glob("*"), key=lambda path: path.name == LAUNCH_FILE)
        if self._living_processes():
            return
        for path in launch_file_last:
            with contextlib.suppress(OSError):
                remove_path(path)
        live_folder = self.folder.parent
        clear_pool(live_folder.parent)
        folders = [self.folder, live_folder]
        if self._made_run_folder:
            folders.append(live_folder.parent)
        for folder in folders:
            with contextlib.suppress(OSError):  # it holds a finished run, or another node's files
                folder.rmdir()


def pause_between_checks(check_seconds: float, headroom: int) -> float:
    """Return how long to wait after a check of the size limit that took this long.

    Checks come more often under a small limit, but never take more than half of the time.
    """
    to_fill_headroom = max(headroom / _FASTEST_BYTES_PER_SECOND, _SHORTEST_PAUSE_SECONDS)
    wanted = max(HEARTBEAT_SECONDS, _PAUSE_PER_CHECK_SECOND * check_seconds)
    return max(min(wanted, to_fill_headroom), check_seconds)


def _is_just_made(process_folder: Path) -> bool:
    """Return whether a folder is empty and so new that its process may be about to lock it."""
    try:
        age = time.time() - process_folder.stat().st_mtime
        return abs(age) < _LOCKING_SECONDS and not any(process_folder.iterdir())
    except OSError:
        return False


def _link_tensors(source: Path, target: Path) -> None:
    """Make a process's files of whole tensors appear in `target` too.

    They must stay in `source` for now, where readers look until the finished file appears.
    """
    shutil.rmtree(target, ignore_errors=True)  # left by a command that was killed right after this
    if not source.exists():
        return
    target.mkdir()
    for path, _, _ in tensor_files_in(source):
        try:
            os.link(path, target / path.name)
        except OSError:  # not every file system has hard links
            path.rename(target / path.name)
