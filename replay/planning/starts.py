"""The ways to reach the replayed step, quickest first, with an estimate of how long each takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._analyzer.words import counted
from ranktrace._replay.mailbox import CheckpointSource
from ranktrace._replay.planning.checkpoints import CheckpointSearch, UnusableCheckpoint
from ranktrace._replay.planning.estimates import seconds_saved, seconds_to_rerun
from ranktrace._replay.planning.plan import COMPUTING_KINDS, ReplayPlan
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor_files import (
    FIRST_USABLE_SNAPSHOT,
    TensorFile,
    TensorFilePurpose,
)
from ranktrace._tracer.format.vocabulary import Kind, Role

# A start that is estimated to take longer than this needs `--full`.
LONGEST_START_SECONDS = 600
# Dry steps are the surer way, so a splice is tried first only if it saves more than this.
_WORTH_A_SPLICE_SECONDS = 30
# A job that overwrites one file in every epoch has many marks, and each takes time to examine.
_MAX_CHECKPOINTS_TRIED = 64
_ROLES_THAT_MUST_BE_FINITE = (Role.LOSS, Role.APPLIED_GRADIENT, Role.UPDATED_WEIGHT)


class RankSnapshot(NamedTuple):
    """One rank's snapshot, or its mark of a checkpoint, and the position in the recording."""

    path: Path
    seq: int  # the recorded events after this one are made again
    step: int  # as the analyzer numbers steps
    predicted_step: int  # as the recorder did, which names the file
    checkpoint: CheckpointSource | None = None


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

    @property
    def checkpoint_files(self) -> list[str]:
        """The job's own files from which the ranks get their state; none for a snapshot."""
        files: set[str] = set()
        for snapshot in self.snapshots.values():
            if snapshot.checkpoint:
                files.update(snapshot.checkpoint.files)
        return sorted(files)

    def last_skipped_seq(self, rank: int) -> int:
        """Return the sequence number of the last recorded event that is not replayed, or -1."""
        return self.snapshots[rank].seq if self.snapshots else -1

    def describe(self) -> str:
        """Return a phrase such as "from the snapshot of step 35, reached by dry steps"."""
        if self.method == ReplayMethod.RERUN:
            phrase = "from the start"
        else:
            way = "by a splice" if self.method == ReplayMethod.SPLICE else "by dry steps"
            source = "the job's checkpoint" if self.checkpoint_files else "the snapshot"
            phrase = f"from {source} of step {self.step}, reached {way}"
        return f"on one rank alone, {phrase}" if self.is_alone else phrase

    def describe_duration(self) -> str:
        """Return the estimate in seconds, minutes or hours, whichever reads best."""
        if self.seconds < 90:
            return f"{self.seconds:.0f} s"
        minutes = round(self.seconds / 60)
        return counted(minutes, "minute") if minutes < 120 else f"{self.seconds / 3600:.1f} hours"


def candidate_starts(plan: ReplayPlan) -> list[ReplayStart]:
    """Return the starts to try: from the nearest snapshot, from the one before, and a re-run.

    Before them come the job's own checkpoints, if they are nearer still.
    """
    snapshots = list(islice(_usable_snapshots(plan), 2))
    nearest_step = snapshots[0][plan.first_rank.number].predicted_step if snapshots else 0
    checkpoints = list(islice(_usable_checkpoints(plan, after=nearest_step), 2))
    starts = []
    for nearest_two in (checkpoints, snapshots):
        if nearest_two:
            starts += _ways_to(plan, nearest_two[0])
        if len(nearest_two) > 1:
            starts.append(estimate_start(plan, ReplayMethod.DRY_STEPS, nearest_two[1]))
    starts = [start for start in starts if _can_work(plan.first_rank, start.method)]
    if not plan.options.protected:
        starts = [start for start in starts if not _spoils_checkpoints(plan, start)]
    return [*starts, estimate_start(plan, ReplayMethod.RERUN, {})]


def estimate_start(
    plan: ReplayPlan, method: ReplayMethod, snapshots: dict[int, RankSnapshot]
) -> ReplayStart:
    """Return a start that takes as long as the recording did, less the time of what it skips."""
    rank = plan.first_rank
    seconds = seconds_to_rerun(rank, plan.last_calls[rank.number])
    if snapshots:
        seconds -= seconds_saved(rank, method, snapshots[rank.number].seq)
    return ReplayStart(method, seconds, snapshots)


def seconds_allowed(plan: ReplayPlan) -> float:
    """Return how long one attempt may be expected to take."""
    return math.inf if plan.options.full else LONGEST_START_SECONDS


def is_affordable(plan: ReplayPlan, start: ReplayStart) -> bool:
    """Whether a start is quick enough, or `--full` was given."""
    return start.seconds <= seconds_allowed(plan)


def too_slow(plan: ReplayPlan, starts: Sequence[ReplayStart]) -> TraceError:
    """Return the error for a plan that is left with these starts, which all need `--full`."""
    quickest = min(starts, key=lambda start: start.seconds)
    message = (
        f"the quickest way to step {plan.step} of {plan.run.path}, {quickest.describe()}, takes "
        f"about {quickest.describe_duration()}; --full allows that"
    )
    sentences = [message, *plan.notes_on_checkpoints()]
    return TraceError(". ".join(each.removesuffix(".") for each in sentences))


def _ways_to(plan: ReplayPlan, snapshots: dict[int, RankSnapshot]) -> list[ReplayStart]:
    """Return dry steps and a splice, in the order in which they are worth trying."""
    dry = estimate_start(plan, ReplayMethod.DRY_STEPS, snapshots)
    splice = estimate_start(plan, ReplayMethod.SPLICE, snapshots)
    # Without a DataLoader a splice skips no data. It then works only for batches drawn at random.
    has_loader = bool(plan.first_rank.of_kind(Kind.LOADER_PASS))
    if has_loader and dry.seconds - splice.seconds > _WORTH_A_SPLICE_SECONDS:
        return [splice, dry]
    return [dry, splice]


def _can_work(rank: Rank, method: ReplayMethod) -> bool:
    if method == ReplayMethod.DRY_STEPS:
        # Dry steps have no real backward pass, so an optimizer that steps inside one never would.
        return not (rank.updates and rank.updates[0].call.inside(Kind.BACKWARD))
    # A loader without a length, as over an iterable dataset, cannot be fast-forwarded.
    passes = [each for each in rank.of_kind(Kind.LOADER_PASS) if each.step == 0]
    return not passes or any(each.details.get("length") is not None for each in passes)


def _spoils_checkpoints(plan: ReplayPlan, start: ReplayStart) -> bool:
    """Whether dry steps would pass a save, and so write untrained weights over a real file."""
    if start.method != ReplayMethod.DRY_STEPS:
        return False
    for number, snapshot in start.snapshots.items():
        for save in plan.run.ranks[number].of_kind(Kind.SAVE_TENSORS):
            if save.predicted_step > FIRST_USABLE_SNAPSHOT and save.seq < snapshot.seq:
                return True
    return False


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


def _usable_checkpoints(plan: ReplayPlan, after: int) -> Iterator[dict[int, RankSnapshot]]:
    """Yield the same for the checkpoints after a predicted step, and note why others are not."""
    search = CheckpointSearch(plan)
    if plan.run.missing_ranks or not search.marks:
        return
    ranks = plan.run.ranks
    first_events = {number: _first_events(rank) for number, rank in ranks.items()}
    has_found_one = False
    tries_left = _MAX_CHECKPOINTS_TRIED
    for step in sorted(search.marks, reverse=True):
        if step <= after or not tries_left:
            return
        chosen = {}
        for number, rank in ranks.items():
            if first := first_events[number].get(step):
                position = RankSnapshot(Path(), first.seq - 1, first.step, step)
                if _can_verify_from(rank, position, plan.step):
                    chosen[number] = position
        if len(chosen) < len(ranks):
            continue
        shown_step = chosen[plan.first_rank.number].step
        # `--edited` takes a snapshot at the step's boundary, where a checkpoint is not yet whole.
        if plan.is_as_recorded and shown_step == plan.step:
            continue
        if not plan.options.protected:  # a replay makes the checkpoint's save again
            plan.passed_over[shown_step] = "with --unprotected the script would overwrite it"
            return
        tries_left -= 1
        try:
            sources = search.sources(step)
        except UnusableCheckpoint as reason:
            if not has_found_one:
                plan.passed_over[shown_step] = str(reason)
            continue
        for number, source in sources.items():
            mark = search.marks[step][number]
            chosen[number] = chosen[number]._replace(path=mark.path, checkpoint=source)
        has_found_one = True
        yield chosen


def _first_events(rank: Rank) -> dict[int, Event]:
    """Return the first event of each predicted step."""
    return {event.predicted_step: event for event in reversed(rank.events)}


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
