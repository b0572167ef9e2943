"""A copy of weights in pinned memory, which their device makes only if a reading is not finite.

The kernel is queued right behind the reading, and so runs before the update. It takes no memory on
the device: it finds the fingerprints in the ring, and its table lies in pinned memory too.
"""

import math
import weakref
from collections.abc import Sequence
from operator import call
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.readable import extent_of
from ranktrace._tracer.fingerprint.ring import Slot
from ranktrace._tracer.runtime.tensors.named import NamedTensor

_WORD_BYTES = 8  # whole words are copied, also where a tensor begins or ends inside one
# Pinned allocations are rounded up to powers of two, so several small ones waste less than a large.
_BLOCK_BYTES = 256 << 20
_OPTIONS = {
    "num_warps": 32,  # the most that one program can have
    "enable_fp_fusion": True,  # Triton warns that its default will change
}


class _Place(NamedTuple):
    """Where the words of one tensor go."""

    block: int
    offset: int
    size: int


class DeviceCopy:
    """The copy for one device. Its pinned memory is never freed, and is used again by `aim_at`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies: list[NamedTensor] = []  # valid once `is_complete`
        self._blocks: list[torch.Tensor] = []
        self._table = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._words = self._table.numpy()
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._addresses: list[int] = []
        self._compiled: Any = None

    @property
    def is_complete(self) -> bool:
        """Whether the device has made the copy. Asking makes no call to the device."""
        return bool(self._words[0])

    def aim_at(self, weights: Sequence[NamedTensor], most_bytes: float) -> bool:
        """Choose what is copied. Return False if that would pin over `most_bytes` more.

        The weights must be dense, and no launch that may copy must be under way.
        """
        tensors = [named.tensor for named in weights]
        block_sizes = [len(block) for block in self._blocks]
        with accelerator.working_on(self.device):
            places = _lay_out([_room_for(tensor) for tensor in tensors], block_sizes)
            new_sizes = block_sizes[len(self._blocks) :]
            if sum(new_sizes) > most_bytes:
                return False
            self._blocks += [accelerator.allocate_pinned(size) for size in new_sizes]
            words = [0, len(tensors)]
            self.copies = []
            for named, place in zip(weights, places, strict=True):
                tensor = named.tensor
                target = self._blocks[place.block][place.offset : place.offset + place.size]
                skew = tensor.data_ptr() % _WORD_BYTES
                words += [tensor.data_ptr() - skew, target.data_ptr(), _words_around(tensor)]
                copy = target[skew:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
                self.copies.append(named._replace(tensor=copy, parameter=None))
            self._set_table(words)
            storages = [tensor.untyped_storage() for tensor in tensors]
        self._storages = [weakref.ref(storage) for storage in storages]
        self._addresses = [storage.data_ptr() for storage in storages]
        return True

    def is_aimed(self) -> bool:
        """Return whether the weights' memory is still where it was. It may be freed or resized."""
        storages: list[Any] = list(map(call, self._storages))
        if not storages or None in storages:
            return False
        return list(map(torch.UntypedStorage.data_ptr, storages)) == self._addresses

    def queue(self, slot: Slot, row_count: int) -> None:
        """Queue the kernel on the current stream, for the fingerprints that begin a slot."""
        self._launch(slot.memory, slot.start, row_count, self._table)

    def _set_table(self, words: list[int]) -> None:
        if len(words) > len(self._table):
            self._table = accelerator.allocate_pinned(_WORD_BYTES * len(words)).view(torch.int64)
            self._words = self._table.numpy()
        self._words[: len(words)] = words

    def _launch(self, *arguments: object) -> None:
        if self._compiled is None:  # the interpreter returns None each time
            from ranktrace._tracer.runtime.black_box.kernel import copy_if_non_finite

            kernel: Any = copy_if_non_finite
            with accelerator.working_on(self.device):
                self._compiled = kernel[1, 1, 1](*arguments, **_OPTIONS)
        else:
            with accelerator.selected(self.device):
                self._compiled[1, 1, 1](*arguments)


def _words_around(tensor: torch.Tensor) -> int:
    size = tensor.data_ptr() % _WORD_BYTES + extent_of(tensor) * tensor.itemsize
    return math.ceil(size / _WORD_BYTES)


def _room_for(tensor: torch.Tensor) -> int:
    """Return an even number of words, in bytes, so that the next copy is aligned for any dtype."""
    words = _words_around(tensor)
    return (words + words % 2) * _WORD_BYTES


def _lay_out(sizes: list[int], block_sizes: list[int]) -> list[_Place]:
    """Put each size into the first block with room, and add to `block_sizes` where none has."""
    used = [0] * len(block_sizes)
    left = sum(sizes)
    places = []
    for size in sizes:
        block = 0
        while block < len(used) and used[block] + size > block_sizes[block]:
            block += 1
        if block == len(used):
            wanted = max(size, min(left, _BLOCK_BYTES))
            block_sizes.append(1 << (wanted - 1).bit_length())
            used.append(0)
        places.append(_Place(block, used[block], size))
        used[block] += size
        left -= size
    return places
