"""A rank's readings of weights and gradients that replicas must agree on, as rows of a table."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.distributed.collectives import calls_by_group
from ranktrace._analyzer.trace.cache import cached, cross_rank_summary
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

ROLES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.GRADIENT, Role.APPLIED_GRADIENT)
_ROW = np.dtype(
    [
        ("rank", "i4"),
        ("step", "i4"),
        ("seq", "i8"),
        ("reading", "i8"),  # its row
        ("role", "i1"),  # in ROLES
        ("number", "i4"),  # among the rank's sightings of that role
        ("holder", "i4"),  # in `Sightings.holders`
        ("position", "i8"),  # at which it was read
        ("is_exit", "?"),
        ("count", "u4"),
        ("rollup", "u8"),
        ("names", "u8"),  # a hash
        ("buffers", "i8"),  # a hash of the roll-ups of its event's buffers
    ]
)
_TICK = np.dtype([("seq", "i8"), ("step", "i4")])


class Holder(NamedTuple):
    owner: str
    model: str  # its shared name
    replicas: tuple[int, ...]  # as declared


class Sightings(NamedTuple):
    rows: np.ndarray
    holders: list[Holder]  # in order of appearance
    ticks: dict[tuple[int, ...], np.ndarray]  # the rank's collectives, by their groups' members

    def times(self, rows: np.ndarray, ranks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Time as replicas share it: their collectives so far, and the steps since the last.

        Steps alone will not do, since under Join they drift apart.
        """
        shared = [each for group, each in self.ticks.items() if set(ranks).issubset(group)]
        ticks = np.concatenate([np.array([(-1, 0)], _TICK), *shared])
        ticks = ticks[np.argsort(ticks["seq"])]
        last = np.searchsorted(ticks["seq"], rows["position"], "right") - 1
        since = rows["step"] - ticks["step"][last]
        return np.where(rows["is_exit"], -1, last), np.where(rows["is_exit"], 0, since)


@cross_rank_summary
def sightings_of(rank: Rank) -> Sightings:
    holders: dict[tuple[str, tuple[int, ...]], int] = {}
    counts: Counter[int] = Counter()

    def row(event: Event, reading: Reading) -> tuple[int, ...]:
        role = ROLES.index(reading.role)
        counts[role] += 1
        return (
            rank.number,
            event.step,
            event.seq,
            reading.row,
            role,
            counts[role] - 1,
            holders.setdefault((reading.owner, reading.replicas), len(holders)),
            event.position(reading.role),
            event.kind == Kind.EXIT,
            reading.count,
            reading.rollup,
            reading.digest.contents.names_hash,
            hash(event.rollups(Role.BUFFER)),
        )

    rows = np.fromiter((row(*each) for each in comparable_readings(rank)), _ROW)
    named = [Holder(owner, rank.shared_name(owner), replicas) for owner, replicas in holders]
    return Sightings(rows, named, _ticks(rank))


@cached
def comparable_readings(rank: Rank) -> list[tuple[Event, Reading]]:
    return list(_comparable_readings(rank))


def _comparable_readings(rank: Rank) -> Iterator[tuple[Event, Reading]]:
    for step in rank.steps:
        # Later forwards of a step may see weights that are perturbed on purpose, as in SAM.
        seen: set[str] = set()
        has_backward = bool(step.of_kind(Kind.BACKWARD)) or not rank.of_kind(Kind.BACKWARD)
        for event in step.of_kind(Kind.FORWARD, Kind.OPTIMIZER_STEP, Kind.EXIT):
            readings: Iterable[Reading] = ()
            if (
                event.kind == Kind.FORWARD
                and event.details["grad"]
                and step.ending != StepEnding.TAIL
            ):
                readings = [r for r in event.readings_of(Role.WEIGHT) if r.owner not in seen]
                seen.update(reading.owner for reading in readings)
            elif event.kind == Kind.OPTIMIZER_STEP and event.succeeded:
                # Under Join, a rank that has run out of data still steps a sharded optimizer.
                applied = event.readings_of(Role.APPLIED_GRADIENT) if has_backward else []
                readings = applied + event.readings_of(Role.UPDATED_WEIGHT)
            elif event.kind == Kind.EXIT and rank.ended_well:
                readings = event.readings_of(Role.WEIGHT)
            for reading in readings:
                yield event, reading
        # With no optimizer to read them, the gradients that count are the last backward's.
        if step.ending == StepEnding.BY_HAND or (step.ending == StepEnding.TAIL and rank.exit):
            for backward in step.of_kind(Kind.BACKWARD)[-1:]:
                yield from ((backward, reading) for reading in backward.readings_of(Role.GRADIENT))


def repeats(times: np.ndarray) -> np.ndarray:
    """How often each column has come before."""
    order, starts, sizes = alike(times)
    counts = np.empty(len(order), times.dtype)
    counts[order] = np.arange(len(order)) - np.repeat(starts, sizes)
    return counts


def alike(times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A stable order that brings equal columns together, and the starts and sizes of those."""
    order = np.lexsort(times)
    starts = np.flatnonzero(np.append(True, np.diff(times[:, order]).any(axis=0)))
    return order, starts, np.diff(starts, append=len(order))


def _ticks(rank: Rank) -> dict[tuple[int, ...], np.ndarray]:
    ticks: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for calls in calls_by_group(rank).values():
        ticks.setdefault(rank.group_of(calls[0]), []).extend((e.seq, e.step) for e in calls)
    return {group: np.array(each, _TICK) for group, each in ticks.items()}
