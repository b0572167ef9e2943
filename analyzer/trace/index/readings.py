"""The readings in a rank's index: those of weights and gradients that replicas must agree on.

`distributed/replicas/sync_points.py` lines up these rows across ranks and compares their roll-up
hashes.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

REPLICATED_ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.GRADIENT, Role.APPLIED_GRADIENT)
READING_ROW = np.dtype(
    [
        ("rank", "i4"),
        ("step", "i4"),
        ("seq", "i8"),  # of the reading's event
        ("file_row", "i8"),  # in the file's table `readings`
        ("role", "i1"),  # an index into REPLICATED_ROLES
        ("ordinal", "i4"),  # how many of the rank's earlier rows have that role
        ("model", "i4"),  # an index into `ReadingTable.models`
        ("position", "i8"),  # the sequence number at which the tensors were read
        ("is_exit", "?"),  # whether they were read as the process ended
        ("tensor_count", "u4"),
        ("rollup", "u8"),
        ("names_hash", "u8"),
        ("buffers_hash", "i8"),  # of the buffers that the same event read
    ]
)


class IndexedModel(NamedTuple):
    """A model, or the part of one that has the same declared replicas."""

    owner: str  # this rank's label for the model
    shared_name: str
    replicas: tuple[int, ...]  # empty if no framework declares them


class ReadingTable(NamedTuple):
    """A rank's readings that are compared with those of its replicas."""

    rows: np.ndarray  # a `READING_ROW` for each
    models: list[IndexedModel]  # in order of first appearance


def reading_table(rank: Rank) -> ReadingTable:
    """Build the table of a rank's `replicated_readings`."""
    model_ids: dict[tuple[str, tuple[int, ...]], int] = {}
    role_counts: Counter[int] = Counter()

    def row_of(event: Event, reading: Reading) -> tuple[int, ...]:
        role = REPLICATED_ROLES.index(reading.role)
        ordinal = role_counts[role]
        role_counts[role] += 1
        return (
            rank.number,
            event.step,
            event.seq,
            reading.row,
            role,
            ordinal,
            model_ids.setdefault((reading.owner, reading.replicas), len(model_ids)),
            event.position(reading.role),
            event.kind == Kind.EXIT,
            reading.count,
            reading.rollup,
            reading.digest.contents.names_hash,
            hash(event.rollups(Role.BUFFER)),
        )

    readings = replicated_readings(rank)
    rows = np.fromiter((row_of(event, reading) for event, reading in readings), READING_ROW)
    models = [IndexedModel(owner, rank.shared_name(owner), ranks) for owner, ranks in model_ids]
    return ReadingTable(rows, models)


@cached
def replicated_readings(rank: Rank) -> list[tuple[Event, Reading]]:
    """Return the readings that should be equal on all replicas, each after its event."""
    found: list[tuple[Event, Reading]] = []
    for step in rank.steps:
        found += _readings_of_step(rank, step)
    return found


def _readings_of_step(rank: Rank, step: Step) -> Iterator[tuple[Event, Reading]]:
    backwards = step.of_kind(Kind.BACKWARD)
    # Under Join, a rank that has run out of data still steps a sharded optimizer.
    has_own_gradients = bool(backwards) or not rank.of_kind(Kind.BACKWARD)
    # Later forward passes of a step may see weights that are perturbed on purpose, as in SAM.
    models_seen: set[str] = set()

    for event in step.of_kind(Kind.FORWARD, Kind.OPTIMIZER_STEP, Kind.EXIT):
        readings: list[Reading] = []
        if (
            is_kind(event, Kind.FORWARD)
            and event.details["grad"]
            and step.ending != StepEnding.TAIL
        ):
            weights = event.readings_of(Role.WEIGHT)
            readings = [reading for reading in weights if reading.owner not in models_seen]
            models_seen.update(reading.owner for reading in readings)
        elif event.kind == Kind.OPTIMIZER_STEP and event.succeeded:
            if has_own_gradients:
                readings += event.readings_of(Role.APPLIED_GRADIENT)
            readings += event.readings_of(Role.UPDATED_WEIGHT)
        elif event.kind == Kind.EXIT and rank.ended_well:
            readings = event.readings_of(Role.WEIGHT)
        for reading in readings:
            yield event, reading

    # With no optimizer to read them, the gradients that count are the last backward's.
    is_finished_tail = step.ending == StepEnding.TAIL and rank.exit is not None
    if backwards and (step.ending == StepEnding.BY_HAND or is_finished_tail):
        for reading in backwards[-1].readings_of(Role.GRADIENT):
            yield backwards[-1], reading
