"""For each parameter of a rank: its name, its place in the whole tensor, and who else holds it."""

from typing import Any, NamedTuple

from ranktrace._analyzer.distributed.replicas.sync_points import inferred_replicas
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role


class ParameterPlacement(NamedTuple):
    model: str
    name: str
    layout: dict[str, Any]
    replicas: list[int]  # the ranks that hold the same piece, this one among them
    is_inferred: bool

    @property
    def whole_shape(self) -> list[int]:
        return list(self.layout.get("whole_shape", self.layout["shape"]))

    @property
    def is_shard(self) -> bool:
        return self.whole_shape != self.layout["shape"] or "start" in self.layout


def parameter_placements(run: Run, rank: Rank) -> list[ParameterPlacement]:
    """As first seen. An update's view counts most, since FSDP gathers parameters in between."""
    found: dict[tuple[str, str], ParameterPlacement] = {}
    for role in (Role.WEIGHT, Role.UPDATED_WEIGHT):
        seen = set()
        for event in rank.events:
            for reading in event.readings_of(role) if event.kind != Kind.EXIT or not found else ():
                if (key := (reading.slot, reading.count, event.subject)) not in seen:
                    seen.add(key)
                    model = rank.shared_name(reading.owner)
                    for name, tensor in reading.tensors().items():
                        inferred = _inferred(run, rank, model, name) if not reading.replicas else []
                        holders = list(reading.replicas) or inferred or [rank.number]
                        found[model, name] = ParameterPlacement(
                            model, name, tensor.layout, holders, bool(inferred)
                        )
    return list(found.values())


def _inferred(run: Run, rank: Rank, model: str, name: str) -> list[int]:
    for replicas in inferred_replicas(run).get(model, ()):
        if rank.number in replicas.ranks and name in (replicas.inferred or ()):
            return list(replicas.ranks)
    return []
