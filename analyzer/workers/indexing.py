"""Reads each rank once, on any worker, and keeps only its outline and its summaries."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ranktrace._analyzer.trace.cache import RankSummary, SummaryName
from ranktrace._analyzer.trace.lazy_steps import StepTable
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables

_SECONDS_PER_ROW = {"events": 2e-5, "fingerprints": 1e-6}


def index_ranks(run: Run, executor: Executor, summaries: Iterable[RankSummary[Any]] = ()) -> None:
    """It changes no answer about the run, only how much must be read to give it."""
    wanted = [each for each in summaries if len(run.ranks) > 1 or not each.is_for_comparison]
    ranks = [rank for rank in run.ranks.values() if not rank.is_read]
    work = partial(_summarise, [summary.name for summary in wanted])
    items = [(rank.number, rank.file.tables) for rank in ranks]
    seconds = sum(t.length(name) * s for _, t in items for name, s in _SECONDS_PER_ROW.items())
    results = executor.map(work, items, label="reading ranks", seconds=seconds)
    for (outline, values), rank in zip(results, ranks, strict=True):
        rank.go_by(outline)
        for summary, value in zip(wanted, values, strict=True):
            summary.learn(rank, value)


def _summarise(
    names: Sequence[SummaryName], item: tuple[int, Tables]
) -> tuple[StepTable, list[Any]]:
    with gc_paused():
        return _summaries(Rank(item[0], TraceFile(item[1])), names)


def _summaries(rank: Rank, names: Sequence[SummaryName]) -> tuple[StepTable, list[Any]]:
    return rank.outline(), [RankSummary.named(name)(rank) for name in names]


@contextmanager
def gc_paused() -> Iterator[None]:
    """A rank's objects all live to its end, so the collector would go through them in vain."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)  # they are all still young
        gc.enable()
