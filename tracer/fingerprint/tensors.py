"""Fingerprints of torch tensors: the entry point for the recorder."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._tracer.fingerprint import accelerator, host, sparse
from ranktrace._tracer.fingerprint.deferred import DeviceBatch, forms_of, reader_for
from ranktrace._tracer.fingerprint.downloads import Downloads
from ranktrace._tracer.fingerprint.dtypes import materialised
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

__all__ = ["PendingFingerprints", "fingerprint", "is_readable"]


class _SparseDownload:
    """A sparse tensor on its way to the host. Coalescing it on its device would make us wait."""

    def __init__(self, tensor: torch.Tensor, placement: Placement | None) -> None:
        whole_indices(placement, tensor.shape)  # a misfit is refused now, not later
        parts = sparse.parts_of(tensor)
        self._downloads = Downloads(parts.tensors)
        self._parts = dataclasses.replace(parts, tensors=tuple(self._downloads.tensors))
        self._placement = placement
        self._stream = accelerator.current_stream(tensor.device)

    def ready(self) -> bool:
        return self._downloads.ready()

    def packed(self) -> tuple[bytes, bytes]:
        if not self.ready():
            self._stream.synchronize()
        with operators_unobserved():
            row = sparse.fingerprint(sparse.assemble(self._parts), self._placement)
        return row.tobytes(), b""


class _Part(NamedTuple):
    """Some of the tensors of one call, which a device is reading."""

    positions: list[int]
    tiny: list[int]  # those of the positions whose values it sends too
    batch: DeviceBatch | _SparseDownload


class PendingFingerprints:
    """Fingerprints that devices may still be computing. It keeps none of the tensors alive."""

    __slots__ = ("_parts", "_rows", "_values")

    def __init__(
        self, rows: NDArray[np.void], values: dict[int, bytes], parts: Sequence[_Part] = ()
    ) -> None:
        self._rows = rows
        self._values = values  # of tiny tensors, by position
        self._parts = parts

    def ready(self) -> bool:
        """Return whether `result` would return without waiting. Any thread may ask, at any time."""
        return all(part.batch.ready() for part in self._parts)

    def result(self) -> NDArray[np.void]:
        """Return one FINGERPRINT row for each tensor, in the order given. Wait if necessary."""
        for part in self._parts:
            rows, values = part.batch.packed()
            self._rows[part.positions] = np.frombuffer(rows, FINGERPRINT)
            for number, position in enumerate(part.tiny):
                self._values[position] = values[number * TINY_BYTES : (number + 1) * TINY_BYTES]
        self._parts = ()
        return self._rows

    def packed(self) -> tuple[bytes, bytes]:
        """Return the bytes of `result`, and the padded values of the tiny tensors."""
        rows = self.result().tobytes()
        return rows, b"".join([self._values[position] for position in sorted(self._values)])


def fingerprint(
    tensors: Sequence[torch.Tensor],
    placements: Sequence[Placement | None] | None = None,
    tiny: Sequence[int] = (),
) -> PendingFingerprints:
    """Fingerprint the tensors as they are now. Each must be one that `is_readable`.

    A placement says where a tensor lies in a larger one; None means that it is the whole. `tiny`
    holds the positions of dense tensors that are `host.is_tiny`, and whose values are wanted too.
    """
    if placements is None:
        placements = [None] * len(tensors)
    elif len(placements) != len(tensors):
        raise ValueError(f"{len(tensors)} tensors were given {len(placements)} placements")
    with MetadataUnobserved():
        if all(map(_is_plain_host_memory, tensors)):
            values = {position: host.padded_value(tensors[position]) for position in tiny}
            return PendingFingerprints(host.fingerprint(tensors, placements), values)
    with operators_unobserved():
        return _fingerprint_mixed(list(tensors), list(placements), set(tiny))


def is_on_host(device: torch.device) -> bool:
    return device.type == "cpu"


def _is_plain_host_memory(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


def _fingerprint_mixed(
    tensors: list[torch.Tensor], placements: list[Placement | None], tiny: set[int]
) -> PendingFingerprints:
    rows = np.zeros(len(tensors), dtype=FINGERPRINT)
    values = {}
    parts = []
    positions_on: dict[torch.device, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions_on[tensor.device].append(position)

    for device, positions in positions_on.items():
        if not is_on_host(device):
            parts += _start_on_device(device, positions, tensors, placements, tiny)
            continue
        for position in positions:
            tensor, placement = tensors[position], placements[position]
            if tensor.layout is not torch.strided:
                rows[position] = sparse.fingerprint(tensor, placement)
                continue
            tensor, placement = _as_plain_memory(tensor, placement)
            rows[position] = host.fingerprint([tensor], [placement])[0]
            if position in tiny:
                values[position] = host.padded_value(tensor)
    return PendingFingerprints(rows, values, parts)


def _start_on_device(
    device: torch.device,
    positions: list[int],
    tensors: list[torch.Tensor],
    placements: list[Placement | None],
    tiny: set[int],
) -> list[_Part]:
    if accelerator.is_capturing(device):
        raise ValueError(f"tensors on {device} are not readable during graph capture")
    parts = []
    dense = []
    with accelerator.working_on(device):
        for position in positions:
            tensor, placement = tensors[position], placements[position]
            if tensor.layout is torch.strided:
                tensors[position], placements[position] = _as_plain_memory(tensor, placement)
                dense.append(position)
            else:
                parts.append(_Part([position], [], _SparseDownload(tensor, placement)))

    choice = choice_for(device)
    while dense:
        # While the kernel is on trial, tensors go one by one, so that it takes over at once.
        count = 1 if choice.is_self_test_running() else len(dense)
        chosen, dense = dense[:count], dense[count:]
        group = [tensors[position] for position in chosen]
        forms = forms_of(group, [placements[position] for position in chosen])
        tiny_in_group = tuple([index for index, at in enumerate(chosen) if at in tiny])
        batch = reader_for(device, forms, tiny_in_group).start(group)
        parts.append(_Part(chosen, [chosen[index] for index in tiny_in_group], batch))
    return parts


def _as_plain_memory(
    tensor: torch.Tensor, placement: Placement | None
) -> tuple[torch.Tensor, Placement | None]:
    if tensor.is_quantized:
        placement = None  # it has no sketch, and its bytes have another shape
    return materialised(tensor), placement
