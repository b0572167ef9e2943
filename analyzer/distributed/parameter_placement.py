"""For each parameter of a rank: its name, its place in the whole tensor, and who else holds it.

`trace show --parameters` lists these.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ranktrace._analyzer.distributed.replicas.inference import inferred_replicas
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role


class ParameterPlacement(NamedTuple):
    """One parameter, or this rank's shard of it."""

    model: str
    name: str
    layout: dict[str, Any]
    replicas: list[int]  # the ranks that hold the same piece, this one among them
    is_inferred: bool  # no framework declares the replicas, and they were found by their values

    @property
    def whole_shape(self) -> list[int]:
        """The shape of the unsharded parameter."""
        return list(self.layout.get("whole_shape", self.layout["shape"]))

    @property
    def is_shard(self) -> bool:
        """Whether the rank holds only a part of the parameter, or a flattened slice."""
        return self.whole_shape != self.layout["shape"] or "start" in self.layout


def parameter_placements(run: Run, rank: Rank) -> list[ParameterPlacement]:
    """Return the placement of each of a rank's parameters, in the order of first use."""
    placements: dict[tuple[str, str], ParameterPlacement] = {}
    # An update's view comes last and so counts most, since FSDP gathers parameters in between.
    for role in (Role.WEIGHT, Role.UPDATED_WEIGHT):
        seen = set()
        for event in rank.events:
            if event.kind == Kind.EXIT and placements:
                continue
            for reading in event.readings_of(role):
                view = (reading.slot, reading.count, event.subject)
                if view in seen:
                    continue
                seen.add(view)
                for placement in _placements_in(run, rank, reading):
                    placements[placement.model, placement.name] = placement
    return list(placements.values())


def _placements_in(run: Run, rank: Rank, reading: Reading) -> Iterator[ParameterPlacement]:
    model = rank.shared_name(reading.owner)
    for name, tensor in reading.tensors().items():
        inferred = [] if reading.replicas else _inferred_holders(run, rank, model, name)
        holders = list(reading.replicas) or inferred or [rank.number]
        yield ParameterPlacement(model, name, tensor.layout, holders, is_inferred=bool(inferred))


def _inferred_holders(run: Run, rank: Rank, model: str, name: str) -> list[int]:
    for replicas in inferred_replicas(run).get(model, ()):
        if rank.number in replicas.ranks and name in (replicas.inferred or ()):
            return list(replicas.ranks)
    return []
