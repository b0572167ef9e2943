"""Caches the blocks of rows that were read last, within a limit for each file and one for all.

The second limit keeps memory flat when a command opens thousands of ranks.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

_MOST_BLOCKS_PER_FILE = 16
_MOST_BYTES_FOR_ALL_FILES = 128 << 20


class CacheBudget:
    """A limit that several caches share. The caches that were filled longest ago give way."""

    def __init__(self, most_bytes: int) -> None:
        self.lock = threading.Lock()
        self._most_bytes = most_bytes
        # In the order in which they last got a block.
        self._sizes: weakref.WeakKeyDictionary[BlockCache, int] = weakref.WeakKeyDictionary()
        # The sum of those sizes, plus those of caches that were collected since it was added up.
        self._total_at_most = 0

    def update(self, cache: "BlockCache", size: int) -> None:
        """Note a cache's new size, and empty others if need be. The caller holds the lock."""
        self._total_at_most += size - self._sizes.pop(cache, 0)
        self._sizes[cache] = size
        if self._total_at_most <= self._most_bytes:
            return
        total = sum(self._sizes.values())
        for other in list(self._sizes)[:-1]:
            if total <= self._most_bytes:
                break
            total -= self._sizes.pop(other)
            other.clear()
        self._total_at_most = total


_PROCESS_BUDGET = CacheBudget(_MOST_BYTES_FOR_ALL_FILES)


class BlockCache:
    """The most recently used blocks of one trace. A pickled copy is empty."""

    def __init__(self, budget: CacheBudget = _PROCESS_BUDGET) -> None:
        self._budget = budget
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
        with self._budget.lock:
            self._blocks[key] = block
            if len(self._blocks) > _MOST_BLOCKS_PER_FILE:
                self._blocks.popitem(last=False)
            blocks = list(self._blocks.values())  # `get` reorders them without the lock
            self._budget.update(self, sum(each.nbytes for each in blocks))

    def clear(self) -> None:
        self._blocks.clear()
