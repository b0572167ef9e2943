"""What the worker tasks of a sampled diff share: how they run, and a rank's behaviour hash."""

import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ranktrace._analyzer.trace.index.calls import CallTable, has_role
from ranktrace._analyzer.trace.index.columns import Columns, stable_hash
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import dropped_from
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import gc_paused
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Role

Item = TypeVar("Item")
Result = TypeVar("Result")

# Rough CPU times for building a `CallTable`, which only decide how many workers to start.
_SECONDS_PER_FILE = 5e-3
_SECONDS_PER_EVENT = 6e-7
# A task that also loads the events of a few steps takes about this many times as long.
COST_WITH_EVENTS = 3


def map_ranks(
    executor: Executor,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    label: str,
    seconds: float,
) -> Generator[Result, None, None]:
    """Like `Executor.map`, for items that contain the `Tables` of ranks.

    Each call gets a copy of its item, also in this process. Otherwise the rows that it reads would
    stay in the caches of the run's own tables.
    """
    return executor.map(partial(_call_on_copy, function), items, label=label, seconds=seconds)


def seconds_to_index(tables: Iterable[Tables]) -> float:
    """Return a rough guess at the CPU time for the `CallTable`s of these ranks."""
    return sum(_SECONDS_PER_FILE + _SECONDS_PER_EVENT * each.length("events") for each in tables)


def behaviour_hash(rank: Rank, calls: CallTable, readings: Columns) -> int:
    """Return a hash that is equal for ranks of which a diff says the same, apart from values.

    It covers the calls, which backward passes accumulate gradients, and how the rank was recorded
    and ended. `readings` must include those of gradients and of carried gradients.
    """
    made = readings["rollup"][has_role(readings, Role.GRADIENT)]
    carried = np.flatnonzero(has_role(readings, Role.CARRIED_GRADIENT))
    accumulating_places = readings["place"][carried][np.isin(readings["rollup"][carried], made)]

    launch = rank.launch
    settings = rank.settings
    return stable_hash(
        calls.pattern,
        accumulating_places,
        (rank.world_size, rank.file.tables.damage),
        dropped_from(rank).get("detail"),
        (settings.level, settings.steps, settings.match),
        launch and (launch.job, launch.cwd, launch.exit_status, launch.interrupted),
    )


def _call_on_copy(function: Callable[[Item], Result], item: Item) -> Result:
    with gc_paused():
        return function(pickle.loads(pickle.dumps(item)))
