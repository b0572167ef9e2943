"""Fingerprints of tensors on an accelerator: queued on its stream now, and collected later."""

import ctypes
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint import accelerator, operators, sparse
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.fingerprint.fused.launcher import KernelFailure
from ranktrace._tracer.fingerprint.fused.table import RESULT_WORDS
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved


class DeviceBatch:
    """The fingerprints of tensors on one device, queued on its current stream.

    It holds only the host memory that receives the results, and keeps none of the tensors alive.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
    ) -> None:
        self._device = tensors[0].device
        if accelerator.is_capturing(self._device):
            raise ValueError(f"tensors on {self._device} are not readable during graph capture")
        self._count = len(tensors)
        self._is_ready = False
        with operators_unobserved():
            self._start(tensors, placements)

    def _start(
        self, tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
    ) -> None:
        self._sparse: list[tuple[int, sparse.SparseParts, Placement | None]] = []
        self._dense_positions = [at for at, t in enumerate(tensors) if t.layout is torch.strided]
        if len(self._dense_positions) < len(tensors):
            for position, (tensor, placement) in enumerate(zip(tensors, placements, strict=True)):
                if tensor.layout is not torch.strided:
                    whole_indices(placement, tensor.shape)  # a misfit is refused now, not later
                    self._sparse.append((position, _start_sparse_download(tensor), placement))
            tensors = [tensors[position] for position in self._dense_positions]
            placements = [placements[position] for position in self._dense_positions]
        self._dense = accelerator.start_download(compute(tensors, placements)) if tensors else None
        self._done = accelerator.record_event(self._device)

    def ready(self) -> bool:
        """Return whether the device has finished, without waiting."""
        self._is_ready = self._is_ready or accelerator.has_passed(self._device, self._done, self)
        return self._is_ready

    def result(self) -> NDArray[np.void]:
        """Return one FINGERPRINT row for each tensor. Wait for the device if necessary."""
        if not self._is_ready:
            self._done.synchronize()
        rows = np.empty(self._count, dtype=FINGERPRINT)
        if self._dense is not None:
            with MetadataUnobserved():
                words = ctypes.string_at(self._dense.data_ptr(), self._dense.nbytes)
            positions = self._dense_positions if self._sparse else slice(None)
            rows[positions] = np.frombuffer(words, FINGERPRINT)
        for position, parts, placement in self._sparse:
            with operators_unobserved():
                rows[position] = sparse.fingerprint(sparse.assemble(parts), placement)
        return rows


def compute(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
) -> torch.Tensor:
    """Return the FINGERPRINT rows of dense tensors, as int64 on their device.

    Torch operators do the work until the Triton kernel has passed its self-test, and for the
    tensors that the kernel cannot read.
    """
    device = tensors[0].device
    choice = choice_for(device)
    results = torch.empty((len(tensors), RESULT_WORDS), dtype=torch.int64, device=device)
    done = 0
    while done < len(tensors) and choice.is_self_test_running():
        results[done] = operators.fingerprint(tensors[done], placements[done])
        done += 1
    left_out: Sequence[int] = range(done, len(tensors))
    launcher = choice.launcher
    if left_out and launcher:
        try:
            left_out = launcher.fill(results, tensors, placements)
        except KernelFailure as error:
            choice.fail(error)
    for position in left_out:
        results[position] = operators.fingerprint(tensors[position], placements[position])
    return results


def _start_sparse_download(tensor: torch.Tensor) -> sparse.SparseParts:
    """Copy a sparse tensor to the host: coalescing it on the device would make the host wait."""
    parts = sparse.parts_of(tensor)
    return dataclasses.replace(parts, tensors=tuple(map(accelerator.start_download, parts.tensors)))


class PendingFingerprints:
    """Fingerprints that devices may still be computing. It keeps none of the tensors alive."""

    __slots__ = ("_batches", "_rows")

    def __init__(
        self, rows: NDArray[np.void], batches: Sequence[tuple[list[int], DeviceBatch]] = ()
    ) -> None:
        """Each batch comes with the positions in `rows` that it will fill."""
        self._rows = rows
        self._batches = batches

    def ready(self) -> bool:
        """Return whether `result` would return without waiting for a device. Never blocks."""
        return not self._batches or all(batch.ready() for _, batch in self._batches)

    def result(self) -> NDArray[np.void]:
        """Return one FINGERPRINT row for each tensor, in the order given. Wait if necessary."""
        for positions, batch in self._batches:
            self._rows[positions] = batch.result()
        self._batches = ()
        return self._rows
