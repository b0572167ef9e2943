"""The ring of pinned memory in which everything small arrives from a device.

A sender reserves a slot, and queues work that fills it and then sets the slot's arrival word.
Reading a slot makes no call to the device's runtime. So any thread may do it: also while another
captures a graph or is stuck in the driver, and after the device has failed.
"""

import os
import threading
from collections import deque

import torch

from ranktrace._tracer.fingerprint import accelerator

CHUNK_BYTES = 1 << 20  # holds the fingerprints of some 6,000 tensors
# Slots share no cache line, so the host never writes to a line that a device is writing.
_ALIGNMENT = 128
# A slot's contents follow its arrival word, and are aligned for every dtype.
_HEADER_BYTES = 16


class _Chunk:
    """One pinned allocation of the ring. It is filled from its start, and reused as a whole."""

    def __init__(self, size: int) -> None:
        self.memory = accelerator.allocate_pinned(size)
        self.bytes = self.memory.numpy().data
        self.words = self.bytes.cast("q")
        self.used = 0
        self.awaited: set[Slot] = set()  # those whose contents are still in this memory

    def is_free(self) -> bool:
        """Move out what has arrived, and return whether that was everything."""
        return all(slot.collect() for slot in list(self.awaited))


class Slot:
    """Room for one result. Once that has arrived, the slot keeps a copy and leaves the ring."""

    __slots__ = ("_arrival", "_chunk", "_lock", "_size", "contents", "device", "start")

    def __init__(
        self, chunk: _Chunk, lock: threading.Lock, device: torch.device, size: int
    ) -> None:
        self.device = device
        self.start = chunk.used + _HEADER_BYTES  # in `memory`; the arrival word lies just before
        self.contents: bytes | None = None
        self._chunk = chunk
        self._lock = lock
        self._size = size
        self._arrival = self.start // 8 - 1
        chunk.words[self._arrival] = 0

    @property
    def memory(self) -> torch.Tensor:
        """The pinned bytes in which the slot lies, for a kernel that writes to it."""
        return self._chunk.memory

    def view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        """Return a contiguous tensor within the slot, with the dtype and shape of `like`."""
        first = self.start + offset
        return self.memory[first : first + like.nbytes].view(like.dtype).view(like.shape)

    def seal(self) -> None:
        """Queue the setting of the arrival word, behind all work on the current stream."""
        one = _one_for_stream(self.device)
        accelerator.download_into(self.view(-one.nbytes, one), one)

    def has_arrived(self) -> bool:
        """Return whether `contents` holds what the device has sent."""
        if self.contents is None and self._chunk.words[self._arrival]:
            with self._lock:  # also keeps a CPU from reading the contents before the word
                self.collect()
        return self.contents is not None

    def is_lost(self) -> bool:
        """Return whether the device is known to have failed before it sent this."""
        return self.device in accelerator.failed_devices and not self.has_arrived()

    def collect(self) -> bool:
        """Do what `has_arrived` does, for a caller that holds the ring's lock."""
        chunk = self._chunk
        if self.contents is None and chunk.words[self._arrival]:
            self.contents = bytes(chunk.bytes[self.start : self.start + self._size])
            chunk.awaited.remove(self)
        return self.contents is not None


class Ring:
    """A circle of chunks. When a device is so far behind that all are in use, one is added.

    That growth is bounded, since a device takes only so many launches before the program waits.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start without memory or devices, as a forked child must: it can use neither."""
        self._devices: set[torch.device] = set()  # that have been given a slot
        self._chunks: deque[_Chunk] = deque()  # the last is being filled
        self._lock = threading.Lock()

    @property
    def is_in_use(self) -> bool:
        """Whether any device has been asked to send something."""
        return bool(self._devices)

    def reserve(self, device: torch.device, size: int) -> Slot:
        """Return a slot of `size` bytes. The caller must see that its arrival word gets set."""
        needed = (_HEADER_BYTES + size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        self._devices.add(device)
        while True:
            with self._lock:
                chunk = self._chunk_with_room(needed)
                if chunk is not None:
                    slot = Slot(chunk, self._lock, device, size)
                    chunk.used += needed
                    chunk.awaited.add(slot)
                    return slot
            self._grow(device, needed)

    def flag(self, device: torch.device) -> Slot | None:
        """Return an empty slot that arrives once the current stream has done all its work so far.

        Return None if the device has failed.
        """
        with accelerator.ignoring_failure_of(device), accelerator.working_on(device):
            slot = self.reserve(device, 0)
            slot.seal()
            return slot
        return None

    def has_a_failed_device(self) -> bool:
        """Ask each device that sends here whether it has failed. This does call the runtime."""
        answers = [accelerator.has_failed(device) for device in list(self._devices)]
        return any(answers)

    def _chunk_with_room(self, needed: int) -> _Chunk | None:
        chunks = self._chunks
        if chunks and chunks[-1].used + needed <= len(chunks[-1].bytes):
            return chunks[-1]
        for chunk in chunks:
            if needed <= len(chunk.bytes) and chunk.is_free():
                chunks.remove(chunk)
                chunks.append(chunk)
                chunk.used = 0
                return chunk
        return None

    def _grow(self, device: torch.device, needed: int) -> None:
        """Allocate without the lock, so that a call that is stuck in the driver stops no reader."""
        with accelerator.working_on(device):
            chunk = _Chunk(max(CHUNK_BYTES, 1 << (needed - 1).bit_length()))
        with self._lock:
            self._chunks.append(chunk)


the_ring = Ring()
os.register_at_fork(after_in_child=lambda: the_ring.reset())
_ones: dict[torch.Stream, torch.Tensor] = {}


def _one_for_stream(device: torch.device) -> torch.Tensor:
    """Return a 1 on the device. Each stream has its own, so that none waits for another."""
    stream = accelerator.current_stream(device)
    if stream not in _ones:
        _ones[stream] = accelerator.outside_memory_pools(
            device, lambda: torch.ones((), dtype=torch.int64, device=device)
        )
    return _ones[stream]
