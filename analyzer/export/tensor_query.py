"""Finds a whole tensor by the name and step that a user gives to `Run.tensor`, and loads it.

Shards are put together. If there is no such tensor, the error says what was kept instead.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ranktrace._analyzer.trace.kept_tensors import KeptTensor, kept_tensors_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.tensor_names import matches_tensor_name, suggest_tensor_name
from ranktrace._analyzer.training.models import model_variables
from ranktrace._analyzer.words import counted, some_of, span_of
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor import shard_view

_MOST_STEP_RANGES = 8  # in a message


@dataclass(frozen=True)
class TensorQuery:
    """Which tensor the user means."""

    name: str
    step: int
    role: str | None = None  # None: the first that the tensor has in the step
    model: str | None = None  # its label, or the program's variable for it
    index: int = 0  # among those in the step, as with micro-batches


def load_tensor(run: Run, query: TensorQuery, rank: int | None = None) -> np.ndarray:
    """Return one rank's own piece of a tensor, or without `rank` the whole tensor.

    The whole tensor is the lowest rank's copy, or all ranks' shards put together.
    """
    run.require_step(query.step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    first = _first_piece(ranks, query)
    layout = first.entry["layout"]
    is_shard = layout.get("whole_shape", layout["shape"]) != layout["shape"]
    if rank is not None or not is_shard:
        return first.load(run.ranks[first.rank])
    same_role = replace(query, role=first.role)
    pieces = [first]
    for other in ranks:
        if other.number > first.rank:
            matches = _matches(other, same_role)
            if matches:
                pieces.append(_choose(matches, same_role))
    return _assemble(run, pieces)


def _first_piece(ranks: Sequence[Rank], query: TensorQuery) -> KeptTensor:
    for rank in ranks:
        if matches := _matches(rank, query):
            return _choose(matches, query)
    damage_messages: set[str] = set()
    for rank in ranks:
        damage_messages |= rank.damaged_tensors
    if damage_messages:
        raise TraceError(sorted(damage_messages)[0])
    raise TraceError(_why_not_found(ranks, query))


def _with_the_name(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    """Return a rank's tensors with the query's name and model, of any step and role."""
    variables = model_variables(rank)
    found = []
    for kept in kept_tensors_of(rank):
        is_of_the_model = query.model in (None, kept.model, variables.get(kept.entry["owner"]))
        has_the_name = matches_tensor_name(query.name, kept.event, kept.role, kept.entry["name"])
        if has_the_name and is_of_the_model:
            found.append(kept)
    return found


def _matches(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    in_the_step = [kept for kept in _with_the_name(rank, query) if kept.event.step == query.step]
    if not in_the_step:
        return []
    role = query.role or in_the_step[0].role
    return [kept for kept in in_the_step if kept.role == role]


def _choose(matches: Sequence[KeptTensor], query: TensorQuery) -> KeptTensor:
    models = _distinct(kept.model for kept in matches)
    if len(models) > 1:
        raise TraceError(f"{some_of(models)} each have a {query.name}; choose with model=")
    names = _distinct(kept.name for kept in matches)
    if len(names) > 1:
        raise TraceError(f"{query.name} means {some_of(names)}; name one of them")
    if not -len(matches) <= query.index < len(matches):
        times = counted(len(matches), "time")
        raise TraceError(f"{query.name} was kept {times} in step {query.step}")
    return matches[query.index]


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _why_not_found(ranks: Sequence[Rank], query: TensorQuery) -> str:
    named: list[KeptTensor] = []
    all_names: set[str] = set()
    for rank in ranks:
        named += _with_the_name(rank, query)
        all_names.update(kept.name for kept in kept_tensors_of(rank))
    roles = sorted({kept.role for kept in named if kept.event.step == query.step})
    if roles:
        return f"{query.name} was not kept as {query.role}, but as {some_of(roles, len(roles))}"
    if named:
        steps = span_of({kept.event.step for kept in named}, "step", _MOST_STEP_RANGES)
        return f"{query.name} was kept in {steps}, and not in {query.step}"
    if all_names:
        owner = f" of {query.model}" if query.model else ""
        suggestion = suggest_tensor_name(query.name, all_names)
        return f"no tensor '{query.name}'{owner} was kept whole; {suggestion}"
    return "no tensor was kept whole; record with --keep, as in --keep weights,grads"


def _assemble(run: Run, pieces: Sequence[KeptTensor]) -> np.ndarray:
    incomplete = TraceError(
        f"the pieces of {pieces[0].name} do not make it whole; choose with rank="
    )
    shape = pieces[0].entry["layout"]["whole_shape"]
    # Before any memory is taken for a shape that a crafted file may claim.
    if sum(math.prod(piece.entry["layout"]["shape"]) for piece in pieces) < math.prod(shape):
        raise incomplete
    whole = np.empty(shape, pieces[0].load(run.ranks[pieces[0].rank]).dtype)
    is_filled = np.zeros(shape, bool)
    for piece in pieces:
        layout = piece.entry["layout"]
        values = piece.load(run.ranks[piece.rank])
        place = shard_view(whole, layout)
        filled_place = shard_view(is_filled, layout)
        if place is not None and filled_place is not None:
            place[...] = values
            filled_place[...] = True
    if not is_filled.all():
        raise incomplete
    return whole
