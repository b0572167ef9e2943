"""Mounts overlay file systems, and keeps their upper layers, which receive the writes."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ranktrace._replay.sandbox.launcher import syscalls

# Mount options, in the order in which they are tried. The first can rename folders but needs
# privileges.
_OPTION_SETS = ("redirect_dir=on", "userxattr")


@dataclass(frozen=True)
class OverlayLayers:
    folder: str  # holds the upper layer of each overlay
    options: str  # the mount options that work here
    in_memory: bool

    @classmethod
    def create(cls, workspace: str) -> "OverlayLayers":
        """Find a place and mount options with which overlays work on this machine.

        The disk comes first, because checkpoints are large. NFS or another overlay cannot hold an
        upper layer, so memory is the fallback.
        """
        for in_memory in (False, True):
            folder = memory_folder(workspace) if in_memory else tempfile.mkdtemp(dir=workspace)
            for options in _OPTION_SETS:
                layers = cls(folder, options, in_memory)
                with suppress(OSError):
                    layers._try_overlay()
                    return layers
        raise OSError(errno.ENOTSUP, "overlayfs does not work")

    def mount(
        self, lower: str, target: str, copy_up: Sequence[str] = (), hidden: Sequence[str] = ()
    ) -> None:
        """Mount an overlay of `lower` at `target`.

        The paths in `copy_up` are copied to the upper layer in advance, and those in `hidden`
        appear to be deleted.
        """
        layer = tempfile.mkdtemp(dir=self.folder)
        upper, work = f"{layer}/upper", f"{layer}/work"
        os.mkdir(work)
        copy_entry(lower, upper)
        for path in hidden:
            relative = Path(path).relative_to(lower)
            with suppress(OSError):  # namespaces.py reports paths that stay visible
                _copy_up(lower, upper, relative.parent)
                os.mknod(upper / relative, stat.S_IFCHR, 0)  # the overlay's mark of a removal
        for path in copy_up:
            with suppress(OSError):  # then only writes to that path will fail
                _copy_up(lower, upper, Path(path).relative_to(lower))

        # Descriptors, because commas and colons in a path would be read as separators.
        handles = [os.open(path, os.O_PATH) for path in (lower, upper, work)]
        try:
            paths = "lowerdir={},upperdir={},workdir={}".format(
                *(f"/proc/self/fd/{handle}" for handle in handles)
            )
            # volatile: data that will be thrown away need not be synced.
            syscalls.mount_new("overlay", target, f"{paths},{self.options},index=off,volatile")
        finally:
            for handle in handles:
                os.close(handle)

    def _try_overlay(self) -> None:
        """Replace a folder in a test overlay. Without extended attributes, mounting works but that
        fails.
        """
        lower, merged = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        (lower / "old" / "content").mkdir(parents=True)
        self.mount(str(lower), str(merged))
        try:
            shutil.rmtree(merged / "old")
            (merged / "old").mkdir()
        finally:
            syscalls.detach(str(merged))


def _copy_up(lower: str, upper: str, relative: Path) -> None:
    for step in (*reversed(relative.parents), relative):
        if not os.path.lexists(upper / step):
            copy_entry(str(lower / step), str(upper / step))


def memory_folder(parent: str) -> str:
    """Return a new folder with a tmpfs mounted on it."""
    folder = tempfile.mkdtemp(dir=parent)
    syscalls.mount_new("tmpfs", folder)
    return folder


def copy_entry(source: str, target: str) -> None:
    """Copy a file, or a folder without its content, with as much of its metadata as we may."""
    status = os.stat(source)
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(target, exist_ok=True)
    else:
        shutil.copyfile(source, target)
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.chown(target, status.st_uid, status.st_gid)
    if os.geteuid() != 0:
        # The copy is ours now, so its owner's bits must say what we could do to the original.
        rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(source, right))
        mode = mode & ~stat.S_IRWXU | rights << 6
    os.chmod(target, mode)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
