"""Chooses the snapshots that are worth keeping, by their steps."""

import math
from collections.abc import Iterable

from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.launch.supervisor.stored_snapshots import StoredSnapshots

NEWEST_SNAPSHOTS_KEPT = 2


def exponentially_spaced(steps: list[int]) -> set[int]:
    """Return, for each power of two, the newest step that is an odd multiple of it.

    The choice depends on the numbers alone, so that nodes which never talk keep the same steps.
    """
    newest_by_lowest_bit = {step & -step: step for step in sorted(steps)}
    return set(newest_by_lowest_bit.values())


def steps_to_keep(snapshots: StoredSnapshots) -> tuple[set[int], set[int]]:
    """Return the steps of the essential snapshots, and of those that stay while there is room."""
    steps_by_process = snapshots.steps_by_process()
    if not steps_by_process:
        return set(), set()

    # A replay needs the snapshots of all ranks.
    on_all_ranks = sorted(set.intersection(*steps_by_process))
    complete = [step for step in on_all_ranks if not snapshots.is_being_written(step)]
    essential = set(complete[-NEWEST_SNAPSHOTS_KEPT:])

    # A newer snapshot may still be on its way on some ranks.
    newest_complete = complete[-1] if complete else -1
    essential.update(step for step in on_all_ranks if step > newest_complete)
    for steps in steps_by_process:
        newer = sorted(step for step in steps if step > newest_complete)
        essential.update(newer[-NEWEST_SNAPSHOTS_KEPT:])

    # The replay of a failure needs a sound step before the failing one.
    for failure in by_step(snapshots.other_files, TensorFilePurpose.BLACK_BOX):
        for latest in (failure, failure - 1):
            earlier = [step for step in complete if step <= latest]
            if earlier:
                essential.add(earlier[-1])
    return essential, exponentially_spaced(complete)


def is_on_all_ranks(snapshots: StoredSnapshots, step: int) -> bool:
    """Return whether every process that takes snapshots has begun this one."""
    return all(step in steps for steps in snapshots.steps_by_process())


def first_failure(files: Iterable[TensorFile]) -> float:
    """Return the first step in which a failure made the recorder write its black box."""
    return min(by_step(files, TensorFilePurpose.BLACK_BOX), default=math.inf)


def by_step(files: Iterable[TensorFile], purpose: TensorFilePurpose) -> dict[int, list[TensorFile]]:
    """Group the files of one purpose, since a replay needs those of all ranks."""
    groups: dict[int, list[TensorFile]] = {}
    for file in files:
        if file.purpose == purpose:
            groups.setdefault(file.step, []).append(file)
    return groups
