"""Names a run's folder, and makes sure that a new launch may record into it.

The launches of one job share the folder. A launch of another job is refused while that job is
running, and replaces a finished run only with --force. A job that was restarted adds to its run.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path

from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.locks import is_locked
from ranktrace._tracer.format.launch import LAUNCH_FILE, Launch
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.shared_files import clear_pool, delete_shared_files
from ranktrace._tracer.launch.supervisor.job import continues, may_run_beside


def free_bytes(run: Path) -> int:
    """Return the free space of the file system that `run` is on, or will be on once it is made."""
    existing = [path for path in (run, *run.absolute().parents) if os.path.exists(path)]
    return shutil.disk_usage(existing[0]).free


def reserve_run(name: str) -> Path:
    """Create and return a new folder `traces/<time>-<name>`.

    The folder is made at once, since two commands may choose their names in the same second.
    """
    try:
        layout.RUNS.mkdir(exist_ok=True)
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        run = layout.RUNS / stem
        number = 1
        while not make_new_folder(run):
            number += 1
            run = layout.RUNS / f"{stem}-{number}"
    except OSError as error:
        raise TraceError(f"cannot write to {layout.RUNS}: {error.strerror}") from error
    return run


def make_new_folder(path: Path) -> bool:
    """Create a folder with its parents. Return False if something has that name already."""
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def make_room(run: Path, launch: Launch, force: bool) -> None:
    """Raise `TraceError` unless `launch` may record into `run`. With `force`, delete an old run.

    The caller holds the lock on `run`.
    """
    if not layout.is_run(run):
        # A lone `live` folder belongs to another node's launch, which is just beginning.
        if any(path.name != layout.LIVE for path in run.iterdir()):
            raise TraceError(f"{run} holds other files and is not a run; choose another -o")
        return
    launches = {path: _launch_of(path) for path in layout.finished_files(run)}
    launches |= _abandoned_launch_folders(run, launch)
    continued = set()
    if launch.job_is_named or not force:
        continued = continues(launch, list(filter(None, launches.values())))
    earlier = [path for path, other in launches.items() if not other or other.id not in continued]
    if earlier and not force:
        raise TraceError(
            f"{run} holds an earlier run; choose another -o, or add --force. To continue a run "
            "when its job is started again, give every start the same --job-id"
        )
    for path in earlier:
        if path.is_file():
            shutil.rmtree(layout.tensors_folder(path), ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # the other nodes are clearing it too
            remove_path(path)
    if earlier:
        clear_pool(run)
        if not layout.finished_files(run):
            delete_shared_files(run)


def remove_path(path: Path) -> None:
    """Delete a file, or a folder with all that it holds."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _launch_of(finished_file: Path) -> Launch | None:
    try:
        return layout.launch_of(TraceFile(finished_file))
    except TraceError:
        return None


def _abandoned_launch_folders(run: Path, launch: Launch) -> dict[Path, Launch | None]:
    """Return the folders that killed launches have left behind, with those launches.

    Raise `TraceError` if another job is still recording.
    """
    all_processes = layout.segment_folders(run)
    # Ranks that start after their command has ended make a folder with no launch file in it.
    folders = {*layout.launch_folders(run), *(path.parent for path in all_processes)}
    abandoned = {}
    for folder in sorted(folders):
        other = Launch.load(folder)
        processes = [path for path in all_processes if path.parent == folder]
        if other is None and not _holds_a_launch(folder, processes):
            continue  # that launch has finished just now
        is_running = other is not None and other.is_running(folder)
        is_running |= any(map(is_locked, processes))
        if is_running and other is not None and may_run_beside(launch, other):
            continue
        if is_running:
            raise TraceError(
                f"another job is recording to {run}; choose another -o, or give the "
                "commands of one job the same --job-id"
            )
        abandoned[folder] = other
    return abandoned


def _holds_a_launch(folder: Path, processes: list[Path]) -> bool:
    return (folder / LAUNCH_FILE).exists() or any(map(layout.holds_segments, processes))
