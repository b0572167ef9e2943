"""Follows one tensor through a run, for `trace show --tensor`.

It finds each time that the recorder fingerprinted the tensor, and how far its replicas were apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.distributed.replicas.drift import final_sync_points
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.tensor_names import (
    full_tensor_name,
    matches_tensor_name,
    suggest_tensor_name,
)
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor import RecordedTensor


class TensorHistoryEntry(NamedTuple):
    """One fingerprint of the tensor."""

    rank: int
    event: Event
    role: str
    model: str
    name: str  # as `full_tensor_name` gives it
    tensor: RecordedTensor


def tensor_history(
    ranks: Sequence[Rank], wanted: str, step: int | None = None
) -> list[TensorHistoryEntry]:
    """Return the fingerprints of the tensors that `wanted` names, by rank and then by time.

    With `step`, look only in that step. Raise `TraceError` if there are none.
    """
    history: list[TensorHistoryEntry] = []
    for rank in ranks:
        entries = []
        for event in _events(rank, step):
            entries += _entries_in(rank, event, wanted)
        history += sorted(entries, key=lambda entry: entry.event.position(entry.role))
    if not history:
        where = "" if step is None else f" in step {step}"
        advice = suggest_tensor_name(wanted, _all_tensor_names(ranks, step))
        raise TraceError(f"no tensor named '{wanted}' was read{where}; {advice}")
    return history


def replica_distances(run: Run, entry: TensorHistoryEntry, of_weights: bool) -> dict[int, float]:
    """Return, by step, the last distance between the replicas of `entry`'s parameter.

    `of_weights` chooses between the parameter's value and its gradient.
    """
    distances = {}
    for point in final_sync_points(run):
        replicas = point.replicas
        if replicas.model != entry.model or entry.rank not in point.by_rank:
            continue
        if point.is_of_weights != of_weights:
            continue
        reading = point.by_rank[entry.rank].reading
        was_read = (reading.owner, entry.name) in reading.column("hash")
        is_replicated = replicas.inferred is None or entry.name in replicas.inferred
        if was_read and is_replicated:
            distances[point.step] = point.difference.tensors.get(entry.name, 0.0)
    return distances


def _events(rank: Rank, step: int | None) -> Iterator[Event]:
    steps = rank.steps if step is None else rank.steps[step : step + 1]
    for each in steps:
        yield from each.events


def _entries_in(rank: Rank, event: Event, wanted: str) -> list[TensorHistoryEntry]:
    entries = []
    for reading in event.readings:
        for _, name in reading.column("hash"):
            if matches_tensor_name(wanted, event, reading.role, name):
                entry = TensorHistoryEntry(
                    rank=rank.number,
                    event=event,
                    role=reading.role,
                    model=rank.shared_name(reading.owner),
                    name=full_tensor_name(event, reading.role, name),
                    tensor=reading.tensors()[name],
                )
                entries.append(entry)
    return entries


def _all_tensor_names(ranks: Sequence[Rank], step: int | None) -> set[str]:
    names = set()
    for rank in ranks:
        for event in _events(rank, step):
            for reading in event.readings:
                for _, name in reading.column("hash"):
                    names.add(full_tensor_name(event, reading.role, name))
    return names
