"""Groups a run's processes into attempts: the ranks that trained together.

A job that torchrun restarts, or a script that trains several times, leaves several traces of one
rank. A file's name does not settle which belong together. Each node names its own files, and counts
only the restarts that it has seen, so the ranks of one attempt can have different numbers in their
names. docs/attempts.md describes the result.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ranktrace._tracer.format.filesystem.locks import is_locked
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.run_folder import ProcessPlace, last_notes, launch_of
from ranktrace._tracer.format.vocabulary import Note

_UNNAMED_JOB = "none"  # torchrun's id for every job with a fixed number of nodes, unless named


class AttemptContext(NamedTuple):
    """What a run's other attempts tell about one of them."""

    other_launches: frozenset[str] = frozenset()  # whose exit status is about another attempt
    has_failed: bool = False  # torchrun has counted a restart after it
    was_scaled_up: bool = False  # torchrun stopped it, since nodes had joined
    is_helper: bool = False  # a process that trained alone beside a process group


class AttemptRanks(NamedTuple):
    """The processes of one attempt."""

    places: list[ProcessPlace]
    attempt_context: AttemptContext = AttemptContext()


@dataclass(frozen=True)
class _ProcessFacts:
    """What is known about a process without reading its events."""

    place: ProcessPlace
    started: float
    ended: float
    world_size: int
    restarts: int
    store: str | None  # the port or file at which its process group met
    launch: str
    exit_status: int | None  # its launch's
    elastic_job: str | None  # torchrun's id for the job


_Group = list[_ProcessFacts]


def group_by_name(places: Iterable[ProcessPlace]) -> dict[int, AttemptRanks]:
    """Group processes by the numbers in their names, for a run in which no rank ran twice."""
    attempts: dict[int, AttemptRanks] = {}
    for place in places:
        attempts.setdefault(place.attempt, AttemptRanks([])).places.append(place)
    return attempts


def group_by_content(files: Mapping[ProcessPlace, TraceFile]) -> dict[int, AttemptRanks]:
    """Group processes by their stores and times. Attempts are numbered in the order they began."""
    processes = [_facts_of(place, file) for place, file in files.items()]
    processes.sort(key=lambda process: (process.started, process.place.attempt))
    # From the surest evidence to the weakest.
    groups = [[process] for process in processes]
    groups = _merge(
        groups, lambda process: (process.store, process.place.attempt), must_overlap=True
    )
    groups = _merge(groups, lambda process: process.store, must_overlap=True)
    # A rank can die before its peer has begun to record, and the clocks of hosts can disagree.
    groups = _merge(
        groups, lambda process: (process.restarts, process.place.attempt), must_overlap=False
    )

    in_names = sorted({place.attempt for place in files})
    numbers = itertools.chain(in_names, itertools.count(max(in_names, default=0) + 1))
    attempts = {}
    for group, context in zip(groups, _contexts_of(groups), strict=True):
        attempts[next(numbers)] = AttemptRanks([process.place for process in group], context)
    return attempts


def attempt_of_helper(path: Path, file: TraceFile) -> AttemptRanks:
    """Return the attempt of a helper that trained alone. Its launch's exit status is the ranks'."""
    rank = (file.note(Note.RANK) or {}).get("rank", 0)
    launch = (file.note(Note.LAUNCH) or {}).get("id", "")
    context = AttemptContext(other_launches=frozenset([launch]), is_helper=True)
    return AttemptRanks([ProcessPlace(path, rank)], context)


def last_sign_of_life(file: TraceFile) -> float:
    """Return the time of a process's last event or heartbeat, without reading all its events."""
    heartbeat: float = last_notes(file)[Note.ALIVE] or 0
    return max(file.last_event_seconds, heartbeat)


def _facts_of(place: ProcessPlace, file: TraceFile) -> _ProcessFacts:
    process = file.note(Note.PROCESS) or {}
    identity = file.note(Note.RANK) or {}
    launch = launch_of(file)
    environment = process.get("environment", {})
    store = identity.get("store") or environment.get("MASTER_PORT")  # release 0.1.0 has no `store`
    return _ProcessFacts(
        place,
        started=process.get("started", 0),
        ended=math.inf if is_locked(place.path) else last_sign_of_life(file),
        world_size=identity.get("world_size", 1),
        restarts=identity.get("restarts", 0),
        store=None if store is None else str(store),
        launch=launch.id if launch else "",
        exit_status=launch.exit_status if launch else None,
        elastic_job=environment.get("TORCHELASTIC_RUN_ID"),
    )


def _merge(
    groups: Sequence[_Group], key: Callable[[_ProcessFacts], Hashable], *, must_overlap: bool
) -> list[_Group]:
    """Merge each group into the latest before it that has its key and size, and lacks its ranks.

    With `must_overlap`, there must also have been a moment at which all their processes ran.
    """
    merged: list[_Group] = []
    by_key: dict[Hashable, list[_Group]] = {}
    for group in groups:
        ranks = {process.place.rank for process in group}
        candidates = by_key.setdefault((group[0].world_size, key(group[0])), [])
        for earlier in reversed(candidates):
            lacks_the_ranks = ranks.isdisjoint(process.place.rank for process in earlier)
            if lacks_the_ranks and (not must_overlap or _overlap_in_time(earlier + group)):
                earlier.extend(group)
                break
        else:
            merged.append(list(group))
            candidates.append(merged[-1])
    return merged


def _overlap_in_time(group: _Group) -> bool:
    return max(process.started for process in group) <= min(process.ended for process in group)


def _contexts_of(groups: Sequence[_Group]) -> list[AttemptContext]:
    ends: dict[str, list[tuple[float, int]]] = {}  # by launch: each process's end and attempt
    for index, group in enumerate(groups):
        for process in group:
            ends.setdefault(process.launch, []).append((process.ended, index))
    last_attempt = {}
    has_several_attempts = {}
    for launch, own_ends in ends.items():
        _, last_attempt[launch] = max(own_ends)
        has_several_attempts[launch] = len({index for _, index in own_ends}) > 1

    contexts = []
    for index, group in enumerate(groups):
        other_launches = set()
        for process in group:
            # A script that starts several trainings may succeed although one of them was killed.
            may_hide_a_kill = process.exit_status == 0 and process.elastic_job is None
            is_unreliable = may_hide_a_kill and has_several_attempts[process.launch]
            if last_attempt[process.launch] != index or is_unreliable:
                other_launches.add(process.launch)
        following = _next_of_its_job(group, groups[index + 1 :])
        context = AttemptContext(
            frozenset(other_launches),
            has_failed=_counts_a_restart(group, following),
            was_scaled_up=_is_scaled_up(group, following),
        )
        contexts.append(context)
    return contexts


def _next_of_its_job(group: _Group, later_groups: Sequence[_Group]) -> _Group:
    """Return the ranks that torchrun started next, if any."""
    job = group[0].elastic_job
    if job is not None:
        for later in later_groups:
            if later[0].elastic_job == job:
                return later
    return []


def _counts_a_restart(group: _Group, following: _Group) -> bool:
    """Each node keeps its own count of restarts, which a change of membership does not raise."""
    before = _restarts_by_launch(group)
    after = _restarts_by_launch(following)
    return any(after[launch] > before[launch] for launch in before.keys() & after.keys())


def _restarts_by_launch(group: _Group) -> dict[str, int]:
    restarts: dict[str, int] = {}
    for process in group:
        restarts[process.launch] = max(restarts.get(process.launch, 0), process.restarts)
    return restarts


def _is_scaled_up(group: _Group, following: _Group) -> bool:
    if not following or group[0].elastic_job == _UNNAMED_JOB:
        return False
    return following[0].world_size > group[0].world_size
