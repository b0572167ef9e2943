"""Finds out whether one run was resumed from another, and from which of its steps."""

import math
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import unknown_as_largest
from ranktrace._analyzer.compare.divergence import RankEvent
from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.compare.unsharded import TensorGap, joint_distance, tensor_gap
from ranktrace._analyzer.diff.layouts.step_view import AssembledTensors, RunScope, with_common_names
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind


class ResumePoint(NamedTuple):
    """The point of an earlier run from which a later one goes on."""

    step: int  # the last one whose update the checkpoint holds
    saved: AssembledTensors  # the weights at that time
    gaps: dict[str, TensorGap]  # between those and the weights that the later run began with
    save: RankEvent | None
    load: RankEvent | None

    @property
    def distance(self) -> float:
        """How far the later run's first weights are from the saved ones. Infinite if unknown."""
        return _distance(self.gaps)


def find_resume_point(earlier: RunScope, later: RunScope) -> ResumePoint | None:
    """Return the point from which `later` resumes `earlier`, or None if it does not.

    Checkpoints get moved and converted, so this goes by the weights. Only if they match at no step
    does it go by the name of the file.
    """
    all_loads = _events_of(later, Kind.LOAD_FILE, Kind.LOAD_STATE)
    loads = [load for load in all_loads if load.event.step == 0]
    all_saves = _events_of(earlier, Kind.TAKE_STATE, Kind.SAVE_FILE)
    saves = [save for save in all_saves if save.event.step > 0]
    if not loads and not saves:
        return None
    search = _ResumeSearch(*with_common_names(earlier, later), saves, loads)
    return search.by_weights() or search.by_file()


class _ResumeSearch:
    def __init__(
        self, earlier: RunScope, later: RunScope, saves: list[RankEvent], loads: list[RankEvent]
    ) -> None:
        self._earlier = earlier
        self._saves = saves
        self._loads = loads
        self._first_weights = later.view(0).weights_before
        self._distance_from_start = self._distance_to(earlier.view(0).weights_before)

    def by_weights(self) -> ResumePoint | None:
        """Find the step after which the earlier run had the weights that the later begins with."""
        if self._distance_from_start == 0:
            return None
        # Where a step has both, the save of a file is preferred to the taking of a state dict.
        save_by_step = {
            save.event.step - 1: save for save in sorted(self._saves, key=_is_of_a_file)
        }
        # A step that leaves the weights as they were looks like the one before, so saves go first.
        point = self._best_match(sorted(save_by_step, reverse=True), save_by_step)
        if point is None and self._loads:
            steps = range(self._earlier.step_count)
            point = self._best_match([step for step in steps if step not in save_by_step], {})
        return point

    def by_file(self) -> ResumePoint | None:
        """Find the save that wrote a file which the later run loads."""
        earlier_loads = _events_of(self._earlier, Kind.LOAD_FILE)
        loaded_by_both = {load.event.details["path"] for load in earlier_loads}
        for load in filter(_is_of_a_file, self._loads):
            # Two runs that start from one checkpoint do not resume each other.
            if self._distance_from_start == 0 and load.event.details["path"] in loaded_by_both:
                continue
            if saves := [save for save in self._saves if _wrote_file_of(save.event, load.event)]:
                latest = max(saves, key=lambda save: save.event.start_ns)
                point = self._point_at(latest.event.step - 1, latest)
                return point if point.gaps else None
        return None

    def _best_match(self, steps: Iterable[int], saves: dict[int, RankEvent]) -> ResumePoint | None:
        points = (self._point_at(step, saves.get(step)) for step in steps)
        best = min(points, key=lambda point: point.distance, default=None)
        if best is None or best.distance > SKETCH_RESOLUTION:
            return None
        return best if best.distance < self._distance_from_start else None

    def _point_at(self, step: int, save: RankEvent | None) -> ResumePoint:
        after_update = self._earlier.view(step).weights_after
        before_next_step = self._earlier.view(step + 1).weights_before
        saved = min(after_update, before_next_step, key=self._distance_to)
        of_weights = [load for load in self._loads if load.event.details.get("of") == "module"]
        loads = of_weights or self._loads
        gaps = _nearest_gaps(saved, self._first_weights)
        return ResumePoint(step, saved, gaps, save, loads[0] if loads else None)

    def _distance_to(self, weights: AssembledTensors) -> float:
        return _distance(_nearest_gaps(weights, self._first_weights))


def checkpoint_name(later: Rank) -> str | None:
    """Return the name of the file that a resumed rank loaded, or of the folder of several."""
    loads = [event for event in later.of_kind(Kind.LOAD_FILE) if event.step == 0]
    if not loads:
        return None
    with_optimizer = [load for load in loads if load.details["optimizer_state"]]
    checkpoint = PurePosixPath((with_optimizer or loads)[-1].details["path"])
    paths = {PurePosixPath(load.details["path"]) for load in loads}
    in_same_folder = [path for path in paths if path.parent == checkpoint.parent]
    return checkpoint.name if len(in_same_folder) == 1 else checkpoint.parent.name


def _events_of(scope: RunScope, *kinds: Kind) -> list[RankEvent]:
    found: list[RankEvent] = []
    for rank in scope.ranks:
        for kind in kinds:
            found += [RankEvent(rank, event) for event in rank.of_kind(kind)]
    return found


def _is_of_a_file(save_or_load: RankEvent) -> bool:
    return "path" in save_or_load.event.details


def _wrote_file_of(save: Event, load: Event) -> bool:
    # Only the save of a model's state has the detail `aliased`. Other files hold cached data.
    is_checkpoint = "aliased" in save.details or bool(save.details.get("optimizer_state"))
    is_same_file = save.details.get("path") == load.details["path"]
    return is_checkpoint and is_same_file and save.start_ns < load.start_ns


def _nearest_gaps(saved: AssembledTensors, resumed: AssembledTensors) -> dict[str, TensorGap]:
    """Return each weight's gap. Any replica may have saved, so the nearest one counts."""
    gaps = {}
    for name, versions in saved.versions.items():
        if name in resumed.versions:
            candidates = [tensor_gap(version, resumed.versions[name][0]) for version in versions]
            gaps[name] = min(candidates, key=lambda gap: unknown_as_largest(gap.size))
    return gaps


def _distance(gaps: dict[str, TensorGap]) -> float:
    return unknown_as_largest(joint_distance(gaps.values())) if gaps else math.inf
