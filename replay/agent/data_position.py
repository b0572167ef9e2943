"""Makes the DataLoaders give the recorded batches, although the steps before are left out.

Skipped forward passes skip their random draws too, so a loader would shuffle differently. A
snapshot therefore holds the generators' states at a few marked places of the program (`RngMarks`),
and this file sets them when the replay comes by those places. For a splice, it also fast-forwards
each loader to its position at the snapshot.
"""

import functools
from dataclasses import replace
from typing import Any

from ranktrace._replay.agent.snapshot import (
    SnapshotReader,
    set_generator_state,
    set_global_generators,
)
from ranktrace._replay.mailbox import LoaderPosition
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.snapshots.rng_marks import MarkedPass, RngMarks, pass_place
from ranktrace._tracer.torch_private.training import LOADER_ITERATOR, NEXT_INDEX, skip_indices


class DataPosition(RngMarks):
    """Replaces the recorder's `RngMarks`, and so is told of each pass over a loader."""

    def __init__(
        self, marks: RngMarks, snapshot: SnapshotReader, positions: dict[str, LoaderPosition]
    ) -> None:
        vars(self).update(vars(marks))
        self.is_active = True  # until the snapshot is restored
        self._snapshot = snapshot
        self._positions = positions  # by loader; empty for dry steps
        self._marked_states = dict(snapshot.index.get("marks", {}).get("dict", ()))
        self._batches_to_skip: IdentityMap[object, int] = IdentityMap()  # by loader iterator
        if positions:
            self._patch_loaders_to_skip()

    def restore_generators(self, place: str) -> list[Any]:
        """Set the global generators as they were at a place, if the snapshot has marked it.

        Return the states that a loader's own generators had there.
        """
        if not self.is_active or place not in self._marked_states:
            return []
        states = self._snapshot.decode(self._marked_states[place])
        set_global_generators(states)
        return list(states.get("own", ()))

    def redirect_pass(self, current: MarkedPass, iterator: object, sampler: object) -> MarkedPass:
        """In a splice, turn an early pass over a loader into the one that the snapshot is in."""
        position = self._positions.get(current.stream)
        if position is None or current.number < position.at:
            return current
        offset = current.number - position.at
        if offset == 0:
            self._batches_to_skip[iterator] = position.skip
        if offset < len(position.epochs) and position.epochs[offset] is not None:
            vars(sampler)["epoch"] = position.epochs[offset]
        return replace(current, number=position.first + offset)

    def visit(self, current: MarkedPass, point: str) -> None:
        """Restore the generators at a marked point of a pass, such as its start."""
        states = self.restore_generators(pass_place(current, point))
        for generator, state in zip(current.generators, states, strict=False):
            set_generator_state(generator, state)
        super().visit(current, point)

    def _patch_loaders_to_skip(self) -> None:
        """Skip indices, and not batches, so that the skipped samples are never loaded."""
        original = getattr(LOADER_ITERATOR, NEXT_INDEX)

        @functools.wraps(original)
        def next_index(iterator: object) -> Any:
            if count := self._batches_to_skip.get(iterator):
                self._batches_to_skip[iterator] = 0
                skip_indices(iterator, count)
            return original(iterator)

        setattr(LOADER_ITERATOR, NEXT_INDEX, next_index)
