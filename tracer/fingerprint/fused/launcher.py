"""Compiles the Triton kernel and queues it on a device's current stream.

Tensors that were read before cost one launch, with no allocation, copy or event.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ranktrace._tracer.fingerprint import accelerator, ring
from ranktrace._tracer.fingerprint.fused import table
from ranktrace._tracer.fingerprint.ring import Slot

_OPTIONS = {
    "num_warps": table.WARPS,
    "num_stages": 1,
    "maxnreg": 128,  # so that two programs fit on a multiprocessor
    "enable_fp_fusion": True,  # Triton warns that its default will change
    "sanitize_overflow": False,  # under TRITON_DEBUG, wrapping would be a device-side assert
}
# Of each stream. The room for tables doubles whenever it is full, and at the limit is reused.
_FIRST_TABLE_BYTES, MOST_TABLE_BYTES = 64 << 10, 4 << 20
_TABLE_ALIGNMENT = 16  # the kernel is compiled for arguments that are aligned so


class KernelFailure(RuntimeError):
    """The kernel could not be compiled, loaded or launched."""


class _StreamMemory:
    """The device memory of one stream's launches: recent job tables, and scratch.

    Launches on a stream run one after another, so they can share it. Those of two streams cannot.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()  # several threads may use one stream
        self.tables: dict[tuple[table.KernelLaunch, tuple[int, ...]], torch.Tensor] = {}
        self._device = device
        self._table_words = self._allocate(_FIRST_TABLE_BYTES // 8)
        self._table_words_used = 0
        self._scratch = self._allocate(table.SCRATCH_WORDS + table.PARTIAL_WORDS)
        self._scratch_tiles = 1

    def scratch_for(self, launch: table.KernelLaunch) -> torch.Tensor:
        if launch.tiles > self._scratch_tiles:
            tiles = 1 << (launch.tiles - 1).bit_length()
            self._scratch = self._allocate(table.SCRATCH_WORDS + tiles * table.PARTIAL_WORDS)
            self._scratch_tiles = tiles
        return self._scratch

    def table_for(self, launch: table.KernelLaunch, addresses: tuple[int, ...]) -> torch.Tensor:
        fields = self.tables.get((launch, addresses))
        if fields is None:
            with accelerator.working_on(self._device):
                fields = self._room_for(launch.fields.size)
                filled = launch.fields.copy()
                filled[table.Field.ADDRESS] = addresses
                upload(fields, torch.from_numpy(filled).view(-1))
            self.tables[launch, addresses] = fields
        return fields

    def _room_for(self, words: int) -> torch.Tensor:
        capacity = len(self._table_words)
        if self._table_words_used + words > capacity:
            larger = max(words, min(2 * capacity, MOST_TABLE_BYTES // 8))
            if larger > capacity:
                self._table_words = self._allocate(larger)
            self.tables.clear()
            self._table_words_used = 0
        first = self._table_words_used
        self._table_words_used += words + -words % (_TABLE_ALIGNMENT // 8)
        return self._table_words[first : first + words]

    def _allocate(self, words: int) -> torch.Tensor:
        device = self._device
        return accelerator.outside_memory_pools(
            device, lambda: torch.zeros(words, dtype=torch.int64, device=device)
        )


class KernelLauncher:
    """Launches the kernel on one device."""

    def __init__(self, device: torch.device) -> None:
        from ranktrace._tracer.fingerprint.fused.kernel import fingerprint_tiles

        self._device = device
        self._kernel: Any = fingerprint_tiles
        self._compiled: Any = None
        self._memory_of: dict[torch.Stream, _StreamMemory] = {}

    def fill(
        self,
        slot: Slot,
        stream: torch.Stream,
        launches: Sequence[table.KernelLaunch],
        tensors: Sequence[torch.Tensor],
    ) -> None:
        """Queue launches on the current `stream` that write to a slot. The last one seals it."""
        memory = self._memory_of.get(stream)
        if memory is None:
            memory = self._memory_of.setdefault(stream, _StreamMemory(self._device))
        for launch in launches:
            addresses = tuple([tensors[position].data_ptr() for position in launch.positions])
            is_last = int(launch is launches[-1])
            with memory.lock:
                fields, scratch = memory.table_for(launch, addresses), memory.scratch_for(launch)
                jobs = len(addresses)
                self._launch(launch.tiles, fields, jobs, scratch, slot.memory, slot.start, is_last)

    def _launch(self, tiles: int, *arguments: object) -> None:
        try:
            if self._compiled is None:  # the interpreter returns None each time
                with accelerator.working_on(self._device):
                    self._compiled = self._kernel[tiles, 1, 1](*arguments, **_OPTIONS)
            else:  # spares the search for a specialisation, of which there is only one
                with accelerator.selected(self._device):
                    self._compiled[tiles, 1, 1](*arguments)
        except Exception as error:
            raise KernelFailure(f"{type(error).__name__}: {error}") from error


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """Queue a copy to a contiguous device tensor through the ring: a pageable copy may block."""
    slot = ring.the_ring.reserve(target.device, source.nbytes)
    try:
        staged = slot.view(0, source)
        staged.copy_(source)
        accelerator.upload_into(target, staged)
    finally:
        slot.seal()
