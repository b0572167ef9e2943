"""The ways to reach the replayed step, quickest first, with an estimate of how long each takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._analyzer.words import counted
from ranktrace._replay.planning.plan import COMPUTING_KINDS, ReplayPlan
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor_files import (
    FIRST_USABLE_SNAPSHOT,
    TensorFile,
    TensorFilePurpose,
)
from ranktrace._tracer.format.vocabulary import Kind, Role

# A fallback that is estimated to take longer than this needs `--full`.
LONGEST_FALLBACK_SECONDS = 600
# Dry steps are the surer way, so a splice is tried first only if it saves more than this.
_WORTH_A_SPLICE_SECONDS = 30
_SKIPPED_IN_DRY_STEPS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.CLIP)
_ROLES_THAT_MUST_BE_FINITE = (Role.LOSS, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)


class RankSnapshot(NamedTuple):
    """One rank's snapshot file, and its position in the recording."""

    path: Path
    seq: int  # the recorded events after this one are made again
    step: int  # as the analyzer numbers steps
    predicted_step: int  # as the recorder did, which names the file


@dataclass(frozen=True)
class ReplayStart:
    """One way to reach the replayed step."""

    method: ReplayMethod
    seconds: float  # estimated, up to the end of the step
    snapshots: dict[int, RankSnapshot] = field(default_factory=dict)  # by rank; none for a re-run
    is_alone: bool = False  # the one rank that is verified runs without its peers

    @property
    def step(self) -> int:
        """The first step that is computed and compared."""
        return min((each.step for each in self.snapshots.values()), default=0)

    def last_skipped_seq(self, rank: int) -> int:
        """Return the sequence number of the last recorded event that is not replayed, or -1."""
        return self.snapshots[rank].seq if self.snapshots else -1

    def describe(self) -> str:
        """Return a phrase such as "from the snapshot of step 35, reached by dry steps"."""
        if self.method == ReplayMethod.RERUN:
            phrase = "from the start"
        else:
            way = "by a splice" if self.method == ReplayMethod.SPLICE else "by dry steps"
            phrase = f"from the snapshot of step {self.step}, reached {way}"
        return f"on one rank alone, {phrase}" if self.is_alone else phrase

    def describe_duration(self) -> str:
        """Return the estimate in seconds, minutes or hours, whichever reads best."""
        if self.seconds < 90:
            return f"{self.seconds:.0f} s"
        minutes = round(self.seconds / 60)
        return counted(minutes, "minute") if minutes < 120 else f"{self.seconds / 3600:.1f} hours"


def candidate_starts(plan: ReplayPlan) -> list[ReplayStart]:
    """Return the starts to try: from the nearest snapshot, from the one before, and a re-run."""
    snapshots = list(islice(_usable_snapshots(plan), 2))
    starts = []
    if snapshots:
        splice = estimate_start(plan, ReplayMethod.SPLICE, snapshots[0])
        dry = estimate_start(plan, ReplayMethod.DRY_STEPS, snapshots[0])
        is_worth_a_splice = dry.seconds - splice.seconds > _WORTH_A_SPLICE_SECONDS
        starts = [splice, dry] if is_worth_a_splice else [dry, splice]
    if len(snapshots) > 1:
        starts.append(estimate_start(plan, ReplayMethod.DRY_STEPS, snapshots[1]))
    starts = [start for start in starts if _can_work(plan.first_rank, start.method)]
    return [*starts, estimate_start(plan, ReplayMethod.RERUN, {})]


def estimate_start(
    plan: ReplayPlan, method: ReplayMethod, snapshots: dict[int, RankSnapshot]
) -> ReplayStart:
    """Return a start that takes as long as the recording did, less the time of what it skips."""
    rank = plan.first_rank
    seconds = _end_seconds(plan.last_calls[rank.number]) - plan.launch.started
    if snapshots:
        seconds -= _seconds_skipped(rank, method, snapshots[rank.number])
    return ReplayStart(method, seconds, snapshots)


def is_affordable(plan: ReplayPlan, start: ReplayStart) -> bool:
    """Whether a start is quick enough to fall back to, or `--full` was given."""
    return plan.options.full or start.seconds <= LONGEST_FALLBACK_SECONDS


def _seconds_skipped(rank: Rank, method: ReplayMethod, snapshot: RankSnapshot) -> float:
    skipped = []
    for event in rank.events:
        is_after_warm_up = event.predicted_step >= FIRST_USABLE_SNAPSHOT
        if is_after_warm_up and event.seq < snapshot.seq:
            skipped.append(event)
    if not skipped:
        return 0
    if method == ReplayMethod.SPLICE:
        return _end_seconds(skipped[-1]) - skipped[0].start_ns / 1e9
    seconds = 0.0
    for event in skipped:
        if event.kind in _SKIPPED_IN_DRY_STEPS and not event.inside(*_SKIPPED_IN_DRY_STEPS):
            seconds += _end_seconds(event) - event.start_ns / 1e9
    return seconds


def _end_seconds(event: Event) -> float:
    return (event.end_ns or event.start_ns) / 1e9


def _can_work(rank: Rank, method: ReplayMethod) -> bool:
    if method == ReplayMethod.DRY_STEPS:
        # Dry steps have no real backward pass, so an optimizer that steps inside one never would.
        return not (rank.updates and rank.updates[0].call.inside(Kind.BACKWARD))
    # A loader without a length, as over an iterable dataset, cannot be fast-forwarded.
    passes = [each for each in rank.of_kind(Kind.LOADER_PASS) if each.step == 0]
    return not passes or any(each.details.get("length") is not None for each in passes)


def _usable_snapshots(plan: ReplayPlan) -> Iterator[dict[int, RankSnapshot]]:
    """Yield the sets of snapshots, by rank, that every rank can start from, the nearest first."""
    if plan.run.missing_ranks:
        return
    ranks = plan.run.ranks
    available = {number: _snapshots_by_step(rank) for number, rank in ranks.items()}
    common_steps = set.intersection(*(set(by_step) for by_step in available.values()))
    for step in sorted(common_steps, reverse=True):
        chosen = {number: by_step[step] for number, by_step in available.items()}
        if not all(_can_verify_from(ranks[n], chosen[n], plan.step) for n in ranks):
            continue
        if all(_is_intact(ranks[n], chosen[n]) for n in ranks):
            yield chosen


def _snapshots_by_step(rank: Rank) -> dict[int, RankSnapshot]:
    files = tensor_files_of(rank)
    paths = {file.step: file.path for file in files if file.purpose == TensorFilePurpose.SNAPSHOT}
    snapshots = {}
    for event in rank.of_kind(Kind.SNAPSHOT):
        step = event.details.get("step")
        if step in paths and step >= FIRST_USABLE_SNAPSHOT:
            snapshots[step] = RankSnapshot(paths[step], event.seq, event.step, step)
    return snapshots


def _can_verify_from(rank: Rank, snapshot: RankSnapshot, target_step: int) -> bool:
    """Whether a whole, finite step follows the snapshot. NaN matches NaN, and so proves little."""
    if snapshot.step > min(target_step, rank.step_count - 1):
        return False
    step = rank.steps[snapshot.step]
    is_midway = any(call.seq < snapshot.seq for call in step.of_kind(*COMPUTING_KINDS))
    if step.number == target_step and (is_midway or step.ending != StepEnding.UPDATE):
        return False
    return not any(map(_has_non_finite_result, step.events))


def _has_non_finite_result(event: Event) -> bool:
    return any(event.nonfinite(role) for role in _ROLES_THAT_MUST_BE_FINITE)


def _is_intact(rank: Rank, snapshot: RankSnapshot) -> bool:
    """Verify the file's checksums. Damage is noted on the rank, for the result to mention."""
    try:
        TensorFile(snapshot.path, TensorFilePurpose.SNAPSHOT, snapshot.predicted_step).verify()
    except (TraceError, ValueError) as error:
        rank.damaged_tensors.add(str(error))
        return False
    return True
