"""A rank as if it had recorded only a few of its steps."""

from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.trace.index.calls import Conduct
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import EventRow, Reading, TraceFile
from ranktrace._tracer.format.vocabulary import Kind


def passage(number: int, conduct: Conduct, rows: range) -> Rank:
    """`rows` are of `events`. Its steps count from 0, and its models have their usual names."""
    return Rank(number, _Passage(conduct, rows))


class _Passage(TraceFile):
    def __init__(self, conduct: Conduct, rows: range) -> None:
        super().__init__(conduct.file.tables)
        self._columns = conduct.columns
        naming = conduct.seqs[conduct.places(Kind.MODEL, Kind.DDP_WRAP)].tolist()
        spans = [rows, *(range(seq, seq + 1) for seq in naming if seq not in rows)]
        self._rows, self._spans = rows, sorted(spans, key=lambda span: span.start)

    def records(self, rows: range | None = None) -> Iterator[EventRow]:
        for span in self._spans:
            yield from super().records(span)

    def readings(self, rows: range | None = None) -> Iterator[Reading]:
        for start, block in self._columns.blocks("readings") if self._rows else ():
            events = block["event"]
            found = np.flatnonzero((self._rows.start <= events) & (events < self._rows.stop))
            if len(found):
                yield from super().readings(range(start + found[0], start + found[-1] + 1))
