"""Copies large tensors to the host, and writes them as shared files if they have the right hashes.

A tensor may be copied well after its snapshot's moment, and other ranks rely on the file. So each
copy is hashed again, and nothing is ever written under a name that promises other contents.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ranktrace._tracer.format.tensor_files import TensorFilePurpose, prepare_shared_file
from ranktrace._tracer.runtime.snapshots.sharing import SharedFile, TensorHashes
from ranktrace._tracer.runtime.tensors.host_copies import HostCopies


class CheckedCopies:
    """Copies of tensors as they are now, with their hashes."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._paths = list(tensors)
        self._copies = HostCopies(list(tensors.values()))
        self.hashes = TensorHashes(tensors)

    def ready(self) -> bool:
        """Return whether the copies and the hashes have arrived."""
        return self._copies.ready() and self.hashes.get() is not None

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that the copies will never be `ready`."""
        return self._copies.is_lost()

    def buffers(self) -> dict[str, memoryview]:
        """Return the bytes by path. They are valid once `ready`, while this object lives."""
        return dict(zip(self._paths, self._copies.buffers(), strict=True))


class WriteOutcome:
    """What has come of a `SharedFileWrite`. It holds no copies, so it may be kept."""

    def __init__(self, names: list[str], size: int) -> None:
        self.unwritten = set(names)
        self.size = size
        self.changed: list[str] = []  # the paths of the tensors that had the wrong hash
        self.seconds: float | None = None  # that writing took, once it has ended


class SharedFileWrite:
    """Shared files that this rank has claimed, as one item for the `TensorFileWriter`."""

    def __init__(
        self,
        step: int,
        folders: list[Path],
        files: list[SharedFile],
        copies: Mapping[str, CheckedCopies],
        hashes: Mapping[str, int],
    ) -> None:
        """A file is written through its link in the first of `folders` that has one."""
        self.purpose: TensorFilePurpose | None = None
        self.step = step
        self.size = sum(file.size for file in files)
        self.outcome = WriteOutcome([file.name for file in files], self.size)
        self._folders = folders
        self._files = files
        self._hashes = hashes
        self._copies: set[CheckedCopies] = set()
        for file in files:
            self._copies.update(copies[path] for path in file.paths)

    def ready(self) -> bool:
        """Return whether all copies have arrived."""
        return all(copies.ready() for copies in self._copies)

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that some never will."""
        return any(copies.is_lost() for copies in self._copies)

    def prepare(self) -> Callable[[], None]:
        """Lay out the files whose tensors are right, and return the function that writes them."""
        buffers: dict[str, memoryview] = {}
        copied_hashes: dict[str, int] = {}
        for copies in self._copies:
            buffers |= copies.buffers()
            copied_hashes |= copies.hashes.get() or {}
        fills = {}
        for file in self._files:
            changed = [path for path in file.paths if copied_hashes[path] != self._hashes[path]]
            if changed:
                self.outcome.changed += changed
            else:
                tensors = [(each.entry, buffers[each.entry.path]) for each in file.tensors]
                fills[file.name] = prepare_shared_file(tensors)
        folders, outcome = self._folders, self.outcome

        def write() -> None:
            began = time.monotonic()
            for name, fill in fills.items():
                for folder in folders:
                    with contextlib.suppress(FileNotFoundError):  # the snapshot was dropped
                        fill(folder / name)
                        outcome.unwritten.discard(name)
                        break
            outcome.seconds = time.monotonic() - began

        return write
