"""Keeps the data on its recorded course, while the steps before a snapshot are left out."""

import functools
from collections import deque
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ranktrace._replay.agent.snapshot import Snapshot, set_generators, set_own_generator
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.snapshots.rng_marks import MarkedPass, RngMarks, pass_place
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.torch_private.tensors import LOADER_ITERATOR, NEXT_INDEX, skip_indices


class Steering(RngMarks):
    """For a splice, `passes` turns an early pass into a later one, entered part of the way."""

    def __init__(self, marks: RngMarks, snapshot: Snapshot, passes: dict[str, Any]) -> None:
        vars(self).update(vars(marks))
        self.is_active = True
        self._snapshot, self._courses = snapshot, passes
        self._states = dict(snapshot.index.get("marks", {}).get("dict", ()))
        self._to_skip: IdentityMap[object, int] = IdentityMap()
        if passes:
            self._skip_in_first_passes()

    def force(self, place: str) -> list[Any]:
        """Returns the states of a loader's own generators."""
        if not self.is_active or place not in self._states:
            return []
        states = self._snapshot.decode(self._states[place])
        set_generators(states)
        return list(states.get("own", ()))

    def redirect_pass(self, current: MarkedPass, iterator: object, sampler: object) -> MarkedPass:
        course = self._courses.get(current.stream)
        if course is None or (later := current.number - course["at"]) < 0:
            return current
        if not later:
            self._to_skip[iterator] = course["skip"]
        for epoch in course["epochs"][later:][:1]:
            if epoch is not None:
                vars(sampler)["epoch"] = epoch
        return replace(current, number=course["first"] + later)

    def visit(self, current: MarkedPass, point: str) -> None:
        states = self.force(pass_place(current, point))
        for generator, state in zip(current.generators, states, strict=False):
            set_own_generator(generator, state)
        super().visit(current, point)

    def _skip_in_first_passes(self) -> None:
        plain = getattr(LOADER_ITERATOR, NEXT_INDEX)

        @functools.wraps(plain)
        def next_index(iterator: object) -> Any:
            if count := self._to_skip.get(iterator):
                self._to_skip[iterator] = 0
                skip_indices(iterator, count)
            return plain(iterator)

        setattr(LOADER_ITERATOR, NEXT_INDEX, next_index)


def force_rates(rates: list[list[Any]]) -> None:
    """After a splice, a loop that works out the rate from its own counter would be behind."""
    coming = deque(rates)

    def set_rates(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if coming and not is_wrapper_optimizer(optimizer):
            for group, rate in zip(optimizer.param_groups, coming.popleft(), strict=False):
                if isinstance(rate, float) and isinstance(group.get("lr"), float):
                    group["lr"] = rate

    register_optimizer_step_pre_hook(set_rates)
