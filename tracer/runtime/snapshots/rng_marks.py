"""Remembers the generator states from which the coming batches were drawn.

A replay that leaves out forward passes also leaves out their draws, and would shuffle differently.
A snapshot therefore holds marks: the states at the start of the latest passes over each loader, and
after the latest forward passes that were followed by someone else's draws.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import forward_key
from ranktrace._tracer.runtime.determinism.rng import GeneratorStates, generator_states

# Only the latest marks decide the coming batches, and each one makes every snapshot larger.
_MAX_FORWARD_MARKS = 4
_MAX_MARKS_PER_LOADER = 4
_MAX_LOADERS = 8

# A key for a point in the program, and the generators' states there.
RngMark = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class MarkedPass:
    """One pass over a loader."""

    stream: str  # the key that loaders of the same data share
    number: int  # among the passes with that key
    generators: Sequence[torch.Generator]  # the loader's own


class RngMarks:
    """The marks of one trace. A replay substitutes a subclass that restores them instead."""

    def __init__(self) -> None:
        self._pass_counts: Counter[str] = Counter()
        self._pass_marks: dict[str, deque[RngMark]] = {}  # the latest used loader comes last
        self._forward_marks: deque[RngMark] = deque(maxlen=_MAX_FORWARD_MARKS)
        # Of the last forward pass that drew.
        self._last_mark: RngMark | None = None
        self._last_hashes: dict[str, int] = {}
        self._step = 0
        self._forwards_in_step = 0

    def all(self) -> dict[str, dict[str, Any]]:
        """Return the states of all marks, by their keys."""
        marks: list[RngMark] = []
        for of_loader in self._pass_marks.values():
            marks += of_loader
        marks += self._forward_marks
        if self._last_mark:
            marks.append(self._last_mark)
        return dict(marks)

    def name_forward(self, step: int) -> str:
        """Return the key of the next outermost forward pass. Call this once for each."""
        if step != self._step:
            self._step = step
            self._forwards_in_step = 0
        self._forwards_in_step += 1
        return forward_key(step, self._forwards_in_step)

    def after_forward(self, step: int, before: dict[str, int], after: GeneratorStates) -> None:
        """Mark the end of a forward pass if it drew. `before` has the hashes at its start."""
        key = self.name_forward(step)
        if before == after.hashes:
            return
        if self._last_mark and self._last_hashes != before:  # someone else drew in between
            self._forward_marks.append(self._last_mark)
        self._last_mark = (key, after.states)
        self._last_hashes = after.hashes

    def begin_pass(
        self, stream: str, generators: Sequence[torch.Generator], iterator: object, sampler: object
    ) -> MarkedPass:
        """Number a new pass over a loader, and mark its start."""
        current = MarkedPass(stream, self._pass_counts[stream], generators)
        self._pass_counts[stream] += 1
        current = self.redirect_pass(current, iterator, sampler)
        self.visit(current, "start")
        return current

    def redirect_pass(self, current: MarkedPass, _iterator: object, _sampler: object) -> MarkedPass:
        """Return the pass unchanged. A replay overrides this to turn it into a later one."""
        return current

    def visit(self, current: MarkedPass, point: str) -> None:
        """Mark a point of a pass: its "start", or the moment before its "first" batch."""
        own_states = [generator.get_state() for generator in current.generators]
        marks = self._pass_marks.pop(current.stream, deque(maxlen=_MAX_MARKS_PER_LOADER))
        marks.append((pass_place(current, point), generator_states() | {"own": own_states}))
        self._pass_marks[current.stream] = marks
        if len(self._pass_marks) > _MAX_LOADERS:
            least_recent = next(iter(self._pass_marks))
            del self._pass_marks[least_recent]


def pass_place(current: MarkedPass, point: str) -> str:
    """Return the key of the mark at one point of a pass."""
    return f"{current.stream} {current.number} {point}"
