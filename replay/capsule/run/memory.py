"""The storages of a tape while it runs. Each exists from its first use to its last."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable

import torch

from ranktrace._replay.capsule.arguments import unexpanded
from ranktrace._replay.capsule.index import (
    DTYPES,
    Blob,
    CapsuleIndex,
    MalformedCapsule,
    TapeStorage,
    TapeView,
    views_of,
)
from ranktrace._tracer.format.capsule_file import CapsuleFile


class StorageLifetimes:
    """When each storage can be freed, and how much memory the tape needs at most."""

    def __init__(self, index: CapsuleIndex) -> None:
        first_use: dict[int, int] = {}
        last_use: dict[int, int] = {}
        for number, entry in enumerate(index.entries):
            for view in views_of(entry):
                storage = index.views[view].storage
                first_use.setdefault(storage, number)
                last_use[storage] = number

        self.freed_after: dict[int, list[int]] = defaultdict(list)  # storages, by entry
        growth = [0] * (len(index.entries) + 1)  # in bytes, at each entry
        for storage, number in last_use.items():
            self.freed_after[number].append(storage)
            growth[first_use[storage]] += index.storages[storage].size
            growth[number + 1] -= index.storages[storage].size
        self.peak_bytes = max(itertools.accumulate(growth))


class TapeMemory:
    """Gives the tensor of each view. The index must have been validated."""

    def __init__(
        self, file: CapsuleFile, index: CapsuleIndex, device_of: Callable[[str], torch.device]
    ) -> None:
        self.device_of = device_of  # where the storages of a taped type of device go
        self._file = file
        self._index = index
        self._storages: dict[int, torch.Tensor] = {}  # as bytes
        self._scratch: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)  # by storage and view

    def whole_storage(self, number: int, dtype: str) -> torch.Tensor:
        """Return a storage as a flat tensor of this dtype."""
        storage = self._index.storages[number]
        if number not in self._storages:
            self._storages[number] = _allocate(storage, self.device_of(storage.device))
        usable_bytes = storage.size - storage.size % DTYPES[dtype]
        return self._storages[number][:usable_bytes].view(getattr(torch, dtype))

    def tensor(self, view_number: int) -> torch.Tensor:
        """Return the tensor of a view. Its storage is allocated at the first use."""
        view = self._index.views[view_number]
        if view_number in self._scratch.get(view.storage, ()):
            return self._scratch[view.storage][view_number]
        return view_into(self.whole_storage(view.storage, view.dtype), view)

    def write(self, view_number: int, values: torch.Tensor) -> None:
        """Copy values into a view."""
        overwrite(self.tensor(view_number), values)

    def keep_scratch(self, view_number: int, tensor: torch.Tensor) -> None:
        """Keep a workspace as it is. It has the shape that this machine's kernel wants back."""
        self._scratch[self._index.views[view_number].storage][view_number] = tensor

    def load(self, view_number: int, blob: Blob) -> None:
        """Fill a view with stored values."""
        view = self._index.views[view_number].unexpanded()
        if view.size:
            data = self.read_blob(blob, view.size)
            self.write(view_number, data.view(getattr(torch, view.dtype)).view(view.shape))

    def read_blob(self, blob: Blob, size: int) -> torch.Tensor:
        """Return a blob's bytes, which must be `size` many once they are inflated."""
        data = self._file.read("data", blob.start, blob.size)
        if blob.deflated:
            try:
                # One byte more shows that there is too much, without inflating all of it.
                data = bytearray(zlib.decompressobj().decompress(data, size + 1))
            except zlib.error:
                raise MalformedCapsule("some of its data does not inflate") from None
        if len(data) != size or not size:
            raise MalformedCapsule("some of its data has the wrong size")
        return torch.frombuffer(data, dtype=torch.uint8)

    def free(self, storage: int) -> None:
        """Drop a storage that the tape has finished with."""
        self._storages.pop(storage, None)
        self._scratch.pop(storage, None)


def view_into(flat: torch.Tensor, view: TapeView) -> torch.Tensor:
    """Return a view's tensor, given the elements of its whole storage."""
    return flat.as_strided(view.shape, view.strides, view.offset // DTYPES[view.dtype])


def overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy values into a tensor, which may be an expanded one."""
    target = unexpanded(target)
    target.copy_(values[tuple(map(slice, target.shape))])


def _allocate(storage: TapeStorage, device: torch.device) -> torch.Tensor:
    """Return zeroed bytes with the taped alignment.

    Weights that were mapped from a file may not even be aligned to their own elements, which only
    `frombuffer` allows.
    """
    if not storage.skew or not storage.size or device.type != "cpu":
        return torch.zeros(storage.size, dtype=torch.uint8, device=device)
    padded = torch.zeros(storage.skew + storage.size, dtype=torch.uint8).numpy()
    return torch.frombuffer(padded, dtype=torch.uint8, offset=storage.skew)
