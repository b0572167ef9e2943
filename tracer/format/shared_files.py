"""Names and places of the shared files, in which snapshots store their large tensors only once.

A shared file is named after its contents. So equal tensors of other ranks and of other snapshots
lead to the same file, and unequal ones never do.

RUN/shared/shared-KEY-BYTES.h5                         of all finished ranks
RUN/live/LAUNCH/PROCESS/tensors/shared-KEY-BYTES.h5    a live process's own hard link to one
RUN/live/LAUNCH/PROCESS/tensors/snapshot-STEP.needs    the names that one of its snapshots needs
RUN/live/shared/shared-KEY-BYTES.h5                    another link, by which other ranks find it

Since each live process has links of its own, no launch can delete what another launch needs.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.filesystem.trust import require_plain
from ranktrace._tracer.format.hdf5.file_image import SIGNATURE
from ranktrace._tracer.format.run_folder import LIVE, SHARED, TENSORS

_NAME = re.compile(r"shared-[0-9a-f]{32}-(?P<size>[0-9]{1,15})\.h5")
_NEEDS_NAME = re.compile(r"snapshot-(?P<step>[0-9]+)\.needs")


class SharedFileMissing(Unreadable):
    """A snapshot needs a shared file that is not there, or that was never finished."""


def shared_name(key: str, size: int) -> str:
    """Return a file's name, given a digest of its tensors in 32 hex digits, and their bytes."""
    return f"shared-{key}-{size}.h5"


def is_shared_name(name: str) -> bool:
    """Return whether `shared_name` could have made this name."""
    return _NAME.fullmatch(name) is not None


def size_in_name(name: str) -> int:
    """Return the bytes of a shared file's tensors, even if it is not written yet."""
    match = _NAME.fullmatch(name)
    return int(match["size"]) if match else 0


def is_whole(path: Path) -> bool:
    """Return whether a shared file exists and is finished. Its first bytes are written last."""
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(len(SIGNATURE)) == SIGNATURE
    except OSError:
        return False


def find_shared_file(snapshot: Path, name: str) -> Path:
    """Return the path of a file that a snapshot needs, or raise `Unreadable`.

    The message does not name the snapshot, so that it is the same for all that need the file.
    """
    if not is_shared_name(name):
        raise Unreadable(f"{snapshot} cannot be read as a trace: its index names a foreign file")
    path = snapshot.with_name(name)
    if not os.path.lexists(path):
        folder = _run_of(snapshot) / SHARED
        path = folder / name
        if not os.path.lexists(path):
            raise SharedFileMissing(
                f"{path} is missing, which holds tensors of snapshots; "
                f"a copy of a run needs its folder '{SHARED}' too"
            )
        require_plain(folder)
    require_plain(path)
    if os.access(path, os.R_OK) and not is_whole(path):
        raise SharedFileMissing(
            f"{path}, which holds tensors of snapshots, is not whole; "
            "the rank that was to write it did not finish"
        )
    return path


def _run_of(snapshot: Path) -> Path:
    owner = snapshot.parent.parent  # a live process's folder, or the run
    return owner.parent.parent.parent if snapshot.parent.name == TENSORS else owner


# While processes are live


def pool_of(run: Path) -> Path:
    """Return the folder in which live ranks find each other's shared files."""
    return run / LIVE / SHARED


def needs_path(tensors_folder: Path, step: int) -> Path:
    """Return the file that lists the shared files of a live process's snapshot."""
    return tensors_folder / f"snapshot-{step:06}.needs"


def step_of_needs(name: str) -> int | None:
    """Return the step in the name of such a list, or None for any other name."""
    match = _NEEDS_NAME.fullmatch(name)
    return int(match["step"]) if match else None


def write_needs(path: Path, names: Iterable[str]) -> None:
    """Write a list, which appears whole or not at all."""
    draft = path.with_suffix(".draft")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, OWNER)) as file:
        file.write("\n".join(names))
    draft.rename(path)


def read_needs(path: Path) -> frozenset[str]:
    """Return the names in a list, or none if it has just been deleted."""
    try:
        return frozenset(filter(is_shared_name, path.read_text().split()))
    except FileNotFoundError:
        return frozenset()


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder, or none if it does not exist."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def leave_pool(run: Path, names: Iterable[str]) -> None:
    """Take those of these files out of the pool to which no process has a link any more."""
    for name in names:
        path = pool_of(run) / name
        with contextlib.suppress(OSError):
            if path.stat().st_nlink == 1:
                path.unlink()


# When a process is finished


def keep_shared_files(tensors_folder: Path, run: Path) -> None:
    """Make the shared files of a live process's snapshots appear in the run's own folder."""
    needed: set[str] = set()
    for name in names_in(tensors_folder):
        path = tensors_folder / name
        if step_of_needs(name) is not None and path.with_suffix(".h5").exists():
            needed |= read_needs(path)
    for name in needed:
        source = tensors_folder / name
        target = run / SHARED / name
        if is_whole(target) or not source.exists():
            continue
        target.parent.mkdir(exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # an unfinished file has the name, or there are no hard links here
            if is_whole(source):
                source.replace(target)


def clear_pool(run: Path) -> None:
    """Remove from the pool what has found its final place, and what nobody needs."""
    pool = pool_of(run)
    with contextlib.suppress(OSError):
        pooled = set(names_in(pool))
        finished = pooled.intersection(names_in(run / SHARED))
        for name in finished:
            (pool / name).unlink(missing_ok=True)
        leave_pool(run, pooled - finished)
        pool.rmdir()


def delete_shared_files(run: Path) -> None:
    """Delete those of a run that is replaced. Anything else in their folder is the user's."""
    folder = run / SHARED
    with contextlib.suppress(OSError):
        if not folder.is_symlink():
            for name in filter(is_shared_name, names_in(folder)):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
