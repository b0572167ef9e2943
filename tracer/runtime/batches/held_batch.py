"""A batch that the black box holds. Few are ever written, so most of the work waits till then."""

import ctypes
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

# Copying more would slow a step. A loader's larger batches are held as they are.
_LARGEST_COPY = 8 << 20


class HeldBatch:
    def __init__(
        self, tensors: TensorList, samples: list[FingerprintRows], event: int, role: Role
    ) -> None:
        self._roster, self._group = tensors.roster, (event, role)
        self._raw: list[tuple[bytes, torch.dtype, torch.Size]] = []
        self._parcel, self._described = TensorBundle(), list[dict[str, Any]]()
        self.is_copied, self.size = True, 0
        self.in_transit: TensorBundle | None = None  # from a device
        if not (all(each.is_on_host for each in samples) and self._copy_bytes(tensors.tensors)):
            self._pack(tensors, role)

    def as_bundle(self) -> tuple[TensorBundle, list[dict[str, Any]]]:
        """With the descriptions of its tensors."""
        if raw := self._raw:
            with operators_unobserved():
                tensors = [
                    torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
                    for data, dtype, shape in raw
                ]
            self._raw = []
            self._described = self._parcel.add(TensorList(self._roster, tensors), *self._group)
        self._parcel.copy()
        return self._parcel, self._described

    def _copy_bytes(self, tensors: list[torch.Tensor]) -> bool:
        """For tensors that the kernel has just read as they lie in host memory."""
        with MetadataUnobserved():
            # A device's sample is here too, if another thread has committed it meanwhile.
            sizes = [t.nbytes if t.is_cpu and t.is_contiguous() else 0 for t in tensors]
            if not all(sizes) or sum(sizes) > _LARGEST_COPY:
                return False
            self.size = sum(sizes)
            self._raw = [
                (ctypes.string_at(t.data_ptr(), t.nbytes), t.dtype, t.shape) for t in tensors
            ]
        return True

    def _pack(self, tensors: TensorList, role: Role) -> None:
        parcel = TensorBundle()
        described = parcel.add(tensors, *self._group)
        if parcel.size <= _LARGEST_COPY:
            parcel.copy()
            self.in_transit = parcel
        elif role is Role.BATCH and all(tensor.is_cpu for tensor in tensors.tensors):
            self.is_copied = False
        else:
            return
        self._parcel, self._described, self.size = parcel, described, parcel.size
