"""Fingerprints of torch tensors: the entry point for the recorder."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from ranktrace._tracer.fingerprint import host, sparse
from ranktrace._tracer.fingerprint.deferred import DeviceBatch, PendingFingerprints
from ranktrace._tracer.fingerprint.dtypes import materialised
from ranktrace._tracer.fingerprint.placement import Placement
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

__all__ = ["PendingFingerprints", "fingerprint", "is_readable"]


def fingerprint(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None] | None = None
) -> PendingFingerprints:
    """Fingerprint the tensors as they are now. Each must be one that `is_readable`.

    A placement says where a tensor lies in a larger one; None means that it is the whole.
    """
    if placements is None:
        placements = [None] * len(tensors)
    elif len(placements) != len(tensors):
        raise ValueError(f"{len(tensors)} tensors were given {len(placements)} placements")
    with MetadataUnobserved():
        if all(map(_is_plain_host_memory, tensors)):
            return PendingFingerprints(host.fingerprint(tensors, placements))
    with operators_unobserved():
        return _fingerprint_mixed(tensors, placements)


def _is_plain_host_memory(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


def _fingerprint_mixed(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
) -> PendingFingerprints:
    rows = np.zeros(len(tensors), dtype=FINGERPRINT)
    positions_on: dict[torch.device, list[int]] = defaultdict(list)
    tensors, placements = list(tensors), list(placements)
    for position, tensor in enumerate(tensors):
        if tensor.is_quantized:
            placements[position] = None  # it has no sketch, and its bytes have another shape
        if tensor.layout is torch.strided:
            tensors[position] = materialised(tensor)
        elif is_on_host(tensor.device):
            rows[position] = sparse.fingerprint(tensor, placements[position])
            continue
        positions_on[tensor.device].append(position)

    batches = []
    for device, positions in positions_on.items():
        group = [tensors[position] for position in positions]
        group_placements = [placements[position] for position in positions]
        if is_on_host(device):
            rows[positions] = host.fingerprint(group, group_placements)
        else:
            batches.append((positions, DeviceBatch(group, group_placements)))
    return PendingFingerprints(rows, batches)


def is_on_host(device: torch.device) -> bool:
    return device.type == "cpu"
