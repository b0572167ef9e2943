"""Makes a `Rank` of a stretch of a trace file, as if nothing else had been recorded.

Workers use it to look at a few steps of a rank without loading all of its events.
"""

from collections.abc import Iterator

import numpy as np

from ranktrace._analyzer.trace.index.calls import CallTable
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import EventRow, Reading, TraceFile
from ranktrace._tracer.format.vocabulary import Kind


def partial_rank(number: int, calls: CallTable, rows: range) -> Rank:
    """Return a rank with only these rows of the table `events`.

    Its steps count from 0. Its models have the same shared names as in the whole rank.
    """
    return Rank(number, _PartialFile(calls, rows))


class _PartialFile(TraceFile):
    """Gives the rows of one stretch, and the events from which models get their names."""

    def __init__(self, calls: CallTable, rows: range) -> None:
        super().__init__(calls.reader.tables)
        self._column_reader = calls.reader
        self._stretch = rows
        naming_seqs = calls.seqs[calls.places(Kind.MODEL, Kind.DDP_WRAP)].tolist()
        spans = [rows] + [range(seq, seq + 1) for seq in naming_seqs if seq not in rows]
        self._spans = sorted(spans, key=lambda span: span.start)

    def records(self, rows: range | None = None) -> Iterator[EventRow]:
        for span in self._spans:
            yield from super().records(span)

    def readings(self, rows: range | None = None) -> Iterator[Reading]:
        if not self._stretch:
            return
        for start, block in self._column_reader.blocks("readings"):
            seqs = block["event"]
            found = np.flatnonzero((self._stretch.start <= seqs) & (seqs < self._stretch.stop))
            if len(found):
                yield from super().readings(range(start + found[0], start + found[-1] + 1))
