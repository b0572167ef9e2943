"""`RankIndex`: the tables that stand for a rank when ranks are compared.

Event objects of all ranks do not fit in memory. So replica agreement, sums, the matching of
collectives and a large diff's choice of ranks run on these tables, and events are built only for
the steps that look wrong. `workers/indexing.py` has workers build the tables.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.index.calls import CallTable
from ranktrace._analyzer.trace.index.collectives import CollectiveTable, collective_table
from ranktrace._analyzer.trace.index.columns import ColumnReader
from ranktrace._analyzer.trace.index.readings import ReadingTable, reading_table
from ranktrace._analyzer.trace.index.signatures import step_signatures
from ranktrace._analyzer.trace.index.steps import StepChunks, step_chunks, step_rows
from ranktrace._analyzer.trace.index.sums import CollectiveSums, collective_sums, gradient_sums
from ranktrace._analyzer.trace.rank import Rank

# Names of tables, for `RankIndex.build`.
STEP_TABLES = ("steps", "chunks")
CROSS_RANK_TABLES = ("readings", "collectives", "collective_sums", "gradient_sums")


class RankIndex:
    """The tables of one rank. Get it with `index_of`.

    Each table is built on first use, unless a worker has supplied it. `calls` and `collectives`
    come from the file's columns alone and are cheap. The others load all of the rank's events.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    @cached_property
    def steps(self) -> np.ndarray:
        """A `STEP_ROW` for each step, with the tail last."""
        return step_rows(self._rank.steps, self._rank.file.tables.length("events"))

    @cached_property
    def chunks(self) -> StepChunks:
        """Which rows of the file to read for each step."""
        return step_chunks(self._rank.steps, self.steps["stop"].tolist())

    @cached_property
    def step_signatures(self) -> np.ndarray:
        """A hash for each step, which steps share if they differ only in their numbers' values."""
        return step_signatures(self._rank.file, self._columns, self.steps["stop"])

    @cached_property
    def readings(self) -> ReadingTable:
        """The readings of weights and gradients that replicas must agree on."""
        return reading_table(self._rank)

    @cached_property
    def collectives(self) -> CollectiveTable:
        """The rank's collective calls, in the order of `rank.of_kind(Kind.COLLECTIVE)`."""
        return collective_table(self._rank.file, self._columns)

    @cached_property
    def collective_sums(self) -> CollectiveSums:
        """What the collectives sent and received."""
        return collective_sums(self._rank)

    @cached_property
    def gradient_sums(self) -> np.ndarray:
        """For each applied gradient in `readings`, the local gradients and DDP's mean of them."""
        return gradient_sums(self._rank)

    @cached_property
    def calls(self) -> CallTable:
        """The calls that decide the rank's steps and how it ended."""
        return CallTable(self._columns, self.collectives)

    def calls_with(self, kinds: frozenset[str]) -> CallTable:
        """Return a table like `calls` that also has the calls of these kinds."""
        return CallTable(self._columns, self.collectives, kinds)

    def steps_of(self, seqs: np.ndarray) -> np.ndarray:
        """Return the step of each of these events."""
        return self.steps["stop"][:-1].searchsorted(seqs, side="right")

    def build(self, names: tuple[str, ...]) -> dict[str, object]:
        """Return the tables with these names, for a worker to send to `adopt`."""
        return {name: getattr(self, name) for name in names}

    def adopt(self, tables: Mapping[str, object]) -> None:
        """Take over the tables that a worker has built."""
        vars(self).update(tables)

    @cached_property
    def _columns(self) -> ColumnReader:
        return ColumnReader(self._rank.file.tables)


@cached
def index_of(rank: Rank) -> RankIndex:
    """Return the index of a rank."""
    return RankIndex(rank)
