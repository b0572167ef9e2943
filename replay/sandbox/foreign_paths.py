"""Find what the user may write to but an unprivileged overlay cannot copy.

A user namespace maps one uid and one gid. Overlayfs refuses to copy up a file or folder with any
other owner or group, and so refuses every write below such a folder: /var/tmp, /scratch/users/me,
a project's shared folder. The launcher avoids that by making the copies itself, in advance.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_SYSTEM_FOLDERS = {"/proc", "/sys", "/dev", "/usr", "/etc", "/opt", "/snap", "/var/lib"}
_MACHINE_DEPTH = 4  # deep enough for a folder such as /scratch/users/me
# Limits for each of the two searches, as network file systems can be huge and slow.
_MOST_ENTRIES = 10_000
_MOST_SECONDS = 1.0
_MOST_COPIED_BYTES = 64 << 20  # they are copied before every replay


def find_foreign_paths(
    cwd: str, command: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the paths to copy in advance, and a caveat if some were left out."""
    named = named_paths(cwd, [*command, *env.values()])
    if os.geteuid() == 0:
        return [], []  # root's namespace maps everybody

    project_roots = [cwd, *named_paths(cwd, command[1:])]
    in_project, is_search_complete = _search(project_roots, whole_machine=False)
    elsewhere, _ = _search(["/"], whole_machine=True)
    paths, do_all_fit = _choose_paths_to_copy([*in_project, *named, *elsewhere])

    is_shared_project = any(_is_foreign(path) for path in in_project)
    if is_shared_project and not (is_search_complete and do_all_fit):
        return paths, ["Changing a file or folder that belongs to another user or group may fail."]
    return paths, []


def _choose_paths_to_copy(candidates: list[str]) -> tuple[list[str], bool]:
    """Return the foreign files and folders that writes would need, and whether all files fit."""
    paths: set[str] = set()
    bytes_left = _MOST_COPIED_BYTES
    do_all_fit = True
    for path in dict.fromkeys(candidates):
        try:
            status = os.lstat(path)
        except OSError:
            continue
        if not os.access(path, os.W_OK):
            continue
        if stat.S_ISDIR(status.st_mode):
            folders = [str(folder) for folder in (*Path(path).parents, path)]
            paths.update(filter(_is_foreign, folders))
        elif stat.S_ISREG(status.st_mode) and _is_foreign(path):
            if status.st_size <= bytes_left:
                bytes_left -= status.st_size
                paths.add(path)
            else:
                do_all_fit = False
    return sorted(paths), do_all_fit


def _is_foreign(path: str) -> bool:
    """Return whether another user or group owns the path."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def named_paths(cwd: str, words: Sequence[str]) -> list[str]:
    """For each word that looks like a path, return the part of it that exists.

    This also triggers automounts, which cannot happen inside a private mount namespace.
    """
    paths = []
    for word in words:
        value = word.rpartition("=")[2]
        if "/" in value:
            path = os.path.realpath(os.path.join(cwd, value))
            while not os.path.exists(path):
                path = os.path.dirname(path)
            paths.append(path)
    return paths


def _search(roots: list[str], *, whole_machine: bool) -> tuple[list[str], bool]:
    """Return the writable paths met within the limits, and whether the search ended."""
    found: list[str] = []
    deadline = time.monotonic() + _MOST_SECONDS
    for count, path in enumerate(_breadth_first(roots, whole_machine)):
        if count > _MOST_ENTRIES or time.monotonic() > deadline:
            return found, False
        if os.access(path, os.W_OK):
            found.append(path)
    return found, True


def _breadth_first(roots: list[str], whole_machine: bool) -> Iterator[str]:
    """Yield the files and folders below `roots`.

    With `whole_machine`, yield only folders, and do not descend into those that the user owns.
    """
    yield from roots
    queue = deque(roots)
    while queue:
        with suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.path not in _SYSTEM_FOLDERS:
                    yield entry.path
                    shallow = entry.path.count("/") < _MACHINE_DEPTH
                    if not whole_machine or (shallow and _is_foreign(entry.path)):
                        queue.append(entry.path)
                elif not whole_machine and entry.is_file(follow_symlinks=False):
                    yield entry.path
