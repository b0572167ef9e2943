"""Compiles the Triton kernel and queues it on a device's current stream."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.fused import table
from ranktrace._tracer.fingerprint.placement import Placement

_OPTIONS = {
    "num_warps": table.WARPS,
    "num_stages": 1,
    "maxnreg": 128,  # so that two programs fit on a multiprocessor
    "enable_fp_fusion": True,  # Triton warns that its default will change
    "sanitize_overflow": False,  # under TRITON_DEBUG, wrapping would be a device-side assert
}
MOST_TABLE_BYTES = 4 << 20
_LEAST_ALLOCATION = 512


class KernelFailure(Exception):
    """The kernel could not be compiled, loaded or launched."""


class KernelLauncher:
    """Launches the kernel on one device, and keeps recent job tables there between launches."""

    def __init__(self, device: torch.device) -> None:
        from ranktrace._tracer.fingerprint.fused.kernel import fingerprint_tiles

        self._device = device
        self._kernel: Any = fingerprint_tiles
        self._compiled: Any = None
        # Tables count arrivals, and the allocator reuses memory by stream: so streams share none.
        self._tables: dict[Hashable, torch.Tensor] = {}
        self._table_bytes = 0

    def fill(
        self,
        results: torch.Tensor,
        tensors: Sequence[torch.Tensor],
        placements: Sequence[Placement | None],
    ) -> list[int]:
        """Queue the writing of each tensor's row of `results`. Return the positions left out."""
        forms = zip(tensors, placements, strict=True)
        plan = _plan(tuple([(each.dtype, each.shape, each.stride(), at) for each, at in forms]))
        stream = accelerator.current_stream(self._device)
        for launch in plan.launches:
            addresses = tuple([tensors[position].data_ptr() for position in launch.positions])
            fields = self._table(stream, launch, addresses)
            partials = results.new_empty(launch.tiles * table.PARTIAL_WORDS)
            self._launch(launch.tiles, fields, len(addresses), partials, results)
        return plan.left_out

    def _table(
        self, stream: Hashable, launch: table.KernelLaunch, addresses: tuple[int, ...]
    ) -> torch.Tensor:
        key = stream, launch, addresses
        fields = self._tables.get(key)
        if fields is None:
            size = launch.fields.nbytes + _LEAST_ALLOCATION
            if self._table_bytes + size > MOST_TABLE_BYTES:
                self._tables, self._table_bytes = {}, 0
            filled = launch.fields.copy()
            filled[table.Field.ADDRESS] = addresses
            fields = accelerator.start_upload(torch.from_numpy(filled), self._device)
            self._tables[key] = fields
            self._table_bytes += size
        return fields

    def _launch(self, tiles: int, *arguments: object) -> None:
        try:
            with accelerator.selected(self._device):
                if self._compiled is None:  # the interpreter returns None each time
                    self._compiled = self._kernel[tiles, 1, 1](*arguments, **_OPTIONS)
                else:  # spares the search for a specialisation, of which there is only one
                    self._compiled[tiles, 1, 1](*arguments)
        except Exception as error:
            raise KernelFailure(f"{type(error).__name__}: {error}") from error


_plan = functools.lru_cache(maxsize=1024)(table.plan)
