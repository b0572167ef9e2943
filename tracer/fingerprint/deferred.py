"""Fingerprints that a device is still working on."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..format.fingerprint import FINGERPRINT
from ..torch_private import operators_unobserved
from . import accelerator, host, operators, sparse
from .placement import Placement, whole_indices


class DeviceBatch:
    """Work queued on one device's current stream. It holds host memory only."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
    ) -> None:
        self._device = tensors[0].device
        if accelerator.is_capturing(self._device):
            raise ValueError(f"tensors on {self._device} are not readable during graph capture")
        self._count = len(tensors)
        self._dense_positions: list[int] = []
        self._sparse: list[tuple[int, sparse.Parts, Placement | None]] = []
        dense_rows = []
        for position, (tensor, placement) in enumerate(zip(tensors, placements, strict=True)):
            if tensor.layout is torch.strided:
                self._dense_positions.append(position)
                dense_rows.append(operators.fingerprint(tensor, placement))
            else:
                whole_indices(placement, tensor.shape)  # a misfit is refused now, not later
                self._sparse.append((position, _start_sparse_download(tensor), placement))
        self._dense = accelerator.start_download(torch.cat(dense_rows)) if dense_rows else None
        self._done = accelerator.record_event(self._device)

    def ready(self) -> bool:
        # Even asking about an event spoils a capture.
        return not accelerator.is_capturing(self._device) and self._done.query()

    def result(self) -> NDArray[np.void]:
        self._done.synchronize()
        rows = np.empty(self._count, dtype=FINGERPRINT)
        with operators_unobserved():
            if self._dense is not None:
                rows[self._dense_positions] = host.borrow(self._dense).view(FINGERPRINT)
            for position, parts, placement in self._sparse:
                rows[position] = sparse.fingerprint(sparse.assemble(parts), placement)
        return rows


def _start_sparse_download(tensor: torch.Tensor) -> sparse.Parts:
    """Coalescing on the device would make the host wait for the count, so the host does it."""
    parts = sparse.parts_of(tensor)
    return dataclasses.replace(parts, tensors=tuple(map(accelerator.start_download, parts.tensors)))


class Pending:
    """Fingerprints that were asked for. It keeps none of the tensors alive."""

    __slots__ = ("_batches", "_rows")

    def __init__(
        self, rows: NDArray[np.void], batches: Sequence[tuple[list[int], DeviceBatch]] = ()
    ) -> None:
        """Each batch comes with the positions in `rows` that it will fill."""
        self._rows = rows
        self._batches = batches

    def ready(self) -> bool:
        """Whether `result` would return without waiting for a device. Never blocks."""
        return not self._batches or all(batch.ready() for _, batch in self._batches)

    def result(self) -> NDArray[np.void]:
        """One FINGERPRINT row per tensor, in the order given. Waits if it must."""
        for positions, batch in self._batches:
            self._rows[positions] = batch.result()
        self._batches = ()
        return self._rows
