"""Takes fingerprints, and the values of tiny tensors, without waiting for a device."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..fingerprint.tensors import Pending, fingerprint
from ..format.fingerprint import FINGERPRINT
from ..format.schema import TINY_BYTES
from ..torch_private import MetadataUnobserved
from .copies import Copies, is_copyable
from .pieces import Named, Scattered


class Sample(NamedTuple):
    """Fingerprints on their way. It holds none of the user's tensors."""

    owner: str
    replicas: str
    tensors: list[tuple[str, str]]  # name and layout
    pending: Pending
    tiny: dict[int, bytes]  # by position
    late: tuple[list[int], Copies] | None = None  # tiny ones that a device has yet to send

    def ready(self) -> bool:
        return self.pending.ready() and (self.late is None or self.late[1].ready())

    def values(self) -> dict[int, bytes]:
        if self.late is None:
            return self.tiny
        return self.tiny | dict(zip(self.late[0], map(bytes, self.late[1].buffers()), strict=True))


def sample(pieces: Sequence[Named]) -> list[Sample]:
    """Fingerprint plain tensors as they are now."""
    groups: dict[tuple[str, str], list[Named]] = {}
    for piece in pieces:
        groups.setdefault((piece.owner, piece.replicas), []).append(piece)
    return [_sample_group(*key, members) for key, members in groups.items()]


def sample_of_hashes(hashes: Mapping[str, int]) -> Sample:
    """For state that is no tensor, where only equality has a meaning."""
    rows = np.zeros(len(hashes), FINGERPRINT)
    rows["hash"] = list(hashes.values())
    return Sample("", "", [(name, "{}") for name in hashes], Pending(rows), {})


def _sample_group(owner: str, replicas: str, members: list[Named]) -> Sample:
    tensors = [named.tensor for named in members]
    places = [None if isinstance(n.placement, Scattered) else n.placement for n in members]
    tiny, late = {}, []
    with MetadataUnobserved():
        described = [(named.name, named.layout) for named in members]
        for position, tensor in enumerate(tensors):
            size = tensor.numel() * tensor.itemsize
            if not 0 < size <= TINY_BYTES or tensor.layout is not torch.strided:
                continue
            if (
                tensor.is_cpu
                and tensor.is_contiguous()
                and not (tensor.is_neg() or tensor.is_conj())
            ):
                tiny[position] = ctypes.string_at(tensor.data_ptr(), size)
            elif is_copyable(tensor):
                late.append(position)
    copies = (late, Copies([tensors[position] for position in late])) if late else None
    return Sample(owner, replicas, described, fingerprint(tensors, places), tiny, copies)
