"""Remembers the generators' states from which the coming batches were drawn.

A replay that leaves out forward passes also leaves out their draws, and would shuffle differently.
A snapshot therefore holds the states at the start of the latest passes over each loader, and
after the latest forward passes that were followed by someone else's draws.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import forward_key
from ranktrace._tracer.runtime.determinism.rng import GeneratorStates, generator_states

_MOST_FORWARDS, _MOST_PASS_POINTS, _MOST_STREAMS = 4, 4, 8

Mark = tuple[str, dict[str, Any]]  # a place in the program, and the states there


@dataclass(frozen=True)
class MarkedPass:
    stream: str
    number: int  # among the passes of that stream
    generators: Sequence[torch.Generator]  # the loader's own


class RngMarks:
    def __init__(self) -> None:
        self._numbers: Counter[str] = Counter()
        self._passes: dict[str, deque[Mark]] = {}
        self._forwards: deque[Mark] = deque(maxlen=_MOST_FORWARDS)
        self._last: tuple[Mark, dict[str, int]] | None = None  # of the last forward that drew
        self._step = self._index = 0

    def all(self) -> dict[str, dict[str, Any]]:
        passes = (mark for marks in self._passes.values() for mark in marks)
        return dict([*passes, *self._forwards, *(self._last[:1] if self._last else ())])

    def name_forward(self, step: int) -> str:
        """Call it once for each outermost forward pass."""
        self._step, self._index = step, self._index + 1 if step == self._step else 1
        return forward_key(step, self._index)

    def after_forward(self, step: int, before: dict[str, int], after: GeneratorStates) -> None:
        """`before` holds the generators' hashes."""
        place = self.name_forward(step)
        if before != after.hashes:
            if self._last and self._last[1] != before:
                self._forwards.append(self._last[0])
            self._last = (place, after.states), after.hashes

    def begin_pass(
        self, stream: str, generators: Sequence[torch.Generator], iterator: object, sampler: object
    ) -> MarkedPass:
        current = MarkedPass(stream, self._numbers[stream], generators)
        self._numbers[stream] += 1
        current = self.redirect_pass(current, iterator, sampler)
        self.visit(current, "start")
        return current

    def redirect_pass(self, current: MarkedPass, _iterator: object, _sampler: object) -> MarkedPass:
        """A replay may turn it into another pass."""
        return current

    def visit(self, current: MarkedPass, point: str) -> None:
        states = generator_states() | {"own": [each.get_state() for each in current.generators]}
        marks = self._passes.pop(current.stream, deque(maxlen=_MOST_PASS_POINTS))
        marks.append((pass_place(current, point), states))
        self._passes[current.stream] = marks
        if len(self._passes) > _MOST_STREAMS:
            del self._passes[next(iter(self._passes))]


def pass_place(current: MarkedPass, point: str) -> str:
    return f"{current.stream} {current.number} {point}"
