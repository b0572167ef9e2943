"""One tensor through a run: each time that it was read, and how far its replicas were apart."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.events import Event
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.replicas.drift import final_moments
from ranktrace._analyzer.run import Run
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reader import Tensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Their tensors are only numbered, so they go by the module's path or the logged name.
_NAMED_BY_SUBJECT = (Kind.MODULE, Kind.MODULE_BACKWARD, Kind.LOG)
_NAMED_BY_ROLE = (Role.LOSS, Role.LOSS_SCALE, Role.BATCH, Role.INPUT, Role.OUTPUT)


class Appearance(NamedTuple):
    rank: int
    event: Event
    role: str
    model: str
    name: str  # as `full_name` gives it
    tensor: Tensor


def full_name(event: Event, role: str, name: str) -> str:
    """`encoder.0.weight`, or `encoder.0:0` and `batch:1` where tensors have only a position."""
    if event.kind in _NAMED_BY_SUBJECT and event.kind != Kind.LOG:
        return f"{event.subject}:{name}"
    return f"{role}:{name}" if role in _NAMED_BY_ROLE else name


def answers_to(wanted: str, event: Event, role: str, name: str) -> bool:
    """A module's path, a logged name or a role such as `batch` means all its tensors."""
    return (
        wanted == full_name(event, role, name)
        or (event.kind in _NAMED_BY_SUBJECT and wanted == event.subject)
        or (role in _NAMED_BY_ROLE and wanted == role)
    )


def history(ranks: Sequence[Rank], wanted: str, step: int | None = None) -> list[Appearance]:
    """By rank, then in order of time."""
    found: list[Appearance] = []
    others = set()
    for rank in ranks:
        steps = rank.steps if step is None else rank.steps[step : step + 1]
        of_rank = []
        for event in (event for each in steps for event in each.events):
            for reading in event.readings:
                model, role = rank.shared_name(reading.owner), reading.role
                for _, name in reading.column("hash"):
                    if answers_to(wanted, event, role, name):
                        tensor, label = reading.tensors()[name], full_name(event, role, name)
                        of_rank.append(Appearance(rank.number, event, role, model, label, tensor))
                    elif not found and not of_rank:
                        others.add(full_name(event, role, name))
        found += sorted(of_rank, key=lambda each: each.event.position(each.role))
    if not found:
        where = "" if step is None else f" in step {step}"
        raise TraceError(f"no tensor named '{wanted}' was read{where}; {hint(wanted, others)}")
    return found


def hint(wanted: str, names: set[str]) -> str:
    parts = sorted(name for name in names if wanted and wanted in name)
    nearest = parts[:1] or difflib.get_close_matches(wanted, sorted(names), n=1)
    return f"did you mean {nearest[0]}?" if nearest else "`trace show --parameters` lists some"


def replica_distances(run: Run, first: Appearance, of_weights: bool) -> dict[int, float]:
    """By step, the last distance between this rank's replicas of a parameter."""
    distances = {}
    for moment in final_moments(run):
        replicas = moment.replicas
        is_ours = replicas.model == first.model and first.rank in moment.sightings
        if is_ours and moment.is_of_weights == of_weights:
            reading = moment.sightings[first.rank].reading
            was_read = (reading.owner, first.name) in reading.column("hash")
            if was_read and (replicas.inferred is None or first.name in replicas.inferred):
                distances[moment.step] = moment.difference.tensors.get(first.name, 0.0)
    return distances
