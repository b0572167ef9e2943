"""The blocks of rows that were read last, within a limit for each file and one for the process."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

_BLOCKS_OF_A_FILE = 16
_BYTES_OF_ALL_FILES = 128 << 20


class BlockCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    def __reduce__(self) -> tuple[object, ...]:
        return BlockCache, ()

    def get(self, key: Hashable) -> np.ndarray | None:
        try:
            self._blocks.move_to_end(key)
            return self._blocks[key]
        except KeyError:
            return None

    def put(self, key: Hashable, block: np.ndarray) -> None:
        global _at_most
        with _lock:
            self._blocks[key] = block
            if len(self._blocks) > _BLOCKS_OF_A_FILE:
                self._blocks.popitem(last=False)
            _at_most -= _sizes.pop(self, 0)
            _sizes[self] = sum(each.nbytes for each in list(self._blocks.values()))
            _at_most += _sizes[self]
            if _at_most > _BYTES_OF_ALL_FILES:
                _at_most = _make_room()


def _make_room() -> int:
    """Empties the caches that were read longest ago, and returns the bytes that are left."""
    held = sum(_sizes.values())
    for cache in list(_sizes)[:-1]:
        if held <= _BYTES_OF_ALL_FILES:
            break
        held -= _sizes.pop(cache)
        cache._blocks.clear()
    return held


_lock = threading.Lock()
# In the order of their last reads.
_sizes: "weakref.WeakKeyDictionary[BlockCache, int]" = weakref.WeakKeyDictionary()
_at_most = 0  # their sum, and that of caches collected since it was last added up
