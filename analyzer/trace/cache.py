"""Decorators that cache what a function computes from a run or a rank.

The result is stored in the run or the rank, and is freed with it.

    @cached              any result; computed in the process that asks for it
    @rank_summary        a small result of one rank; `check` computes it on a worker
    @cross_rank_summary  the same, but workers skip it if the run has only one rank

Use a summary for a function that goes through all steps of a rank. Otherwise the main process has
to read all events of all ranks, which a large run has no memory for.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from ranktrace._analyzer.trace.rank import Rank

Subject = TypeVar("Subject")
Result = TypeVar("Result")

_CACHE_ATTRIBUTE = "_cached_results"


def cached(function: Callable[[Subject], Result]) -> Callable[[Subject], Result]:
    """Make a function of a run or a rank compute its result only once for each of them."""

    @functools.wraps(function)
    def with_cache(subject: Subject) -> Result:
        cache = _cache_of(subject)
        if function not in cache:
            cache[function] = function(subject)
        result: Result = cache[function]
        return result

    return with_cache


def set_cached(function: Callable[[Subject], Result], subject: Subject, result: Result) -> None:
    """Store the result of a `cached` function, where the caller knows it by other means."""
    _cache_of(subject)[inspect.unwrap(function)] = result


def copy_cache(source: object, target: object) -> None:
    """Give a shallow copy of a run or a rank a cache of its own, with the source's results."""
    vars(target)[_CACHE_ATTRIBUTE] = dict(_cache_of(source))


class RankSummary(Generic[Result]):
    """A cached function of one rank, which a worker can compute while it holds the rank's events.

    The result is pickled and kept for every rank, so it must be small and contain no `Event`.
    """

    # By module and name. Importing a module registers its summaries.
    registry: ClassVar[dict[tuple[str, str], "RankSummary[Any]"]] = {}

    def __init__(self, function: Callable[[Rank], Result], *, is_cross_rank: bool) -> None:
        self._function = function
        self.is_cross_rank = is_cross_rank
        self.module = function.__module__
        self.name = function.__qualname__
        self.registry[self.module, self.name] = self

    def __call__(self, rank: Rank) -> Result:
        cache = _cache_of(rank)
        if self not in cache:
            cache[self] = self._function(rank)
        result: Result = cache[self]
        return result

    def store(self, rank: Rank, result: Result) -> None:
        """Store the result that a worker has computed for a rank."""
        _cache_of(rank)[self] = result

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by name, since the function may be a closure."""
        return _find_summary, (self.module, self.name)


def rank_summary(function: Callable[[Rank], Result]) -> RankSummary[Result]:
    """Cache a small result of one rank, and let `check` compute it on a worker."""
    return RankSummary(function, is_cross_rank=False)


def cross_rank_summary(function: Callable[[Rank], Result]) -> RankSummary[Result]:
    """Like `rank_summary`, for a result that only serves to compare several ranks."""
    return RankSummary(function, is_cross_rank=True)


def _find_summary(module: str, name: str) -> RankSummary[Any]:
    importlib.import_module(module)
    return RankSummary.registry[module, name]


def _cache_of(subject: object) -> dict[object, Any]:
    cache: dict[object, Any] = vars(subject).setdefault(_CACHE_ATTRIBUTE, {})
    return cache
