"""Reading many traces keeps a bounded amount of rows in memory, and changes no answer."""

import pickle
import tracemalloc

import numpy as np

from ranktrace._tracer.format.maintenance.compact import write_tables
from ranktrace._tracer.format.reading.block_cache import BlockCache, CacheBudget
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.schema import TABLES

MEGABYTE = 1 << 20


def holding(budget, size=100):
    cache = BlockCache(budget)
    cache.put("block", np.zeros(size, np.uint8))
    return cache


def kept(caches):
    return [cache.get("block") is not None for cache in caches]


def test_the_files_that_were_read_longest_ago_give_way():
    budget = CacheBudget(300)
    assert kept([holding(budget) for _ in range(5)]) == [False, False, True, True, True]


def test_a_closed_file_takes_no_room():
    budget = CacheBudget(300)
    first = holding(budget)
    for _ in range(5):
        holding(budget)
    assert kept([first, holding(budget), holding(budget)]) == [True, True, True]


def test_a_block_beyond_the_limit_is_kept_until_the_next():
    budget = CacheBudget(300)
    large = holding(budget, 1000)
    assert kept([large]) == [True]
    assert kept([large, holding(budget)]) == [False, True]


def test_memory_stays_flat_however_many_traces_are_read(tmp_path):
    heap = np.repeat(np.arange(20, dtype="u1"), MEGABYTE)
    rows = {name: np.empty(0, dtype) for name, dtype in TABLES.items()} | {"heap": heap}
    lengths = {name: len(table) for name, table in rows.items()}
    write_tables(tmp_path / "rank0.h5", lengths, lambda name: [rows[name]])
    traces = [Tables(tmp_path / "rank0.h5") for _ in range(16)]

    tracemalloc.start()
    try:
        for tables in [*traces, traces[0]]:  # by then the first has given up its blocks
            firsts = [tables.rows("heap", n * MEGABYTE, n * MEGABYTE + 1)[0] for n in range(20)]
            assert firsts == list(range(20))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 140 * MEGABYTE  # of the 320 that were read
    assert len(pickle.dumps(traces[0])) < MEGABYTE
