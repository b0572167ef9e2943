"""One launch's share of a run folder: claim it, point the command at it, and finish it."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ..format import folder as layout
from ..format.compact import compact
from ..format.errors import TraceError
from ..format.launch import LAUNCH_FILE, Launch
from ..format.reader import TraceFile
from ..format.vocabulary import Note
from . import variables
from .housekeeping import Housekeeper
from .lineage import CLAIMS, IMPORTED_TORCH


def free_bytes(run: Path) -> int:
    """On the file system that the run will be on."""
    existing = next(path for path in (run, *run.absolute().parents) if os.path.exists(path))
    return shutil.disk_usage(existing).free


def fresh_run(name: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    return next(path for name in names if not (path := layout.RUNS / name).exists())


class Recording:
    def __init__(self, run: Path, launch: Launch, *, force: bool = False) -> None:
        self.run, self.launch = run, launch
        self.folder = run.absolute() / layout.LIVE / launch.id
        settings = launch.settings
        self._housekeeper = Housekeeper(self.folder, settings.max_size, settings.snapshot_steps)
        self._made_run = not run.exists()
        try:
            self._make_room(force)
            self.folder.mkdir(parents=True)
            launch.save(self.folder)
        except OSError as error:
            raise TraceError(f"cannot write to {run}: {error.strerror}") from error

    def inject_into(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment in which Python processes record themselves here."""
        injected = variables.with_bootstrap(environment)
        injected.pop(variables.LINEAGE, None)
        injected[variables.FOLDER] = str(self.folder)
        injected[variables.ENTROPY] = self.launch.entropy
        return injected

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / LAUNCH_FILE)
        self._housekeeper.tidy()

    def recorded_anything(self) -> bool:
        return any(
            path.parent == self.folder for path in layout.segment_folders(self.run.absolute())
        )

    def why_nothing_was_recorded(self) -> str:
        if not self.folder.exists():
            return f"{self.run} was deleted while the command ran"
        outcomes = {path.read_text(errors="replace") for path in self.folder.glob(f"{CLAIMS}/*")}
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

    def finish(self, exit_status: int, *, interrupted: bool = False) -> None:
        """Compact this launch's processes. Segments are deleted only after their copy is safe."""
        self.launch = replace(self.launch, exit_status=exit_status, interrupted=interrupted)
        run = self.run.absolute()
        try:
            if self.folder.exists():
                self.launch.save(self.folder)
            self._housekeeper.tidy()
            ours = [path for path in layout.segment_folders(run) if path.parent == self.folder]
            files = {path: TraceFile(path) for path in ours}
            places = [place for place in layout.places(run, files.values()) if place.path in files]
            # Helpers first: they are known as such only while the ranks' segments are there.
            for place in sorted(places, key=lambda place: place.rank is not None):
                self._finish_process(files.pop(place.path), run / place.finished_name)
        except OSError as error:
            raise TraceError(f"cannot compact {self.run}: {error.strerror}") from error
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # another node may still be writing
            self.folder.parent.rmdir()
            if self._made_run:
                run.rmdir()

    def _finish_process(self, file: TraceFile, target: Path) -> None:
        if file.tables.damage:
            raise TraceError(file.tables.damage)
        compact(file.tables, target, {Note.LAUNCH: asdict(self.launch), **layout.last_notes(file)})
        if (tensors := layout.tensors_folder(file.path)).exists():
            for draft in tensors.glob("*.tmp"):
                draft.unlink()
            tensors.rename(layout.tensors_folder(target))
        shutil.rmtree(file.path)

    def _make_room(self, force: bool) -> None:
        run = self.run
        if run.exists() and not run.is_dir():
            raise TraceError(f"{run} is a file; -o names the folder for the run")
        if not layout.is_run(run):
            # `live` alone is another node's launch, caught as it begins.
            if run.exists() and any(path.name != layout.LIVE for path in run.iterdir()):
                raise TraceError(f"{run} holds other files and is not a run; choose another -o")
            return
        earlier = [path for path in layout.finished_files(run) if not self._is_this_jobs(path)]
        for folder in layout.launch_folders(run):
            other = Launch.load(folder)
            running = other is not None and other.is_running(folder)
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
