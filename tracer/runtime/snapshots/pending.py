"""One snapshot with large tensors, from its step boundary until all its files are seen to.

1. At the boundary the small tensors are copied, and the large ones are hashed.
2. Once the hashes are known, so are the shared files. The rank links to those that exist, and
   claims those that it can write.
3. It copies the tensors of the files that it has claimed, unless it did so at the boundary.
4. When every file has a writer, the snapshot's own file follows.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ranktrace._tracer.format.tensor_files import (
    TensorFileEntry,
    TensorFilePurpose,
    prepare_tensor_file,
)
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.background import in_background
from ranktrace._tracer.runtime.process.facts import rank_facts, ranks_on_this_host
from ranktrace._tracer.runtime.snapshots.checked_copies import (
    CheckedCopies,
    SharedFileWrite,
    WriteOutcome,
)
from ranktrace._tracer.runtime.snapshots.claims import Claim, SharedFileClaims
from ranktrace._tracer.runtime.snapshots.copy_memory import CopyAllowance
from ranktrace._tracer.runtime.snapshots.errors import SnapshotLost
from ranktrace._tracer.runtime.snapshots.sharing import LargeTensor, SharedFile, TensorHashes
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.writing.tensor_file_writer import TensorFileWriter

# A rank that cannot copy a file itself looks this often for another rank's. That is a few steps,
# and ranks that train together are never further apart.
_MAX_FRUITLESS_FETCHES = 8


class PendingSnapshot:
    """A snapshot whose large tensors are not all stored yet. It keeps none of them alive."""

    def __init__(
        self,
        step: int,
        tensors: dict[str, LargeTensor],
        hashes: TensorHashes,
        claims: SharedFileClaims,
        writer: TensorFileWriter,
    ) -> None:
        self.step = step
        self.tensors = tensors
        self.files: list[SharedFile] | None = None  # known once the hashes have arrived
        self.is_overtaken = False  # an update has begun since its boundary
        self.outcomes: list[WriteOutcome] = []
        self._hashes = hashes
        self._claims = claims
        self._writer = writer
        self._copies: dict[str, CheckedCopies] = {}  # by path
        self._boundary_copies: CheckedCopies | None = None  # until their hashes have arrived
        self._missing: list[SharedFile] = []  # no rank has claimed them
        self._reserved: list[SharedFile] = []  # this rank has, and is yet to copy them
        self._fruitless_fetches = 0

    @property
    def entries(self) -> list[TensorFileEntry]:
        """The paths, shapes and dtypes of its large tensors."""
        return [tensor.entry for tensor in self.tensors.values()]

    @property
    def needs_tensors(self) -> bool:
        """Whether a `fetch` could get any further now."""
        if self.files is None:
            return not self.is_overtaken
        return not self.has_all_files and not (self.is_overtaken and self.is_writing)

    @property
    def is_writing(self) -> bool:
        """Whether some of its shared files are queued, or are being written."""
        return any(outcome.seconds is None for outcome in self.outcomes)

    @property
    def has_all_files(self) -> bool:
        """Whether each of its shared files is written or has a writer."""
        return self.files is not None and not self._missing and not self._reserved

    def copy(self, tensors: Mapping[str, torch.Tensor], paths: Iterable[str]) -> None:
        """Start copying those of these tensors that have no copy yet."""
        wanted = {path: tensors[path] for path in paths if path not in self._copies}
        if wanted:
            self._copies |= dict.fromkeys(wanted, CheckedCopies(wanted))

    def uncopied(self, tensors: Iterable[LargeTensor]) -> list[LargeTensor]:
        """Return those of these tensors that have no copy yet."""
        return [tensor for tensor in tensors if tensor.entry.path not in self._copies]

    def copy_at_boundary(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Start copying the tensors that cannot wait for their hashes."""
        if tensors:
            self._boundary_copies = CheckedCopies(tensors)
            self._copies |= dict.fromkeys(tensors, self._boundary_copies)

    def final_hashes(self) -> dict[str, int] | None:
        """Return the hashes that name the files, or None until they have arrived.

        Another stream or thread may be writing a tensor, as a prefetcher does. Its copy is stored
        all the same, under a number that no other rank or snapshot has.
        """
        hashes = self._hashes.get()
        if hashes is None or self._boundary_copies is None:
            return hashes
        after_the_copy = self._boundary_copies.hashes.get()
        if after_the_copy is None:
            return None
        for path in after_the_copy:
            if after_the_copy[path] != hashes[path]:
                hashes[path] = after_the_copy[path] = hash((self._claims.folder, self.step))
        self._boundary_copies = None
        return hashes

    def set_files(self, files: list[SharedFile]) -> None:
        """Announce the shared files, write those that are copied, and reserve a part of the rest.

        Without the reservation, the quickest rank would copy all replicas. Each time that may be
        another rank, and each would keep the pinned memory.
        """
        self.files = files
        self._missing = list(files)
        names = [file.name for file in files]
        self._claims.in_time(lambda: self._claims.announce(self.step, names))
        own_part: set[str] = set()
        if not self.is_overtaken:
            changing = [file.name for file in files if not file.is_constant]
            ranks = ranks_on_this_host()
            local_rank = variables.first_integer(("LOCAL_RANK",), rank_facts()["rank"]) % ranks
            own_part.update(changing[local_rank::ranks])
        self._claim(lambda file: file.name in own_part, CopyAllowance())
        self._write_copied()

    def fetch(self, tensors: Mapping[str, torch.Tensor], most_constant_bytes: float) -> None:
        """Claim and copy what is missing from `tensors`, which are the program's at this moment."""
        missing_before = len(self._missing)

        def is_at_hand(file: SharedFile) -> bool:
            is_current = file.is_constant or not self.is_overtaken
            return is_current and all(path in tensors for path in file.paths)

        allowance = CopyAllowance()
        for file in self._reserved:
            if not is_at_hand(file):
                raise SnapshotLost(f"{file.paths[0]} was gone before it could be copied")
            allowance.spend(self.uncopied(file.tensors))
        self._require_memory_for_own_tensors()
        # Blocks that frozen tensors have pinned may not suit the tensors of later snapshots.
        most_constant_bytes = min(most_constant_bytes, allowance.size / 2)
        self._claim(is_at_hand, allowance, most_constant_bytes)
        self.copy(tensors, [path for file in self._reserved for path in file.paths])
        self._write_copied()

        if len(self._missing) < missing_before:
            self._fruitless_fetches = 0
        elif self._missing:
            self._fruitless_fetches += 1
            if self._fruitless_fetches >= _MAX_FRUITLESS_FETCHES:
                self._give_up_on_missing()

    def write_own_file(self, index: dict[str, Any], bundle: TensorBundle) -> None:
        """Queue the file with the index and the small tensors. It follows the shared files."""
        assert self.files is not None
        index = index | {"shared": {file.name: file.paths for file in self.files}}
        self._writer.enqueue(_OwnFileWrite(self.step, index, bundle, self._claims, self.outcomes))

    def withdraw(self) -> None:
        """Give the snapshot up, and free the files that were reserved for it."""
        names = [file.name for file in self._reserved]
        in_background(functools.partial(self._claims.withdraw, self.step, names))

    def _claim(
        self,
        can_copy: Callable[[SharedFile], bool],
        allowance: CopyAllowance,
        most_constant_bytes: float = math.inf,
    ) -> None:
        """Go through the missing files, those first that cannot wait."""
        constant_bytes = 0
        still_missing = []

        def claim_all() -> None:
            nonlocal constant_bytes
            for file in sorted(self._missing, key=lambda file: file.is_constant):
                uncopied = self.uncopied(file.tensors)
                has_room = allowance.fits(uncopied)
                if file.is_constant and constant_bytes:  # one file is always allowed
                    has_room &= constant_bytes + file.size <= most_constant_bytes
                can_write = not uncopied or (has_room and can_copy(file))
                claim = self._claims.claim(file.name, can_write=can_write)
                if claim == Claim.NOBODY:
                    still_missing.append(file)
                elif claim == Claim.THIS_RANK:
                    self._reserved.append(file)
                    allowance.spend(uncopied)
                    if file.is_constant:
                        constant_bytes += file.size

        self._claims.in_time(claim_all)
        self._missing = still_missing

    def _write_copied(self) -> None:
        """Queue the reserved files whose tensors are all copied, and let go of unneeded copies."""
        assert self.files is not None
        copied = [file for file in self._reserved if not self.uncopied(file.tensors)]
        if copied:
            hashes = self._hashes.get() or {}
            write = SharedFileWrite(self.step, self._claims.folders, copied, self._copies, hashes)
            self.outcomes.append(write.outcome)
            self._writer.enqueue(write)
        self._reserved = [file for file in self._reserved if self.uncopied(file.tensors)]
        wanted = {path for file in self._missing + self._reserved for path in file.paths}
        self._copies = {path: copies for path, copies in self._copies.items() if path in wanted}

    def _require_memory_for_own_tensors(self) -> None:
        """Copy nothing in vain: what changes and is no replica must all be copied at once."""
        if self.is_overtaken:
            return
        needed = []
        for file in self._missing + self._reserved:
            if not file.is_constant:
                needed += [each for each in self.uncopied(file.tensors) if not each.may_be_replica]
        CopyAllowance().require(needed)

    def _give_up_on_missing(self) -> None:
        changing = [file for file in self._missing if not file.is_constant]
        tensors: list[LargeTensor] = []
        for file in changing or self._missing[:1]:
            tensors += file.tensors
        CopyAllowance().require(tensors)
        raise SnapshotLost(f"no rank could copy {tensors[0].entry.path} in time")


class _OwnFileWrite:
    """A snapshot's own file, which is written only if this rank's shared files were."""

    def __init__(
        self,
        step: int,
        index: dict[str, Any],
        bundle: TensorBundle,
        claims: SharedFileClaims,
        outcomes: list[WriteOutcome],
    ) -> None:
        self.purpose: TensorFilePurpose | None = TensorFilePurpose.SNAPSHOT
        self.size = bundle.size
        self.step = step
        self._index = index
        self._bundle = bundle
        self._claims = claims
        self._outcomes = outcomes

    def ready(self) -> bool:
        return self._bundle.ready()

    def is_lost(self) -> bool:
        return self._bundle.is_lost()

    def prepare(self) -> Callable[[], None]:
        step, claims = self.step, self._claims
        unwritten = [name for outcome in self._outcomes for name in outcome.unwritten]
        if unwritten:
            return functools.partial(claims.withdraw, step, unwritten)
        write = prepare_tensor_file(
            claims.folder, TensorFilePurpose.SNAPSHOT, step, self._index, self._bundle.contents()
        )

        def write_unless_dropped() -> None:
            if claims.is_announced(step):
                write()

        return write_unless_dropped
