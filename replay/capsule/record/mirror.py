"""While a step is taped: a copy of what each storage will hold at this point of the tape's run.

An input that differs from its copy was written by something that is not on the tape: NumPy, a
collective, a compiled kernel. So nothing has to know who writes what, or wait for anyone.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._replay.capsule.arguments import NotEncodable, constant_name, unexpanded
from ranktrace._replay.capsule.index import ALIGNMENT, DTYPES, MOST_DIMENSIONS, Cause, View
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.host import borrow
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.torch_private.tensors import pin_storage_key, storage_key

_SWEEP_BYTES, _SWEEP_STORAGES = 1 << 26, 4096


@dataclass(eq=False)
class Mirror:
    number: int
    pin: Any
    size: int = 0
    cause: Cause = Cause.STATE  # of a difference, if one shows now
    by: int | None = None
    is_computed: bool = False  # an op on the tape wrote it last
    spoilt: int | None = None  # the view in which that op left NaN or Inf
    loaded: set[View] = field(default_factory=set)
    names: dict[int, str] = field(default_factory=dict)  # by offset
    copy: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))

    def elements(self, view: View, like: NDArray[Any]) -> NDArray[Any]:
        if len(self.copy) < view.end:
            # Pages that are never written take no memory, so a slice of a dataset costs little.
            grown = np.zeros(max(view.end, self.size), np.uint8)
            grown[: len(self.copy)] = self.copy
            self.copy = grown
        strides = [stride * like.itemsize for stride in view.strides]
        return np.ndarray(like.shape, like.dtype, self.copy, view.offset, strides)

    def blame(self, cause: Cause, by: int | None = None) -> None:
        self.cause, self.by, self.is_computed, self.spoilt = cause, by, False, None


class Mirrors:
    def __init__(self) -> None:
        self.places: list[tuple[torch.device, int]] = []  # device and skew, by storage number
        self._by_key: dict[int, Mirror] = {}
        self._unswept = 0

    def of(self, tensor: torch.Tensor) -> Mirror:
        if (mirror := self._by_key.get(key := storage_key(tensor))) is None:
            storage = tensor.untyped_storage()
            self._sweep(storage.nbytes())
            skew = storage.data_ptr() % ALIGNMENT if tensor.is_cpu else 0
            mirror = self._by_key[key] = Mirror(len(self.places), pin_storage_key(tensor))
            self.places.append((tensor.device, skew))
        return mirror

    def view_of(self, tensor: torch.Tensor) -> View:
        if not is_plain(tensor):
            raise NotEncodable
        mirror, dtype = self.of(tensor), constant_name(tensor.dtype)
        mirror.size = tensor.untyped_storage().nbytes()
        offset = int(tensor.storage_offset()) * tensor.itemsize
        return View(mirror.number, dtype, offset, tuple(tensor.shape), tensor.stride())

    def both(self, tensor: torch.Tensor) -> tuple[NDArray[Any], torch.Tensor]:
        """The copy's raw elements, and the tensor itself on the host. Neither is expanded."""
        view, actual = self.view_of(tensor).unexpanded(), unexpanded(tensor).cpu()
        raw = borrow(actual)
        return self.of(tensor).elements(view, raw) if view.size else raw, actual

    def matches(self, tensor: torch.Tensor) -> bool:
        copy, actual = self.both(tensor)
        return np.array_equal(copy, borrow(actual))

    def _sweep(self, new_bytes: int) -> None:
        self._unswept += max(new_bytes, _SWEEP_BYTES // _SWEEP_STORAGES)
        if self._unswept > _SWEEP_BYTES:
            self._unswept = 0
            self._by_key = {key: m for key, m in self._by_key.items() if not m.pin.expired()}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are just the bytes that its strides pick from its storage."""
    return (
        is_readable(tensor)
        and tensor.layout is torch.strided
        and tensor.dim() <= MOST_DIMENSIONS
        and dtype_name(tensor.dtype) in DTYPES
        and not (tensor.is_conj() or tensor.is_neg())
    )
