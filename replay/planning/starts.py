"""The ways to reach a step, quickest first, and about how long each takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.mailbox import DRY, RERUN, SPLICE
from ranktrace._replay.planning.plan import COMPUTING, ReplayPlan
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor_files import (
    FIRST_USABLE_SNAPSHOT,
    TensorFile,
    TensorFilePurpose,
)
from ranktrace._tracer.format.vocabulary import Kind, Role

# Dry steps are the surer way, so a splice is tried first only if it saves more than this.
_WORTH_A_SPLICE_SECONDS = 30
_LEFT_OUT = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.CLIP)


class Taken(NamedTuple):
    """One rank's snapshot, and where it stands in the recording."""

    path: Path
    seq: int  # the recorded events after this one are made again
    step: int
    predicted_step: int


@dataclass(frozen=True)
class Start:
    method: str
    seconds: float
    snapshots: dict[int, Taken] = field(default_factory=dict)  # by rank
    is_alone: bool = False  # the one rank that is verified runs without its peers

    @property
    def step(self) -> int:
        """The first one that is computed."""
        return min((each.step for each in self.snapshots.values()), default=0)

    def boundary(self, rank: int) -> int:
        return self.snapshots[rank].seq if self.snapshots else -1


def ladder(plan: ReplayPlan) -> list[Start]:
    usable = _usable_snapshots(plan)
    nearest, earlier = next(usable, None), next(usable, None)
    starts = []
    if nearest:
        splice, dry = (start_from(plan, method, nearest) for method in (SPLICE, DRY))
        is_long = dry.seconds - splice.seconds > _WORTH_A_SPLICE_SECONDS
        starts = [splice, dry] if is_long else [dry, splice]
    if earlier:
        starts.append(start_from(plan, DRY, earlier))
    return [*filter(lambda start: _can_work(plan, start), starts), start_from(plan, RERUN, {})]


def start_from(plan: ReplayPlan, method: str, snapshots: dict[int, Taken]) -> Start:
    number, last = next(iter(plan.last_calls.items()))
    rank, seconds = plan.run.ranks[number], _end(last) - plan.launch.started
    if snapshots:
        boundary = snapshots[number].seq
        passed = [
            e for e in rank.events if e.seq < boundary and e.predicted_step >= FIRST_USABLE_SNAPSHOT
        ]
        if method == DRY:
            outermost = (e for e in passed if e.kind in _LEFT_OUT and not e.inside(*_LEFT_OUT))
            seconds -= sum(_end(event) - event.start_ns / 1e9 for event in outermost)
        elif passed:
            seconds -= _end(passed[-1]) - passed[0].start_ns / 1e9
    return Start(method, seconds, snapshots)


def _can_work(plan: ReplayPlan, start: Start) -> bool:
    rank = plan.run.ranks[next(iter(plan.last_calls))]
    if start.method == DRY:  # which has no backward for an update to be inside
        return not any(update.call.inside(Kind.BACKWARD) for update in rank.updates[:1])
    # A stream cannot be entered part of the way.
    passes = [each for each in rank.of_kind(Kind.LOADER_PASS) if each.step == 0]
    return not passes or any(each.details.get("length") is not None for each in passes)


def _usable_snapshots(plan: ReplayPlan) -> Iterator[dict[int, Taken]]:
    """Those that every rank has, the nearest first."""
    if plan.run.missing_ranks:
        return
    by_rank = {number: _snapshots_of(rank) for number, rank in plan.run.ranks.items()}
    for step in sorted(set.intersection(*map(set, by_rank.values())), reverse=True):
        found = {number: snapshots[step] for number, snapshots in by_rank.items()}
        ranks = plan.run.ranks
        leads = all(_leads_to(plan.step, ranks[number], found[number]) for number in found)
        if leads and all(_is_intact(ranks[number], found[number]) for number in found):
            yield found


def _snapshots_of(rank: Rank) -> dict[int, Taken]:
    paths = {
        b.step: b.path for b in tensor_files_of(rank) if b.purpose == TensorFilePurpose.SNAPSHOT
    }
    return {
        step: Taken(paths[step], event.seq, event.step, step)
        for event in rank.of_kind(Kind.SNAPSHOT)
        if (step := event.details.get("step")) in paths and step >= FIRST_USABLE_SNAPSHOT
    }


def _leads_to(target: int, rank: Rank, snapshot: Taken) -> bool:
    """A whole, finite step must follow it: NaN matches NaN, and so proves little."""
    if snapshot.step > min(target, rank.step_count - 1):
        return False
    step = rank.steps[snapshot.step]
    is_midway = any(call.seq < snapshot.seq for call in step.of_kind(*COMPUTING))
    if step.number == target and (is_midway or step.ending != StepEnding.UPDATE):
        return False
    roles = (Role.LOSS, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)
    return not any(event.nonfinite(role) for event in step.events for role in roles)


def _is_intact(rank: Rank, snapshot: Taken) -> bool:
    try:
        TensorFile(snapshot.path, TensorFilePurpose.SNAPSHOT, snapshot.predicted_step).verify()
    except (TraceError, ValueError) as error:
        rank.damaged_tensors.add(str(error))
        return False
    return True


def _end(event: Event) -> float:
    return (event.end_ns or event.start_ns) / 1e9
