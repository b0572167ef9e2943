"""Settles through the file system which rank writes a shared file, with no collective.

The first rank to link its empty file into the run's pool writes it. The others make hard links to
that same file at once, so nobody waits for it. Ranks that share no disk, or a disk without hard
links, each write their own.

Every method may block on a stalled folder, so the training thread calls them through `in_time`.
"""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto
from pathlib import Path

from ranktrace._tracer.format import shared_files
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.run_folder import SHARED
from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.launch.stop_markers import CAUSE_STALLED
from ranktrace._tracer.runtime.snapshots.errors import SnapshotLost
from ranktrace._tracer.runtime.writing.disk_thread import WAIT_SECONDS

# An unfinished file that nobody has touched for this long is taken over. A rank that is only slow
# does no harm, since both write the same bytes to the same places.
_ABANDONED_SECONDS = 120


class Claim(Enum):
    """Who writes a shared file that this rank needs."""

    NOBODY = auto()
    THIS_RANK = auto()
    SETTLED = auto()  # it is written, or another rank or an earlier snapshot is seeing to it


class SharedFileClaims:
    """One process's links to shared files."""

    def __init__(self, run: Path, folder: Path, claim_thread: Callable[[], None]) -> None:
        """`folder` is the process's folder of tensors."""
        self.folder = folder
        self._finished = run / SHARED
        self._pool = shared_files.pool_of(run)
        self._began = time.time()  # an older claim is that of an attempt that has ended
        self._whole: set[str] = set()  # in `folder`
        self._claim_thread = claim_thread
        self._claims_begun = 0  # tells a slow folder from a stalled one
        self._last_work: Future[None] | None = None

    @property
    def folders(self) -> list[Path]:
        """The folders that may have a link to a file which this rank has claimed."""
        return [self.folder, self._pool]

    def in_time(self, work: Callable[[], None]) -> None:
        """Do work on another thread and wait. Raise `SnapshotLost` if it stalls or fails."""

        def run() -> None:
            self._claim_thread()
            work()

        if self._last_work is not None and not self._last_work.done():
            raise SnapshotLost(CAUSE_STALLED)
        progress = self._claims_begun
        self._last_work = in_background(run)
        while not ends_within(self._last_work, WAIT_SECONDS):
            if progress == self._claims_begun:
                raise SnapshotLost(CAUSE_STALLED)
            progress = self._claims_begun
        try:
            self._last_work.result()
        except OSError as error:
            raise SnapshotLost(f"cannot write to the run's folder: {error.strerror}") from None

    def announce(self, step: int, names: list[str]) -> None:
        """List a snapshot's files, which keeps them from being deleted. This must come first."""
        self.folder.mkdir(exist_ok=True)
        shared_files.write_needs(shared_files.needs_path(self.folder, step), names)
        self._whole.intersection_update(shared_files.names_in(self.folder))

    def is_announced(self, step: int) -> bool:
        """Return False once a snapshot has been dropped to keep a size limit."""
        return shared_files.needs_path(self.folder, step).exists()

    def withdraw(self, step: int, unwritten: list[str]) -> None:
        """Give up a snapshot, and leave the files that this rank had claimed for it to others."""
        for name in unwritten:
            for folder in self.folders:
                with contextlib.suppress(OSError):
                    os.utime(folder / name, (0, 0))
        shared_files.needs_path(self.folder, step).unlink(missing_ok=True)

    def claim(self, name: str, *, can_write: bool) -> Claim:
        """Link to a file if any rank has it, and otherwise claim it if this rank `can_write` it."""
        self._claims_begun += 1
        if name in self._whole:
            return Claim.SETTLED
        path = self.folder / name
        if not self._link(path):
            if not can_write:
                return Claim.NOBODY
            if self._create(path):
                return Claim.THIS_RANK
        if shared_files.is_whole(path):
            self._whole.add(name)
            return Claim.SETTLED
        if path.stat().st_mtime > max(self._began, time.time() - _ABANDONED_SECONDS):
            return Claim.SETTLED
        if not can_write:
            return Claim.NOBODY
        os.utime(path)
        return Claim.THIS_RANK

    def _link(self, path: Path) -> bool:
        """Return whether this process has the file now."""
        # The pool comes first, because a file appears among the finished before it leaves the pool.
        for folder in (self._pool, self._finished):
            with contextlib.suppress(OSError):
                os.link(folder / path.name, path, follow_symlinks=False)
                return True
        return path.exists()

    def _create(self, path: Path) -> bool:
        """Make an empty file. Return False if another rank was quicker, and link to that one."""
        path.touch(OWNER)
        try:
            self._pool.mkdir(exist_ok=True)
            os.link(path, self._pool / path.name)
        except FileExistsError:
            path.unlink()
            if self._link(path):
                return False
            path.touch(OWNER)
        except OSError:
            pass  # there are no hard links here
        return True
