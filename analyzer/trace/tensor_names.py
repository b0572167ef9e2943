"""One tensor through a run: each time that it was read, and how far its replicas were apart."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.distributed.replicas.drift import final_sync_points
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Their tensors are only numbered, so they go by the module's path or the logged name.
_NAMED_BY_SUBJECT = (Kind.MODULE, Kind.MODULE_BACKWARD, Kind.LOG)
_NAMED_BY_ROLE = (Role.LOSS, Role.LOSS_SCALE, Role.BATCH, Role.INPUT, Role.OUTPUT)


class TensorHistoryEntry(NamedTuple):
    rank: int
    event: Event
    role: str
    model: str
    name: str  # as `full_name` gives it
    tensor: RecordedTensor


def full_tensor_name(event: Event, role: str, name: str) -> str:
    """`encoder.0.weight`, or `encoder.0:0` and `batch:1` where tensors have only a position."""
    if event.kind in _NAMED_BY_SUBJECT and event.kind != Kind.LOG:
        return f"{event.subject}:{name}"
    return f"{role}:{name}" if role in _NAMED_BY_ROLE else name


def matches_tensor_name(wanted: str, event: Event, role: str, name: str) -> bool:
    """A module's path, a logged name or a role such as `batch` means all its tensors."""
    return (
        wanted == full_tensor_name(event, role, name)
        or (event.kind in _NAMED_BY_SUBJECT and wanted == event.subject)
        or (role in _NAMED_BY_ROLE and wanted == role)
    )


def tensor_history(
    ranks: Sequence[Rank], wanted: str, step: int | None = None
) -> list[TensorHistoryEntry]:
    """By rank, then in order of time."""
    found: list[TensorHistoryEntry] = []
    others = set()
    for rank in ranks:
        steps = rank.steps if step is None else rank.steps[step : step + 1]
        of_rank = []
        for event in (event for each in steps for event in each.events):
            for reading in event.readings:
                model, role = rank.shared_name(reading.owner), reading.role
                for _, name in reading.column("hash"):
                    if matches_tensor_name(wanted, event, role, name):
                        tensor, label = reading.tensors()[name], full_tensor_name(event, role, name)
                        of_rank.append(
                            TensorHistoryEntry(rank.number, event, role, model, label, tensor)
                        )
                    elif not found and not of_rank:
                        others.add(full_tensor_name(event, role, name))
        found += sorted(of_rank, key=lambda each: each.event.position(each.role))
    if not found:
        where = "" if step is None else f" in step {step}"
        raise TraceError(
            f"no tensor named '{wanted}' was read{where}; {suggest_tensor_name(wanted, others)}"
        )
    return found


def suggest_tensor_name(wanted: str, names: set[str]) -> str:
    parts = sorted(name for name in names if wanted and wanted in name)
    nearest = parts[:1] or difflib.get_close_matches(wanted, sorted(names), n=1)
    return f"did you mean {nearest[0]}?" if nearest else "`trace show --parameters` lists some"


def replica_distances(run: Run, first: TensorHistoryEntry, of_weights: bool) -> dict[int, float]:
    """By step, the last distance between this rank's replicas of a parameter."""
    distances = {}
    for point in final_sync_points(run):
        replicas = point.replicas
        is_ours = replicas.model == first.model and first.rank in point.by_rank
        if is_ours and point.is_of_weights == of_weights:
            reading = point.by_rank[first.rank].reading
            was_read = (reading.owner, first.name) in reading.column("hash")
            if was_read and (replicas.inferred is None or first.name in replicas.inferred):
                distances[point.step] = point.difference.tensors.get(first.name, 0.0)
    return distances
