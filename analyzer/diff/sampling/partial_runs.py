"""Makes a `Run` of only some ranks of another, or one in which those stand in for the rest.

A sampled diff compares the first kind. It takes its remarks about the whole run, such as how many
steps each rank finished, from the second.
"""

import copy
from collections.abc import Iterable, Mapping

from ranktrace._analyzer.trace.cache import copy_cache
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.workers.indexing import gc_paused

MIN_EVENTS_OF_LARGE_RUN = 100_000  # a smaller run is read whole in a second or two


def is_large(run: Run) -> bool:
    """Return whether a run is too large to be read whole without need."""
    event_count = sum(rank.file.tables.length("events") for rank in run.ranks.values())
    return event_count >= MIN_EVENTS_OF_LARGE_RUN


def partial_run(run: Run, numbers: Iterable[int]) -> Run:
    """Return a run with only these ranks."""
    return run.with_ranks({number: run.rank(number) for number in numbers})


def with_stand_ins(run: Run, read: Run, representatives: Mapping[int, int]) -> Run:
    """Return a run with all ranks, in which those that `read` lacks borrow another rank's events.

    `representatives` has, for each of those, a rank of `read` that behaved in the same way. A
    stand-in is right about its steps, its gaps and how it ended, but not about any tensor.
    """
    # Both are made before a rank is copied, so that all of its copies share them.
    with gc_paused():
        for rank in read.ranks.values():
            _ = rank.steps
            index_of(rank)

    ranks = dict(read.ranks)
    for number, rank in run.ranks.items():
        if number not in ranks:
            ranks[number] = _stand_in(rank, read.ranks[representatives[number]])
    return run.with_ranks(ranks)


def _stand_in(unread: Rank, representative: Rank) -> Rank:
    stand_in = copy.copy(representative)
    copy_cache(representative, stand_in)
    stand_in.number = unread.number
    stand_in.is_running = unread.is_running
    return stand_in
