"""Has workers read each rank of a run once, and keeps only the rank's index and its summaries.

Afterwards the ranks read their steps on demand. This changes no answer about the run, only how much
of it the main process has to hold in memory.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ranktrace._analyzer.trace.cache import RankSummary
from ranktrace._analyzer.trace.index.rank_index import CROSS_RANK_TABLES, STEP_TABLES, index_of
from ranktrace._analyzer.trace.lazy_steps import StepTable
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

# Rough CPU times, which only decide how many workers are worth starting.
_SECONDS_PER_EVENT = 2e-5
_SECONDS_PER_FINGERPRINT = 1e-6


class _IndexedRank(NamedTuple):
    """What a worker sends back."""

    tables: dict[str, object]  # of the `RankIndex`
    summaries: list[Any]


def index_ranks(
    run: Run,
    executor: Executor,
    summaries: Iterable[RankSummary[Any]] = (),
    *,
    for_comparison: bool = False,
) -> None:
    """Index the steps of every rank that has not been read yet, and compute these summaries.

    With `for_comparison`, also build the tables and summaries by which ranks are compared.
    """
    compares = for_comparison and len(run.ranks) > 1
    table_names = STEP_TABLES + CROSS_RANK_TABLES if compares else STEP_TABLES
    wanted = [summary for summary in summaries if compares or not summary.is_cross_rank]
    ranks = [rank for rank in run.ranks.values() if not rank.is_read]
    results = executor.map(
        partial(_index_on_worker, table_names, wanted),
        [(rank.number, rank.file.tables) for rank in ranks],
        label="reading ranks",
        seconds=sum(_estimated_seconds(rank.file.tables) for rank in ranks),
    )
    for indexed, rank in zip(results, ranks, strict=True):
        index = index_of(rank)
        index.adopt(indexed.tables)
        rank.read_lazily(StepTable(index.steps, index.chunks))
        for summary, value in zip(wanted, indexed.summaries, strict=True):
            summary.store(rank, value)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector while a rank's events are in use, and collect once at the end.

    Those objects all live until then, so the collector would go through them in vain.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)  # they are all still in the youngest generation
        gc.enable()


def _estimated_seconds(tables: Tables) -> float:
    for_events = tables.length("events") * _SECONDS_PER_EVENT
    return for_events + tables.length("fingerprints") * _SECONDS_PER_FINGERPRINT


def _index_on_worker(
    table_names: tuple[str, ...], summaries: Sequence[RankSummary[Any]], item: tuple[int, Tables]
) -> _IndexedRank:
    number, tables = item
    with gc_paused():
        # No variable here holds the rank, so that the collection at the end frees it.
        return _index(Rank(number, TraceFile(tables)), table_names, summaries)


def _index(
    rank: Rank, table_names: tuple[str, ...], summaries: Sequence[RankSummary[Any]]
) -> _IndexedRank:
    tables = index_of(rank).build(table_names)
    return _IndexedRank(tables, [summary(rank) for summary in summaries])
