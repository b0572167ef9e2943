"""Facts that several rules need are worked out once, and those about one rank on any worker."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from ranktrace._analyzer.trace.rank import Rank

SummaryName = tuple[str, str]  # a module, and a function of it
Subject = TypeVar("Subject")
Result = TypeVar("Result")


def cached(derive: Callable[[Subject], Result]) -> Callable[[Subject], Result]:
    """For a function of a run or a rank. The result lives in that object, and as long."""

    @functools.wraps(derive)
    def recall(subject: Any) -> Result:
        known = _known(subject)
        if derive not in known:
            known[derive] = derive(subject)
        result: Result = known[derive]
        return result

    return recall


def set_cached(recall: Callable[[Subject], Result], subject: Subject, result: Result) -> None:
    """Give a `remembered` function its result, where that is known by other means."""
    _known(subject)[inspect.unwrap(recall)] = result


class RankSummary(Generic[Result]):
    """A function of one rank with a small result that can be pickled, so no event is in it.

    A survey works it out beside the rank's other summaries. Without one it is `remembered`.
    """

    all: ClassVar[dict[SummaryName, "RankSummary[Any]"]] = {}

    def __init__(self, derive: Callable[[Rank], Result], *, is_for_comparison: bool) -> None:
        self._derive, self.is_for_comparison = derive, is_for_comparison
        self.name = (derive.__module__, derive.__qualname__)
        self.all[self.name] = self

    def __call__(self, rank: Rank) -> Result:
        if self not in (known := _known(rank)):
            known[self] = self._derive(rank)
        result: Result = known[self]
        return result

    def learn(self, rank: Rank, result: Result) -> None:
        _known(rank)[self] = result

    @classmethod
    def named(cls, name: SummaryName) -> "RankSummary[Any]":
        importlib.import_module(name[0])
        return cls.all[name]


def rank_summary(derive: Callable[[Rank], Result]) -> RankSummary[Result]:
    return RankSummary(derive, is_for_comparison=False)


def cross_rank_summary(derive: Callable[[Rank], Result]) -> RankSummary[Result]:
    """For a summary that a run of one rank has no use for."""
    return RankSummary(derive, is_for_comparison=True)


def _known(subject: object) -> dict[object, Any]:
    known: dict[object, Any] = vars(subject).setdefault("_remembered", {})
    return known
