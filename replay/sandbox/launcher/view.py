"""Build a copy-on-write view of the whole file tree.

The view starts empty, and the only writable mounts of real files that enter it are the plan's.
So a path that this module fails to handle is missing or read-only, never exposed.
"""

import os
import tempfile
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ranktrace._replay.sandbox.launcher import syscalls
from ranktrace._replay.sandbox.launcher.layers import OverlayLayers, copy_entry, memory_folder
from ranktrace._replay.sandbox.launcher.mounts import mount_table
from ranktrace._replay.sandbox.launcher.plan import SHARED_MEMORY, SandboxPlan, is_below, is_within

_MOST_COPIED_FILE_BYTES = 16 << 20


class View(NamedTuple):
    """A finished view, which is not yet this process's root."""

    root: str
    caveats: list[str]
    redirected: list[str]  # read-only folders in which Python's writes must be redirected


def build_view(plan: SandboxPlan, workspace: str) -> View:
    """Build the view on a mount point inside `workspace`."""
    mounts = set(mount_table())
    layers = OverlayLayers.create(workspace)
    holder = tempfile.mkdtemp(dir=layers.folder)
    syscalls.bind(holder, holder)
    # Or binding a folder that contains the workspace would copy the view into itself.
    syscalls.set_propagation(holder, syscalls.MS_UNBINDABLE)
    root = tempfile.mkdtemp(dir=holder)

    home = os.path.realpath(os.environ.get("HOME", "/"))
    hidden = [path for path in plan.hidden if not _contains_a_mount(path, mounts)]
    places = [plan.cwd, home, *plan.foreign]
    view = _FileTreeView(root, layers, mounts, plan.not_overlaid, plan.foreign, places, hidden)
    view.add("/")
    if plan.has_peers_outside:  # NCCL reaches them through shared memory
        plan.require_cwd_outside_shared_memory()
        syscalls.bind(SHARED_MEMORY, root + os.path.realpath(SHARED_MEMORY))
    else:
        view.add_shared_memory(replace(layers, folder=memory_folder(workspace)))
    for path in plan.services:  # sockets do not connect through an overlay
        view.add_read_only(path)
    for folder in sorted(plan.writable):
        syscalls.bind(folder, root + folder)
    for alias, path in plan.originals.items():
        syscalls.bind(path, root + alias)
        syscalls.make_read_only(root + alias)
    view.hide_layers(plan.scratch)
    return View(root, view.caveats(plan.cwd), view.redirected)


@dataclass
class _FileTreeView:
    """The file tree that the command will see, built mount by mount below `root`."""

    root: str
    layers: OverlayLayers
    mounts: set[str]
    not_overlaid: list[str]
    foreign: list[str]
    places: list[str]  # where the command is likely to write
    hidden: list[str]
    read_only: list[str] = field(default_factory=list)  # though the user could write there
    redirected: list[str] = field(default_factory=list)  # likewise, but Python's writes succeed
    split: list[str] = field(default_factory=list)  # folders that were added entry by entry

    def add(self, path: str) -> None:
        """Show `path` and everything below it, on a mount point that exists already."""
        if path in ("/proc", "/sys"):
            syscalls.bind(path, self.root + path)
        elif path == "/dev":
            self.add_read_only(path)  # devices can be written on a read-only mount
        elif not os.path.isdir(path):
            self._add_file(path)
        elif not os.access(path, os.X_OK) or (_is_read_only(path) and not self._mounts_below(path)):
            self.add_read_only(path)
        elif path in self.not_overlaid:
            self.add_read_only(path)
            self.redirected.append(path)
        else:
            self._add_folder(path)

    def add_read_only(self, path: str) -> None:
        syscalls.bind(path, self.root + path)
        syscalls.make_read_only(self.root + path)

    def add_shared_memory(self, layers: OverlayLayers) -> None:
        """Add /dev/shm, as an overlay if possible: users copy data sets there for speed."""
        if os.path.isdir(SHARED_MEMORY):
            path = os.path.realpath(SHARED_MEMORY)
            try:
                self._mount(layers, path)
            except OSError:
                syscalls.mount_new("tmpfs", self.root + path)

    def hide_layers(self, scratch: str) -> None:
        """Hide the scratch folder but for `shared`: walking into an overlay's layers fails with
        ELOOP.
        """
        syscalls.mount_new("tmpfs", self.root + scratch)
        shared = os.path.join(scratch, "shared")
        os.mkdir(self.root + shared)
        syscalls.bind(shared, self.root + shared)

    def caveats(self, cwd: str) -> list[str]:
        caveats = []
        if self.read_only:
            caveats.append(f"Writing will fail in {', '.join(map(repr, self.read_only))}.")
        if self.redirected:
            caveats.append(
                f"An overlay cannot cover {', '.join(map(repr, self.redirected))}. Python's "
                "writes there are redirected; those of shell commands and most native code fail."
            )
        if cwd in self.split:
            caveats.append(
                "The working folder has a mount below it, so its subfolders cannot be removed "
                "or renamed, and its large files cannot be changed."
            )
        if self.layers.in_memory:
            caveats.append("Written files are kept in memory; point TMPDIR at a local disk.")
        return caveats

    def _add_folder(self, path: str) -> None:
        mounts = self._mounts_below(path)
        try:
            self._mount(self.layers, path)
        except OSError:
            # Without privileges, the kernel refuses an overlay that would look under a mount.
            if not mounts:
                self.add_read_only(path)
                if self._may_be_written(path):
                    self.redirected.append(path)
            elif os.access(path, os.R_OK):
                self._add_entry_by_entry(path)
            else:
                self._add_known_entries(path)
            return
        for mount in mounts:  # an overlay shows one file system only
            self._add_if_reachable(mount)

    def _add_entry_by_entry(self, path: str) -> None:
        """Add a folder that cannot be one overlay, by mounting each entry in an empty folder."""
        self.split.append(path)
        stand_in = tempfile.mkdtemp(dir=self.layers.folder)
        syscalls.bind(stand_in, self.root + path)
        for entry in os.scandir(path):
            target = self.root + entry.path
            if entry.path in self.hidden:
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), target)
                continue
            if entry.is_dir():
                os.mkdir(target)
            else:
                os.mknod(target)
            self._add_if_reachable(entry.path)
        copy_entry(path, stand_in)

    def _add_known_entries(self, path: str) -> None:
        """Add the known entries of a folder that the user may enter but not list, as /home."""
        self._fall_back_to_read_only(path)
        known = (p for p in (*self.mounts, *self.places) if is_below(p, path))
        for name in {os.path.relpath(p, path).partition("/")[0] for p in known}:
            entry = os.path.join(path, name)
            if os.path.isdir(entry):
                self._add_if_reachable(entry)

    def _add_if_reachable(self, path: str) -> None:
        try:
            os.statvfs(path)
        except OSError:  # a mount may be stale, covered, or closed to the user
            return
        if os.path.realpath(path) == path:  # a link would lead out of the view
            self.add(path)

    def _add_file(self, path: str) -> None:
        """A single file cannot be overlaid, but a small one can be copied."""
        if not os.path.isfile(path) or not os.access(path, os.R_OK | os.W_OK):
            self.add_read_only(path)
        elif os.path.getsize(path) > _MOST_COPIED_FILE_BYTES:
            self._fall_back_to_read_only(path)
        else:
            copy_entry(path, self.root + path)

    def _fall_back_to_read_only(self, path: str) -> None:
        self.add_read_only(path)
        if os.access(path, os.W_OK):
            self.read_only.append(path)

    def _may_be_written(self, folder: str) -> bool:
        """Redirection slows every file call, so it is not worth it for a folder like /boot/efi."""
        return os.access(folder, os.W_OK) or any(is_within(p, [folder]) for p in self.places)

    def _mounts_below(self, path: str) -> list[str]:
        """Return the outermost mount points below `path`."""
        below = [mount for mount in self.mounts if is_below(mount, path)]
        return sorted(mount for mount in below if not _is_below_any(mount, below))

    def _mount(self, layers: OverlayLayers, path: str) -> None:
        mounts = self._mounts_below(path)

        def on_this_file_system(paths: list[str]) -> list[str]:
            return [p for p in paths if is_below(p, path) and not _is_below_any(p, mounts)]

        copy_up = on_this_file_system(self.foreign)
        layers.mount(path, self.root + path, copy_up, on_this_file_system(self.hidden))


def _contains_a_mount(path: str, mounts: set[str]) -> bool:
    return any(mount == path or is_below(mount, path) for mount in mounts)


def _is_below_any(path: str, folders: list[str]) -> bool:
    return any(is_below(path, folder) for folder in folders)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
