"""Judges each op by how many times it enlarges the error of its inputs, and ranks the lines."""

import math
from typing import NamedTuple

from ranktrace._replay.capsule.result import Call, Loss
from ranktrace._replay.capsule.run.rounding_error import Error

_MOST_LINES = 10
_LISTED, _SEVERAL_TIMES, _MANY_TIMES = 10, 30, 1000
_HARMED, _RUINED = 1e-3, 0.25


class Jump(NamedTuple):
    call: Call
    dtype: str
    before: float
    after: float


class Operand(NamedTuple):
    error: Error
    hidden: Jump | None = None  # where its small elements were spoilt, which its norm hides


class Ranking:
    def __init__(self) -> None:
        self._worst: dict[tuple[str, int], Loss] = {}

    def judge(
        self, call: Call, dtype: str, rounding: float, inputs: list[Operand], error: Error
    ) -> Jump | None:
        """Return what is hidden in the output.

        `1 - sigmoid(x)` spoils only its small elements, as a saturated GELU does without harm.
        So it is blamed once a later op, such as `log`, makes those elements count.
        """
        if error.is_noise:
            return None
        before = max([rounding, *(each.error.at_most for each in inputs)])
        self._add(Jump(call, dtype, before, error.at_least))
        carriers = (each for each in inputs if each.hidden)
        carrier, hidden = max(
            carriers, key=lambda each: each.error.by_element, default=(error, None)
        )
        apparent = max([rounding, *(each.error.at_least for each in inputs)])
        if hidden and apparent < error.at_least / _SEVERAL_TIMES < carrier.by_element:
            self._add(hidden._replace(after=min(hidden.after, error.at_least)))
        if error.widespread >= _SEVERAL_TIMES * before:
            return Jump(call, dtype, before, error.widespread)
        return hidden if hidden and error.by_element * _SEVERAL_TIMES >= hidden.after else None

    def lines(self) -> list[Loss]:
        return sorted(self._worst.values(), key=_gravity, reverse=True)[:_MOST_LINES]

    def _add(self, jump: Jump) -> None:
        call, dtype, before, after = jump
        if (times := after / before) < _LISTED or not call.site.stack:
            return
        # A 16-bit float has no three digits to lose.
        flagged = (times >= _MANY_TIMES and after >= _HARMED) or (
            times >= _SEVERAL_TIMES and after >= _RUINED
        )
        loss, line = (
            Loss(call, dtype, before, after, math.log10(times), flagged),
            call.site.stack[0],
        )
        self._worst[line[:2]] = max(self._worst.get(line[:2], loss), loss, key=_gravity)


def _gravity(loss: Loss) -> tuple[bool, float]:
    return loss.flagged, loss.digits
