"""Where no overlay takes the writes, sends `open` and the functions of `os` to the shadow tree.

shutil, pathlib, tempfile, glob, logging and NumPy are built on these, and follow.
"""

import builtins
import functools
import io
import os
import posix
import stat
from collections.abc import Iterator
from typing import Any, Self

from ranktrace._replay.sandbox.preload import libraries, sources
from ranktrace._replay.sandbox.preload.patching import Function, replace_builtin
from ranktrace._replay.sandbox.preload.shadow import ShadowEntry, ShadowTree

_READERS = ("stat", "access", "chdir", "statvfs", "getxattr", "listxattr")
_LINK_READERS = ("lstat", "readlink")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_builtin_open = builtins.open


def install(
    folder: str, writable: list[str], redirected: list[str], replaced_sources: list[str]
) -> None:
    """Patch this process. The first three arguments are those of `ShadowTree`."""
    shadow = ShadowTree(folder, writable, redirected)
    functions = _RedirectedFunctions(shadow)
    for name in (*_READERS, *_LINK_READERS, *_CHANGERS, *_CREATORS):
        replace_builtin(os, name, functools.partial(functions.on_one_path, name))
    for name in ("open", "listdir", "scandir", "getcwd", "rmdir", "symlink", "link"):
        replace_builtin(os, name, getattr(functions, name))
    for name in ("fchmod", "fchown", "lchown"):
        replace_builtin(os, name, getattr(functions, name))
    for name in ("unlink", "remove"):
        replace_builtin(os, name, functions.unlink)
    for name in ("rename", "replace"):
        replace_builtin(os, name, functions.rename)
    for module in (builtins, io):
        replace_builtin(module, "open", functions.open_file)
    libraries.patch_on_import(shadow)
    if replaced_sources:
        sources.install(replaced_sources)


class _RedirectedFunctions:
    """The replacements of the functions of `os`, with the same parameter names."""

    def __init__(self, shadow: ShadowTree) -> None:
        self._shadow = shadow

    def on_one_path(
        self, name: str, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> Any:
        """Call the function `name` of `os`, whose first argument is a path or a descriptor."""
        function: Function = getattr(posix, name)
        if isinstance(path, int):
            # Landlock does not guard metadata, which even a read-only descriptor can change.
            changes_metadata = name in _CHANGERS and name != "truncate"
            return function(
                self._redirect_descriptor(path) if changes_metadata else path, *args, **kwargs
            )
        follow = name not in (*_LINK_READERS, *_CREATORS) and kwargs.get("follow_symlinks", True)
        try:
            entry = self._find(path, dir_fd, follow=follow)
        except OSError:
            if name == "access":
                return False
            raise
        if name in _CREATORS:
            location = self._shadow.for_creating(entry)
        elif name in _CHANGERS:
            location = self._shadow.for_writing(entry)
        else:
            location = entry.location
        return _call_at(location, path, function, *args, **kwargs)

    def fchmod(self, fd: int, mode: int) -> None:
        self.on_one_path("chmod", fd, mode)

    def fchown(self, fd: int, uid: int, gid: int) -> None:
        self.on_one_path("chown", fd, uid, gid)

    def lchown(self, path: Any, uid: int, gid: int) -> None:
        self.on_one_path("chown", path, uid, gid, follow_symlinks=False)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self._find(path, dir_fd, follow=not (exclusive or flags & os.O_NOFOLLOW))
        if exclusive:
            location = self._shadow.for_creating(entry)
        elif flags & _WRITE_FLAGS:
            location = self._shadow.for_writing(entry, keep_content=not flags & os.O_TRUNC)
        else:
            location = entry.location
        return int(_call_at(location, path, posix.open, flags, mode))

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave.
        has_positional_opener = len(args) >= 7
        if not has_positional_opener and kwargs.get("opener") is None:
            kwargs["opener"] = functools.partial(self.open, mode=0o666)
        return _builtin_open(file, *args, **kwargs)

    def listdir(self, path: Any = None) -> list[Any]:
        return [entry.name for entry in self.scandir(path)]

    def scandir(self, path: Any = None) -> "_ScandirIterator":
        if isinstance(path, int):
            prefix = ""
            folder = self._find(".", path)
        else:
            prefix = os.fspath("." if path is None else path)
            folder = self._find(prefix)
        return _ScandirIterator(
            [_DirEntry(prefix, entry) for entry in self._shadow.children(folder)]
        )

    def getcwd(self) -> str:
        return self._shadow.original_path(posix.getcwd())

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.unlink(self._find(path, dir_fd, follow=False))

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.rmdir(self._find(path, dir_fd, follow=False))

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source = self._find(src, src_dir_fd, follow=False)
        self._shadow.rename(source, self._find(dst, dst_dir_fd, follow=False))

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        posix.symlink(src, self._shadow.for_creating(self._find(dst, dir_fd, follow=False)))

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        source = self._shadow.for_writing(self._find(src, src_dir_fd, follow=follow_symlinks))
        posix.link(source, self._shadow.for_creating(self._find(dst, dst_dir_fd, follow=False)))

    def _redirect_descriptor(self, fd: int) -> int | str:
        """Return the path of the copy if `fd` is open on one of the user's files, or else `fd`."""
        has_name = posix.fstat(fd).st_nlink > 0
        location = posix.readlink(f"/proc/self/fd/{fd}")
        if not has_name or not location.startswith("/"):
            return fd
        copy = self._shadow.for_writing(self._find(location, follow=False))
        return fd if copy == location else copy

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> ShadowEntry:
        return self._shadow.find(os.fsdecode(path), dir_fd, follow=follow)


def _call_at(location: str, path: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on `location`. An error names `path`, as the script knows the file."""
    try:
        return function(_same_type(location, path), *args, **kwargs)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _same_type(text: str, path: Any) -> Any:
    return os.fsencode(text) if isinstance(path, bytes) else text


class _DirEntry:
    """A stand-in for os.DirEntry, which cannot be made from Python."""

    def __init__(self, prefix: Any, entry: ShadowEntry) -> None:
        self.name = _same_type(os.path.basename(entry.path), prefix)
        self.path = os.path.join(prefix, self.name)
        self._entry = entry

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        assert self._entry.status
        if follow_symlinks and self.is_symlink():
            return os.stat(self._entry.path)
        return self._entry.status

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind(follow_symlinks) == stat.S_IFDIR

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind(follow_symlinks) == stat.S_IFREG

    def is_symlink(self) -> bool:
        return self._kind(follow_symlinks=False) == stat.S_IFLNK

    def is_junction(self) -> bool:
        return False

    def _kind(self, follow_symlinks: bool) -> int | None:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:  # a dangling link
            return None


class _ScandirIterator(Iterator[_DirEntry]):
    """What os.scandir returns."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
