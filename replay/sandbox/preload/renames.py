"""Completes by copying the renames that the kernel refuses with EXDEV.

An unprivileged overlay cannot rename a folder that existed before, and two mounts count as two
devices even where the real folders share one.
"""

import errno
import functools
import os
from typing import Any

from ranktrace._replay.sandbox.preload.patching import Function, replace_builtin


def install() -> None:
    for name in ("rename", "replace"):
        replace_builtin(os, name, functools.partial(_rename, getattr(os, name)))


def _rename(rename: Function, src: Any, dst: Any, **dir_fds: int | None) -> None:
    try:
        rename(src, dst, **dir_fds)
    except OSError as error:
        if error.errno != errno.EXDEV or any(fd is not None for fd in dir_fds.values()):
            raise
        _copy_and_remove(rename, os.fsdecode(src), os.fsdecode(dst))


def _copy_and_remove(rename: Function, source: str, target: str) -> None:
    import shutil
    import tempfile

    # Staged beside the target, so that other ranks see it appear at once.
    parent = os.path.dirname(os.path.abspath(target))
    with tempfile.TemporaryDirectory(prefix=".", dir=parent) as staging:
        copy = os.path.join(staging, "copy")
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, copy, symlinks=True)
            rename(copy, target)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
            rename(copy, target)
            os.unlink(source)
