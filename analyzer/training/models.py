"""The models that a rank holds."""

from math import prod
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role


class ModelSummary(NamedTuple):
    name: str
    parameters: int  # elements, of the whole model where this rank holds a shard
    tensors: int
    replicas: list[int]  # empty unless a framework declares some
    is_sharded: bool
    variable: str | None  # the program's name for it, which is only for display


@rank_summary
def model_summaries(rank: Rank) -> list[ModelSummary]:
    found: dict[str, ModelSummary] = {}
    for event in rank.of_kind(Kind.FORWARD):
        for owner in sorted({r.owner for r in event.readings_of(Role.WEIGHT)} - found.keys()):
            layouts = [tensor.layout for tensor in event.tensors(Role.WEIGHT, owner).values()]
            found[owner] = ModelSummary(
                rank.shared_name(owner),
                sum(prod(layout.get("whole_shape", layout["shape"])) for layout in layouts),
                len(layouts),
                sorted(
                    {each for r in event.readings_of(Role.WEIGHT, owner) for each in r.replicas}
                ),
                any("whole_shape" in layout for layout in layouts),
                model_variables(rank).get(owner),
            )
    return list(found.values())


def model_variables(rank: Rank) -> dict[str, str]:
    """The variable that holds each model, by its label. A trace may have none."""
    found = {}
    for model in rank.of_kind(Kind.MODEL):
        if isinstance(variable := model.details.get("variable"), str):
            found[model.subject] = variable
    return found


def model_titles(rank: Rank) -> dict[str, str]:
    """Such as `critic (Sequential#2)`, by shared name. An only model needs none."""
    if len(rank.of_kind(Kind.MODEL)) < 2:
        return {}
    shared = {
        rank.shared_name(owner): variable for owner, variable in model_variables(rank).items()
    }
    return {name: f"{variable} ({name})" for name, variable in shared.items()}


def running_statistics(rank: Rank, owner: str) -> set[str]:
    """The buffers of a model's normalisation layers, which are each rank's own."""
    models = (model for model in rank.of_kind(Kind.MODEL) if model.subject == owner)
    return {name for model in models for name in model.details["statistics"]}
