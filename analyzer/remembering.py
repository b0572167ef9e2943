"""Facts that several rules need are worked out once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Subject = TypeVar("Subject")
Result = TypeVar("Result")


def remembered(derive: Callable[[Subject], Result]) -> Callable[[Subject], Result]:
    """For a function of a run or a rank. The result lives in that object, and as long."""

    @functools.wraps(derive)
    def recall(subject: Any) -> Result:
        known = vars(subject).setdefault("_remembered", {})
        if derive not in known:
            known[derive] = derive(subject)
        result: Result = known[derive]
        return result

    return recall
