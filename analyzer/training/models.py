"""The models that a rank holds: their sizes, and the names under which reports show them."""

import math
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role


class ModelSummary(NamedTuple):
    """One line of the list of models in `trace show` and in reports."""

    name: str
    parameters: int  # elements, of the whole model where this rank holds a shard
    tensors: int
    replicas: list[int]  # empty unless a framework declares some
    is_sharded: bool
    variable: str | None  # the program's name for the model, which is only for display


@rank_summary
def model_summaries(rank: Rank) -> list[ModelSummary]:
    """Return a summary of each model, as its first forward pass saw it."""
    summaries: dict[str, ModelSummary] = {}
    for forward in rank.of_kind(Kind.FORWARD):
        owners = {reading.owner for reading in forward.readings_of(Role.WEIGHT)}
        for owner in sorted(owners - summaries.keys()):
            summaries[owner] = _summarise(rank, forward, owner)
    return list(summaries.values())


def _summarise(rank: Rank, forward: ForwardEvent, owner: str) -> ModelSummary:
    shapes = []
    is_sharded = False
    for tensor in forward.tensors(Role.WEIGHT, owner).values():
        if not tensor.layout.get("auxiliary"):
            shapes.append(tensor.whole_shape)
            is_sharded = is_sharded or "whole_shape" in tensor.layout
    replicas: set[int] = set()
    for reading in forward.readings_of(Role.WEIGHT, owner):
        replicas.update(reading.replicas)
    return ModelSummary(
        name=rank.shared_name(owner),
        parameters=sum(map(math.prod, shapes)),
        tensors=len(shapes),
        replicas=sorted(replicas),
        is_sharded=is_sharded,
        variable=model_variables(rank).get(owner),
    )


def model_variables(rank: Rank) -> dict[str, str]:
    """Return the variable that holds each model, by the model's label, where the trace has it."""
    variables = {}
    for model in rank.of_kind(Kind.MODEL):
        variable = model.details.get("variable")
        if isinstance(variable, str):
            variables[model.subject] = variable
    return variables


def model_titles(rank: Rank) -> dict[str, str]:
    """Return titles such as `critic (Sequential#2)` by shared name, if there are several models."""
    if len(rank.of_kind(Kind.MODEL)) < 2:
        return {}
    titles = {}
    for owner, variable in model_variables(rank).items():
        name = rank.shared_name(owner)
        titles[name] = f"{variable} ({name})"
    return titles


def running_statistics(rank: Rank, owner: str) -> set[str]:
    """Return the buffer names of a model's normalisation layers, which are each rank's own."""
    names: set[str] = set()
    for model in rank.of_kind(Kind.MODEL):
        if model.subject == owner:
            names.update(model.details["statistics"])
    return names
