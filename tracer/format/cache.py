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
        with _lock:
            self._blocks[key] = block
            if len(self._blocks) > _BLOCKS_OF_A_FILE:
                self._blocks.popitem(last=False)
            _sizes.pop(self, None)
            _sizes[self] = sum(each.nbytes for each in list(self._blocks.values()))
            excess = sum(_sizes.values()) - _BYTES_OF_ALL_FILES
            for cache in list(_sizes)[:-1] if excess > 0 else ():
                excess -= _sizes.pop(cache)
                cache._blocks.clear()
                if excess <= 0:
                    break


_lock = threading.Lock()
# In the order of their last reads.
_sizes: "weakref.WeakKeyDictionary[BlockCache, int]" = weakref.WeakKeyDictionary()
