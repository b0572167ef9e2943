"""The storages of a tape while it runs. Each lives from its first use to its last."""

import zlib
from collections import defaultdict
from collections.abc import Callable

import torch

from ranktrace._replay.capsule.arguments import unexpanded
from ranktrace._replay.capsule.index import DTYPES, Blob, Index, views_of
from ranktrace._replay.capsule.typed import Malformed
from ranktrace._tracer.format.capsule_file import CapsuleFile


class Lifetimes:
    def __init__(self, index: Index) -> None:
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for number, entry in enumerate(index.entries):
            for view in views_of(entry):
                first.setdefault(storage := index.views[view].storage, number)
                last[storage] = number
        self.ending_at: dict[int, list[int]] = defaultdict(list)  # storages, by entry
        changes = [0] * (len(index.entries) + 1)
        for storage, number in last.items():
            self.ending_at[number].append(storage)
            changes[first[storage]] += index.storages[storage].size
            changes[number + 1] -= index.storages[storage].size
        self.peak = alive = 0  # in bytes
        for change in changes:
            self.peak = max(self.peak, alive := alive + change)


class Memory:
    """The index must have been checked, so that each view lies within its storage."""

    def __init__(
        self, file: CapsuleFile, index: Index, place: Callable[[str], torch.device]
    ) -> None:
        self._file, self._index, self.place = file, index, place
        self._bytes: dict[int, torch.Tensor] = {}
        self._scratch: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)

    def whole(self, storage: int, dtype: str) -> torch.Tensor:
        if storage not in self._bytes:
            device, size, skew = self._index.storages[storage]
            self._bytes[storage] = _zeros(size, skew, self.place(device))
        size = self._index.storages[storage].size
        return self._bytes[storage][: size - size % DTYPES[dtype]].view(getattr(torch, dtype))

    def tensor(self, number: int) -> torch.Tensor:
        storage, dtype, offset, shape, strides = self._index.views[number]
        if number in self._scratch.get(storage, ()):
            return self._scratch[storage][number]
        return self.whole(storage, dtype).as_strided(shape, strides, offset // DTYPES[dtype])

    def write(self, number: int, values: torch.Tensor) -> None:
        overwrite(self.tensor(number), values)

    def keep_scratch(self, number: int, tensor: torch.Tensor) -> None:
        """A workspace has the shape that this machine's kernel wants, and goes back to it."""
        self._scratch[self._index.views[number].storage][number] = tensor

    def load(self, number: int, blob: Blob) -> None:
        view = self._index.views[number].unexpanded()
        if view.size:
            data = self.read(blob, view.size)
            self.write(number, data.view(getattr(torch, view.dtype)).view(view.shape))

    def read(self, blob: Blob, size: int) -> torch.Tensor:
        data = self._file.read("data", blob.start, blob.size)
        if blob.deflated:
            try:
                data = bytearray(zlib.decompressobj().decompress(data, size + 1))
            except zlib.error:
                raise Malformed("some of its data does not inflate") from None
        if len(data) != size or not size:
            raise Malformed("some of its data has the wrong size")
        return torch.frombuffer(data, dtype=torch.uint8)

    def release(self, storage: int) -> None:
        self._bytes.pop(storage, None)
        self._scratch.pop(storage, None)


def _zeros(size: int, skew: int, device: torch.device) -> torch.Tensor:
    """Weights that are mapped from a file may not even be aligned to their own elements."""
    if not skew or not size or device.type != "cpu":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    memory = torch.zeros(skew + size, dtype=torch.uint8).numpy()
    return torch.frombuffer(memory, dtype=torch.uint8, offset=skew)


def overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    target = unexpanded(target)
    target.copy_(values[tuple(map(slice, target.shape))])
