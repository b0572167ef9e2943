"""A copy-on-write file tree in user space. Its state is all on disk, so that ranks share it.

`files/` holds everything written, under its absolute path. A marker in `hidden/` says that the
original at some path, and all below it, was removed.
"""

import errno
import hashlib
import os
import posix  # the functions of `os`, which stay unpatched here
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

_MOST_SYMLINKS = 40  # in one path, as in Linux
_COPIABLE = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


@dataclass(frozen=True)
class ShadowEntry:
    """One path as the script sees it: the user's original file, its copy, both or neither."""

    path: str  # as the script knows it: absolute, with links resolved
    copy: str  # where writes to it go; `path` itself in a folder that is really writable
    original: os.stat_result | None  # None if absent or removed
    copied: os.stat_result | None

    @property
    def status(self) -> os.stat_result | None:
        return self.copied or self.original

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)

    @property
    def location(self) -> str:
        """The real path from which to read the entry."""
        return self.path if self.original and not self.copied else self.copy


class ShadowTree:
    """Resolves the script's paths to originals or copies, and makes the copies on first write."""

    def __init__(
        self, folder: str, writable: list[str], redirected: Sequence[str] = ("/",)
    ) -> None:
        """Writes below the `redirected` folders go to `folder`, but for those below `writable`."""
        self._files = f"{folder}/files"
        self._hidden = f"{folder}/hidden"
        self._staging = f"{folder}/staging"
        for path in (self._files, self._hidden, self._staging):
            _make_folders(path)
        self._direct = tuple(path.rstrip("/") + "/" for path in (*writable, "/proc", "/sys"))
        self._redirected = tuple(path.rstrip("/") + "/" for path in redirected)

    def original_path(self, location: str) -> str:
        """Return the path under which the script knows a real location, which may be a copy's."""
        if (location + "/").startswith(self._files + "/"):
            return location.removeprefix(self._files) or "/"
        return location

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> ShadowEntry:
        """Resolve a path as the kernel would, if the copies had replaced the originals."""
        if not path:
            raise _error(errno.ENOENT, path)
        start = ""
        if not path.startswith("/"):
            start = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
        # The names that are still to resolve, last first, and the folders from / to here.
        pending = self.original_path(f"{start}/{path}" if start else path).split("/")[::-1]
        trail = [self._root()]
        links = 0
        while pending:
            name = pending.pop()
            if trail[-1].status and not trail[-1].is_folder:
                raise _error(errno.ENOTDIR, path)
            if name in ("", "."):
                continue
            if not trail[-1].status:
                raise _error(errno.ENOENT, path)
            if name == "..":
                if len(trail) > 1:
                    trail.pop()
                continue
            entry = self.child(trail[-1], name)
            if entry.path == "/proc":  # its links are not paths; leave them to the kernel
                rest = "/".join([entry.path, *reversed(pending)])
                return ShadowEntry(rest, rest, None, _lstat(rest))
            if entry.status and stat.S_ISLNK(entry.status.st_mode) and (follow or pending):
                links += 1
                if links > _MOST_SYMLINKS:
                    raise _error(errno.ELOOP, path)
                destination = posix.readlink(entry.location)
                pending += destination.split("/")[::-1]
                if destination.startswith("/"):
                    del trail[1:]
            else:
                trail.append(entry)
        return trail[-1]

    def _root(self) -> ShadowEntry:
        if "/" in self._redirected:
            return ShadowEntry("/", self._files, _lstat("/"), None)
        return ShadowEntry("/", "/", None, _lstat("/"))

    def child(self, folder: ShadowEntry, name: str) -> ShadowEntry:
        path = os.path.join(folder.path, name)
        if (path + "/").startswith(self._direct) or not (path + "/").startswith(self._redirected):
            return ShadowEntry(path, path, None, _lstat(path))
        original = _lstat(path) if folder.original or folder.copy == folder.path else None
        if original and posix.access(self._marker(path), os.F_OK):
            original = None
        return ShadowEntry(path, self._files + path, original, _lstat(self._files + path))

    def children(self, folder: ShadowEntry) -> list[ShadowEntry]:
        # Originals first and in their own order, which decides the order of some data sets.
        names = posix.listdir(folder.path if folder.original else folder.copy)
        if folder.original and folder.copied:
            names += posix.listdir(folder.copy)
        entries = (self.child(folder, name) for name in dict.fromkeys(names))
        return [entry for entry in entries if entry.status]

    def for_writing(self, entry: ShadowEntry, *, keep_content: bool = True) -> str:
        """Return the place to write to, having copied the original there."""
        if entry.copied or entry.copy == entry.path:
            return entry.copy
        if entry.original and stat.S_IFMT(entry.original.st_mode) not in _COPIABLE:
            return entry.path  # a device, pipe or socket
        _make_folders(os.path.dirname(entry.copy))
        if entry.original:
            with suppress(FileExistsError):  # another rank was first
                self._copy(entry, entry.original, keep_content)
        return entry.copy

    def for_creating(self, entry: ShadowEntry) -> str:
        if entry.status:
            raise _error(errno.EEXIST, entry.path)
        return self.for_writing(entry)

    def unlink(self, entry: ShadowEntry) -> None:
        if entry.is_folder:
            raise _error(errno.EISDIR, entry.path)
        self.hide(entry)
        if entry.copied or not entry.original:
            posix.unlink(entry.copy)

    def rmdir(self, entry: ShadowEntry) -> None:
        if self.children(entry):
            raise _error(errno.ENOTEMPTY, entry.path)
        self.hide(entry)
        if entry.copied:
            posix.rmdir(entry.copy)

    def rename(self, source: ShadowEntry, target: ShadowEntry) -> None:
        if not source.status:
            raise _error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.status and source.is_folder != target.is_folder:
            raise _error(errno.EISDIR if target.is_folder else errno.ENOTDIR, target.path)
        if target.is_folder and self.children(target):
            raise _error(errno.ENOTEMPTY, target.path)
        self._copy_tree(source)
        _make_folders(os.path.dirname(target.copy))
        posix.rename(source.copy, target.copy)
        self.hide(source)
        self.hide(target)

    def _copy_tree(self, entry: ShadowEntry) -> None:
        self.for_writing(entry)
        if entry.original and entry.is_folder:
            for child in self.children(entry):
                self._copy_tree(child)

    def _copy(self, entry: ShadowEntry, original: os.stat_result, keep_content: bool) -> None:
        if stat.S_ISDIR(original.st_mode):
            posix.mkdir(entry.copy)
            return
        if stat.S_ISLNK(original.st_mode):
            posix.symlink(posix.readlink(entry.path), entry.copy)
            return
        # Linked in when complete, so that no rank sees half a copy or loses its writes to one.
        staged = f"{self._staging}/{os.urandom(8).hex()}"
        with open(staged, "xb", opener=posix.open) as copy:
            if keep_content:
                with open(entry.path, "rb", opener=posix.open) as source:
                    while chunk := source.read(1 << 20):
                        copy.write(chunk)
        try:
            posix.chmod(staged, stat.S_IMODE(original.st_mode))
            posix.utime(staged, ns=(original.st_atime_ns, original.st_mtime_ns))
            posix.link(staged, entry.copy)
        finally:
            posix.unlink(staged)

    def hide(self, entry: ShadowEntry) -> None:
        """Make the entry's original appear deleted."""
        if entry.original:
            posix.close(posix.open(self._marker(entry.path), os.O_CREAT | os.O_WRONLY))

    def _marker(self, path: str) -> str:
        return f"{self._hidden}/{hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()}"


def _lstat(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _make_folders(path: str) -> None:
    if not _lstat(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            posix.mkdir(path)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
