"""Groups a run's processes into attempts: the ranks that trained together.

A file's name does not settle this. Each node names its own files, and counts only the restarts
that it has seen, so the ranks of an elastic job can have different numbers in their names.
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


class AttemptContext(NamedTuple):
    """What a run's other attempts tell about one of them."""

    # Launches whose exit status is about another attempt.
    other_launches: frozenset[str] = frozenset()
    has_failed: bool = False  # torchrun has counted a restart after it
    was_scaled_up: bool = False  # torchrun stopped it, since nodes had joined
    is_helper: bool = False  # a process that trained alone beside a process group


class AttemptRanks(NamedTuple):
    places: list[ProcessPlace]
    attempt_context: AttemptContext = AttemptContext()


@dataclass(frozen=True)
class _Process:
    place: ProcessPlace
    started: float
    ended: float
    world_size: int
    restarts: int
    store: str | None  # where its process group met
    launch: str
    exit_status: int | None  # its launch's
    elastic_job: str | None  # torchrun's id for the job


_Group = list[_Process]


def by_name(places: Iterable[ProcessPlace]) -> dict[int, AttemptRanks]:
    """For a run in which no rank ran twice."""
    attempts: dict[int, AttemptRanks] = {}
    for place in places:
        attempts.setdefault(place.attempt, AttemptRanks([])).places.append(place)
    return attempts


def by_content(files: Mapping[ProcessPlace, TraceFile]) -> dict[int, AttemptRanks]:
    """Numbered in the order in which they began."""
    processes = [_process(place, file) for place, file in files.items()]
    processes.sort(key=lambda each: (each.started, each.place.attempt))
    groups = [[process] for process in processes]
    groups = _joined(groups, lambda each: (each.store, each.place.attempt), _ran_together)
    groups = _joined(groups, lambda each: each.store, _ran_together)
    # A rank can die before its peer has begun to record, and the clocks of hosts can disagree.
    groups = _joined(groups, lambda each: (each.restarts, each.place.attempt), lambda _: True)

    named = sorted({place.attempt for place in files})
    numbers = itertools.chain(named, itertools.count(max(named, default=0) + 1))
    attempts = {}
    for group, attempt_context in zip(groups, _circumstances(groups), strict=True):
        attempts[next(numbers)] = AttemptRanks([each.place for each in group], attempt_context)
    return attempts


def attempt_of_helper(path: Path, file: TraceFile) -> AttemptRanks:
    rank = (file.note(Note.RANK) or {}).get("rank", 0)
    launch = (file.note(Note.LAUNCH) or {}).get("id", "")
    return AttemptRanks(
        [ProcessPlace(path, rank)], AttemptContext(frozenset([launch]), is_helper=True)
    )


def last_sign_of_life(file: TraceFile) -> float:
    """In seconds since the epoch, without reading all its events."""
    count = file.tables.length("events")
    last_event = file.tables.rows("events", max(count - 1, 0), count)["time_ns"].max(initial=0)
    return max(float(last_event) / 1e9, last_notes(file)[Note.ALIVE] or 0)


def _process(place: ProcessPlace, file: TraceFile) -> _Process:
    process, identity = file.note(Note.PROCESS) or {}, file.note(Note.RANK) or {}
    launch, environment = launch_of(file), process.get("environment", {})
    store = identity.get("store") or environment.get("MASTER_PORT")  # early versions lack it
    return _Process(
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


def _joined(
    groups: Sequence[_Group], key: Callable[[_Process], Hashable], fits: Callable[[_Group], bool]
) -> list[_Group]:
    """Each group joins the latest one before it that has its key and lacks its ranks."""
    joined: list[_Group] = []
    by_key: dict[Hashable, list[_Group]] = {}
    for group in groups:
        world_size, ranks = group[0].world_size, {each.place.rank for each in group}
        candidates = by_key.setdefault((world_size, key(group[0])), [])
        for earlier in reversed(candidates):
            if ranks.isdisjoint(each.place.rank for each in earlier) and fits(earlier + group):
                earlier += group
                break
        else:
            joined.append(list(group))
            candidates.append(joined[-1])
    return joined


def _ran_together(group: _Group) -> bool:
    return max(each.started for each in group) <= min(each.ended for each in group)


def _circumstances(groups: Sequence[_Group]) -> list[AttemptContext]:
    by_launch: dict[str, list[tuple[float, int]]] = {}
    for index, group in enumerate(groups):
        for process in group:
            by_launch.setdefault(process.launch, []).append((process.ended, index))
    last_to_end = {launch: max(ends)[1] for launch, ends in by_launch.items()}
    counts = {launch: len({index for _, index in ends}) for launch, ends in by_launch.items()}

    result = []
    for index, group in enumerate(groups):
        others = set()
        for process in group:
            # A script that starts several trainings may succeed although one of them was killed.
            may_hide_a_kill = process.exit_status == 0 and process.elastic_job is None
            if last_to_end[process.launch] != index or (
                may_hide_a_kill and counts[process.launch] > 1
            ):
                others.add(process.launch)
        following = _next_of_its_job(group, groups[index + 1 :])
        result.append(
            AttemptContext(
                frozenset(others),
                has_failed=_counts_a_restart(group, following),
                was_scaled_up=_is_scaled_up(group, following),
            )
        )
    return result


def _next_of_its_job(group: _Group, later: Sequence[_Group]) -> _Group:
    """The ranks that torchrun started next, if any."""
    if (job := group[0].elastic_job) is None:
        return []
    return next((each for each in later if each[0].elastic_job == job), [])


def _counts_a_restart(group: _Group, following: _Group) -> bool:
    """Each node keeps its own count, which a change of membership does not raise."""
    before, after = _restarts_by_launch(group), _restarts_by_launch(following)
    return any(after[launch] > before[launch] for launch in before.keys() & after.keys())


def _restarts_by_launch(group: _Group) -> dict[str, int]:
    restarts: dict[str, int] = {}
    for process in group:
        restarts[process.launch] = max(restarts.get(process.launch, 0), process.restarts)
    return restarts


def _is_scaled_up(group: _Group, following: _Group) -> bool:
    """Jobs with a fixed number of nodes all have the id `none`, unless the user names them."""
    if not following or group[0].elastic_job == "none":
        return False
    return following[0].world_size > group[0].world_size
