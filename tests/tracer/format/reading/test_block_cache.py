"""The limit on the blocks that all open files keep together."""

import weakref

import numpy as np
import pytest

from ranktrace._tracer.format.reading import block_cache
from ranktrace._tracer.format.reading.block_cache import BlockCache


@pytest.fixture(autouse=True)
def room_for_three(monkeypatch):
    monkeypatch.setattr(block_cache, "_BYTES_OF_ALL_FILES", 300)
    monkeypatch.setattr(block_cache, "_sizes", weakref.WeakKeyDictionary())
    monkeypatch.setattr(block_cache, "_at_most", 0)


def holding(size=100):
    blocks = BlockCache()
    blocks.put("block", np.zeros(size, np.uint8))
    return blocks


def kept(caches):
    return [each.get("block") is not None for each in caches]


def test_the_files_that_were_read_longest_ago_give_way():
    assert kept([holding() for _ in range(5)]) == [False, False, True, True, True]


def test_a_closed_file_takes_no_room():
    first = holding()
    for _ in range(5):
        holding()
    assert kept([first, holding(), holding()]) == [True, True, True]


def test_a_block_beyond_the_limit_is_kept_until_the_next():
    large = holding(1000)
    assert kept([large]) == [True]
    assert kept([large, holding()]) == [False, True]
