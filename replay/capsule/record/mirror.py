"""While a step is taped, keeps a host copy of what each storage will hold when the tape is run.

An input that differs from its copy was written by something that is not on the tape, such as NumPy,
a collective or a compiled kernel, and so must be stored as data. Nothing then has to know who
writes what, or wait for anyone.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ranktrace._replay.capsule.arguments import NotEncodable, constant_name, unexpanded
from ranktrace._replay.capsule.index import ALIGNMENT, DTYPES, MAX_DIMENSIONS, DataCause, TapeView
from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.host import raw_view
from ranktrace._tracer.fingerprint.readable import is_readable
from ranktrace._tracer.torch_private.tensors import pin_storage_key, storage_key

# The mirrors of freed storages are dropped after this many new bytes, or this many new storages.
_SWEEP_BYTES = 1 << 26
_SWEEP_STORAGES = 4096


@dataclass(eq=False)
class StorageMirror:
    """The copy of one storage, and what is known of who wrote it."""

    number: int  # among the tape's storages
    pin: Any  # keeps the storage's key from being used again, and tells when it is freed
    size: int = 0  # of the real storage, in bytes
    cause: DataCause = DataCause.STATE  # of a difference from the copy, if one shows now
    skipped_writer: int | None = None  # the entry of the skipped op that wrote it last
    is_computed: bool = False  # an op on the tape wrote it last
    non_finite_view: int | None = None  # the view in which that op left NaN or Inf
    known_views: set[TapeView] = field(default_factory=set)  # that the tape has loaded or written
    labels: dict[int, str] = field(default_factory=dict)  # by offset
    copy: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))

    @property
    def is_new(self) -> bool:
        """Whether nothing on the tape has read or written the storage yet."""
        return self.cause == DataCause.STATE and not self.known_views

    def elements(self, view: TapeView, like: NDArray[Any]) -> NDArray[Any]:
        """Return a view's elements in the copy, as an array with `like`'s shape and dtype."""
        if len(self.copy) < view.end:
            # Pages that are never written take no memory, so a slice of a dataset costs little.
            grown = np.zeros(max(view.end, self.size), np.uint8)
            grown[: len(self.copy)] = self.copy
            self.copy = grown
        strides = [stride * like.itemsize for stride in view.strides]
        return np.ndarray(like.shape, like.dtype, self.copy, view.offset, strides)

    def expect_data(self, cause: DataCause, skipped_writer: int | None = None) -> None:
        """Say why the storage may come to differ from the copy from now on."""
        self.cause = cause
        self.skipped_writer = skipped_writer
        self.is_computed = False
        self.non_finite_view = None


class MirroredTensor(NamedTuple):
    """A tensor on the host, beside its elements in the mirror. Both are unexpanded."""

    actual: torch.Tensor
    mirrored: NDArray[Any]

    def is_equal(self) -> bool:
        """Whether the mirror has the tensor's bits."""
        return np.array_equal(self.mirrored, raw_view(self.actual))

    def update_mirror(self) -> None:
        """Copy the tensor's bits into the mirror."""
        self.mirrored[...] = raw_view(self.actual)


class StoragePlace(NamedTuple):
    """Where a storage lay while it was taped."""

    device: torch.device
    skew: int  # as in `TapeStorage`


class StorageMirrors:
    """The mirrors of all storages that the step has used and that are still alive."""

    def __init__(self) -> None:
        self.places: list[StoragePlace] = []  # by storage number, of freed storages too
        self._by_key: dict[int, StorageMirror] = {}
        self._bytes_since_sweep = 0

    def of(self, tensor: torch.Tensor) -> StorageMirror:
        """Return the mirror of a tensor's storage, which is made at its first use."""
        key = storage_key(tensor)
        if key not in self._by_key:
            storage = tensor.untyped_storage()
            self._sweep_if_due(storage.nbytes())
            skew = storage.data_ptr() % ALIGNMENT if tensor.is_cpu else 0
            self._by_key[key] = StorageMirror(len(self.places), pin_storage_key(tensor))
            self.places.append(StoragePlace(tensor.device, skew))
        return self._by_key[key]

    def view_of(self, tensor: torch.Tensor) -> TapeView:
        """Describe a tensor for the tape. Raise NotEncodable unless it is a plain one."""
        if not is_plain_tensor(tensor):
            raise NotEncodable
        mirror = self.of(tensor)
        dtype = constant_name(tensor.dtype)
        mirror.size = tensor.untyped_storage().nbytes()
        offset = int(tensor.storage_offset()) * tensor.itemsize
        return TapeView(mirror.number, dtype, offset, tuple(tensor.shape), tensor.stride())

    def compare(self, tensor: torch.Tensor) -> MirroredTensor:
        """Bring a tensor to the host, and pair it with its elements in the mirror."""
        view = self.view_of(tensor).unexpanded()
        actual = unexpanded(tensor).cpu()
        raw = raw_view(actual)
        return MirroredTensor(actual, self.of(tensor).elements(view, raw) if view.size else raw)

    def _sweep_if_due(self, new_bytes: int) -> None:
        self._bytes_since_sweep += max(new_bytes, _SWEEP_BYTES // _SWEEP_STORAGES)
        if self._bytes_since_sweep > _SWEEP_BYTES:
            self._bytes_since_sweep = 0
            self._by_key = {key: m for key, m in self._by_key.items() if not m.pin.expired()}


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are just the bytes that its strides pick from its storage."""
    return (
        is_readable(tensor)
        and tensor.layout is torch.strided
        and tensor.dim() <= MAX_DIMENSIONS
        and dtype_name(tensor.dtype) in DTYPES
        and not (tensor.is_conj() or tensor.is_neg())
    )
