"""Decides how much host memory the copies of a snapshot may take, anew each time.

A device's tensors are copied to blocks of pinned memory. Those are rounded up to powers of two and
never given back, but they are used again.
"""

from collections import Counter
from collections.abc import Iterable

from ranktrace._tracer.fingerprint import downloads
from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.runtime.process.facts import ranks_on_this_host
from ranktrace._tracer.runtime.process.memory import free_memory
from ranktrace._tracer.runtime.snapshots.errors import MemoryShort
from ranktrace._tracer.runtime.snapshots.sharing import LargeTensor

# The rest is for the job, whose data loaders and checkpoints need memory that they do not hold yet.
_SHARE_OF_FREE_MEMORY = 0.5


class CopyAllowance:
    """The memory that this rank may spend on copies now."""

    def __init__(self) -> None:
        self._idle_blocks = downloads.idle_blocks()
        # What is pinned already counts against the share, or each snapshot would halve the rest.
        pinned = downloads.pinned_bytes()
        share = _SHARE_OF_FREE_MEMORY * (free_memory() / ranks_on_this_host() + pinned)
        self._new_bytes = max(share - pinned, 0)

    @property
    def size(self) -> float:
        """The bytes that are left, with the blocks that are pinned and idle."""
        return self._new_bytes + sum(self._idle_blocks.elements())

    def fits(self, tensors: Iterable[LargeTensor]) -> bool:
        """Return whether copies of these tensors would fit."""
        new_bytes, _ = self._cost(tensors)
        return new_bytes <= self._new_bytes

    def require(self, tensors: Iterable[LargeTensor]) -> None:
        """Raise `MemoryShort` unless copies of these tensors would fit."""
        new_bytes, _ = self._cost(tensors)
        if new_bytes > self._new_bytes:
            raise MemoryShort(
                f"a rank needs {format_size(new_bytes)} more host memory for its copies, and the "
                f"job can spare {format_size(self._new_bytes)} for each"
            )

    def spend(self, tensors: Iterable[LargeTensor]) -> None:
        """Note that these tensors are going to be copied."""
        new_bytes, reused_blocks = self._cost(tensors)
        self._new_bytes = max(self._new_bytes - new_bytes, 0)
        self._idle_blocks -= reused_blocks

    def _cost(self, tensors: Iterable[LargeTensor]) -> tuple[int, Counter[int]]:
        """Return the bytes that copies would allocate, and the idle blocks that they would take."""
        new_bytes = 0
        reused_blocks: Counter[int] = Counter()
        for tensor in tensors:
            size = tensor.size if tensor.is_on_host else downloads.block_size_for(tensor.size)
            if not tensor.is_on_host and reused_blocks[size] < self._idle_blocks[size]:
                reused_blocks[size] += 1
            else:
                new_bytes += size
        return new_bytes, reused_blocks
