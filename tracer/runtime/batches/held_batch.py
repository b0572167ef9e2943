"""A recent batch, which the probe `black_box` holds in memory in case training goes wrong.

Few held batches are ever written, so most of the work is put off until then.
"""

import ctypes
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved, operators_unobserved

_MAX_COPIED_BYTES = 8 << 20  # copying more would slow a step


class HeldBatch:
    """The tensors of one batch, held in the cheapest way that is safe.

    Small tensors on the host are copied as raw bytes, and other small ones into a bundle. A large
    batch of a loader is held by reference, if it is on the host. Anything else is not held.
    """

    def __init__(
        self, tensors: TensorList, fingerprints: list[FingerprintRows], event: int, role: Role
    ) -> None:
        self.size = 0  # in bytes
        self.is_copied = True  # False if it is held by reference
        self._keys = tensors.keys
        self._group = (event, role)
        self._raw: list[tuple[bytes, torch.dtype, torch.Size]] = []
        self._bundle = TensorBundle()
        self._descriptions: list[dict[str, Any]] = []
        was_read_on_host = all(rows.is_on_host for rows in fingerprints)
        if not (was_read_on_host and self._copy_bytes(tensors.tensors)):
            self._hold_in_bundle(tensors, role)

    def as_bundle(self) -> tuple[TensorBundle, list[dict[str, Any]]]:
        """Return the batch as a copied bundle, with the descriptions of its tensors."""
        if self._raw:
            tensors = []
            with operators_unobserved():
                for data, dtype, shape in self._raw:
                    tensors.append(torch.frombuffer(bytearray(data), dtype=dtype).view(shape))
            self._raw = []
            self._descriptions = self._bundle.add(TensorList(self._keys, tensors), *self._group)
        self._bundle.copy()
        return self._bundle, self._descriptions

    def _copy_bytes(self, tensors: list[torch.Tensor]) -> bool:
        """Copy the tensors' memory if all are small, contiguous and on the host, and say if so."""
        with MetadataUnobserved():
            sizes = [t.nbytes if t.is_cpu and t.is_contiguous() else 0 for t in tensors]
            if not all(sizes) or sum(sizes) > _MAX_COPIED_BYTES:
                return False
            self.size = sum(sizes)
            for tensor in tensors:
                data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
                self._raw.append((data, tensor.dtype, tensor.shape))
        return True

    def _hold_in_bundle(self, tensors: TensorList, role: Role) -> None:
        bundle = TensorBundle()
        descriptions = bundle.add(tensors, *self._group)
        if bundle.size <= _MAX_COPIED_BYTES:
            bundle.copy()
        elif role is Role.BATCH and all(tensor.is_cpu for tensor in tensors.tensors):
            self.is_copied = False
        else:
            return
        self._bundle = bundle
        self._descriptions = descriptions
        self.size = bundle.size
