"""Finds the step of one run from which another was resumed."""

import math
from pathlib import PurePosixPath
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import unknown_as_largest
from ranktrace._analyzer.compare.unsharded import RESOLUTION, Gap, gap, joint_distance
from ranktrace._analyzer.diff.layouts.step_view import RunScope, Tensors, with_common_names
from ranktrace._analyzer.diff.result import RankEvent
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind


class ResumePoint(NamedTuple):
    step: int  # the last one whose update the checkpoint holds
    saved: Tensors  # the weights at that time
    gaps: dict[str, Gap]  # between those and the ones that the later run began with
    save: RankEvent | None
    load: RankEvent | None

    @property
    def distance(self) -> float:
        return _distance(self.gaps)


def find_resume_point(earlier: RunScope, later: RunScope) -> ResumePoint | None:
    """By the weights, since checkpoints get moved and converted; failing that, by the file."""
    loads = _of_kinds(later, Kind.LOAD_FILE, Kind.LOAD_STATE)
    loads = [load for load in loads if load.event.step == 0]
    saves = [s for s in _of_kinds(earlier, Kind.TAKE_STATE, Kind.SAVE_FILE) if s.event.step > 0]
    if not loads and not saves:
        return None
    earlier, later = with_common_names(earlier, later)
    begun = later.view(0).weights_before
    from_start = _distance(_gaps(earlier.view(0).weights_before, begun))

    def link(step: int, save: RankEvent | None) -> ResumePoint:
        views = (earlier.view(step).weights_after, earlier.view(step + 1).weights_before)
        saved = min(views, key=lambda each: _distance(_gaps(each, begun)))
        weights = [each for each in loads if each.event.details.get("of") == "module"]
        return ResumePoint(
            step, saved, _gaps(saved, begun), save, next(iter(weights or loads), None)
        )

    # A step that leaves the weights as they were looks like the one before, so saves go first.
    by_save = {save.event.step - 1: save for save in sorted(saves, key=_is_file)}
    unsaved = (step for step in range(earlier.step_count) if loads and step not in by_save)
    for steps in (sorted(by_save, reverse=True), unsaved) if from_start else ():
        links = (link(step, by_save.get(step)) for step in steps)
        best = min(links, key=lambda each: each.distance, default=None)
        if best and best.distance <= RESOLUTION and best.distance < from_start:
            return best
    own = {each.event.details["path"] for each in _of_kinds(earlier, Kind.LOAD_FILE)}
    for load in (each for each in loads if _is_file(each)):
        path = load.event.details["path"]
        written = [save for save in saves if _is_read_by(save.event, load.event)]
        if written and (from_start or path not in own):
            save = max(written, key=lambda each: each.event.start_ns)
            found = link(save.event.step - 1, save)
            return found if found.gaps else None
    return None


def checkpoint_of(later: Rank) -> str | None:
    """The name of the file that was loaded, or of the folder that holds the files."""
    loads = [event for event in later.of_kind(Kind.LOAD_FILE) if event.step == 0]
    paths = [PurePosixPath(event.details["path"]) for event in loads]
    states = [p for p, e in zip(paths, loads, strict=True) if e.details["optimizer_state"]] or paths
    if not states:
        return None
    is_alone = len({path for path in paths if path.parent == states[-1].parent}) == 1
    return states[-1].name if is_alone else states[-1].parent.name


def _of_kinds(scope: RunScope, *kinds: Kind) -> list[RankEvent]:
    return [
        RankEvent(rank, e) for rank in scope.ranks for kind in kinds for e in rank.of_kind(kind)
    ]


def _is_file(place: RankEvent) -> bool:
    return "path" in place.event.details


def _is_read_by(save: Event, load: Event) -> bool:
    """Only a file with a model's state has `aliased`; others hold cached data."""
    is_checkpoint = "aliased" in save.details or save.details.get("optimizer_state")
    is_same = save.details.get("path") == load.details["path"]
    return bool(is_checkpoint) and is_same and save.start_ns < load.start_ns


def _gaps(saved: Tensors, begun: Tensors) -> dict[str, Gap]:
    """Where replicas disagree, the nearest: one of them saved."""
    return {
        name: min(
            (gap(each, begun.wholes[name][0]) for each in copies),
            key=lambda g: unknown_as_largest(g.size),
        )
        for name, copies in saved.wholes.items()
        if name in begun.wholes
    }


def _distance(gaps: dict[str, Gap]) -> float:
    return unknown_as_largest(joint_distance(gaps.values())) if gaps else math.inf
