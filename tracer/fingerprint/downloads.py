"""Copies whole tensors from devices to blocks of pinned memory, which are reused and never freed.

As with the ring, neither asking for a copy nor dropping it calls the device's runtime.
"""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import torch

from ranktrace._tracer.fingerprint import accelerator, ring
from ranktrace._tracer.fingerprint.ring import Slot

_SMALLEST_BLOCK = 512


class _BlockPool:
    """Pinned blocks, whose sizes are powers of two like those of torch's allocator."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start without blocks, as a forked child must: its parent's may not be mapped in it."""
        # Blocks that nobody reads any more, with the flags that say when no device writes them.
        self.dropped: deque[tuple[list[Slot], list[torch.Tensor]]] = deque()
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._lock = threading.Lock()
        self.pinned_bytes = 0

    def take(self, size: int) -> torch.Tensor:
        block_size = block_size_for(size)
        with self._lock:
            if not self._free[block_size]:
                self._take_back_dropped()
            if self._free[block_size]:
                return self._free[block_size].pop()
            self.pinned_bytes += block_size
        return accelerator.allocate_pinned(block_size)

    def idle_blocks(self) -> Counter[int]:
        with self._lock:
            self._take_back_dropped()
            return Counter({size: len(blocks) for size, blocks in self._free.items()})

    def _take_back_dropped(self) -> None:
        for _ in range(len(self.dropped)):
            flags, blocks = self.dropped.popleft()
            if all(flag.has_arrived() for flag in flags):
                for block in blocks:
                    self._free[block.nbytes].append(block)
            else:
                self.dropped.append((flags, blocks))


_pool = _BlockPool()
os.register_at_fork(after_in_child=lambda: _pool.reset())


def block_size_for(size: int) -> int:
    """Return the pinned bytes that the copy of a tensor of this size takes."""
    return max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())


def pinned_bytes() -> int:
    """Return the size of all blocks so far, whether they are in use or not."""
    return _pool.pinned_bytes


def idle_blocks() -> Counter[int]:
    """Return how many blocks of each size the next copies can have without pinning more."""
    return _pool.idle_blocks()


class Downloads:
    """Copies of dense device tensors as they are now, queued on their devices' current streams."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._flags: list[Slot] = []
        self._blocks: list[torch.Tensor] = []  # each is covered by one of the flags
        self._dropped = _pool.dropped
        self._is_incomplete = False  # a device failed before all copies were queued
        # The copies, in the order given. They are valid once `ready`, while this object lives.
        self.tensors: list[torch.Tensor] = []

        copies: dict[int, torch.Tensor] = {}
        positions_on: dict[torch.device, list[int]] = defaultdict(list)
        for position, tensor in enumerate(tensors):
            positions_on[tensor.device].append(position)
        for device, positions in positions_on.items():
            with accelerator.ignoring_failure_of(device), accelerator.working_on(device):
                started = self._start(device, [tensors[position] for position in positions])
                copies.update(zip(positions, started, strict=True))
        if len(copies) < len(tensors):
            self._is_incomplete = True
        else:
            self.tensors = [copies[position] for position in range(len(tensors))]

    def ready(self) -> bool:
        """Return whether all copies have arrived."""
        return not self._is_incomplete and all(flag.has_arrived() for flag in self._flags)

    def is_lost(self) -> bool:
        """Return whether a device has failed, so that the copies will never be `ready`."""
        return self._is_incomplete or any(flag.is_lost() for flag in self._flags)

    def _start(self, device: torch.device, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        blocks = []
        copies = []
        flag = ring.the_ring.reserve(device, 0)
        try:
            for tensor in tensors:
                blocks.append(_pool.take(tensor.nbytes))
                copies.append(blocks[-1][: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
                accelerator.download_into(copies[-1], tensor)
        finally:  # if memory ran out halfway, the blocks so far can still be used again
            flag.seal()
            self._flags.append(flag)
            self._blocks += blocks
        return copies

    def __del__(self) -> None:
        if self._blocks:
            self._dropped.append((self._flags, self._blocks))
