"""Tries one way after another to reach the step, until a replay is exact or none can be.

A failed attempt is repeated if the job may be nondeterministic. If the two attempts then differ
from each other as they do from the recording, no slower way would be exact either, and the search
stops. A start that would fail for the same reason as an earlier one is left out.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ranktrace._analyzer.compare.tolerance import REPLAY_POSSIBLE_ROUNDING
from ranktrace._analyzer.trace.events import Event
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.exactness import first_disagreement
from ranktrace._replay.mailbox import WatchOptions
from ranktrace._replay.nondeterminism import DriftVerdict, judge_drift, step_to_repeat
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import single_rank_starts
from ranktrace._replay.planning.starts import (
    ReplayStart,
    candidate_starts,
    estimate_start,
    is_affordable,
    too_slow,
)
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.vocabulary import Kind, Role

# A first difference of these kinds means that dry steps left the loop at another place.
_POSITION_KINDS = ("call", "batch", "hyperparameter")
# A difference in these, straight after a snapshot, comes from state that no snapshot holds.
_ROLES_FED_BY_THE_SCRIPT = (Role.INPUT, Role.LOSS)


@dataclass
class FallbackOutcome:
    """The attempts that were made to replay one step."""

    watched: ReplayAttempt  # the last attempt that watched the step's ops
    failed: list[ReplayAttempt] = field(default_factory=list)  # the earlier ones
    repeat: ReplayAttempt | None = None  # the same again, as far as `step_to_repeat`
    disagreement: Event | None = None  # the recorded call in which those two first differ
    untried: ReplayStart | None = None  # it would have taken too long without `--full`

    @property
    def best(self) -> ReplayAttempt:
        """The attempt to report: the repeat if that covered the whole step and was exact."""
        repeat = self.repeat
        if repeat and repeat.plan.step == self.watched.plan.step and repeat.is_exact:
            return repeat
        return self.watched

    @cached_property
    def drift(self) -> DriftVerdict:
        """What chance has to do with the watched attempt. Ask only once it has been repeated."""
        return judge_drift(self.watched, self.repeat if self.disagreement else None)


def attempt_with_fallbacks(
    runner: AttemptRunner, plan: ReplayPlan, watch: WatchOptions
) -> FallbackOutcome:
    """Try a single rank if that is possible, and then all ranks from ever slower starts.

    Raise TraceError if every start needs `--full`.
    """
    failed: list[ReplayAttempt] = []
    for alone in single_rank_starts(plan):
        if is_affordable(plan, alone):
            attempt = runner.attempt(plan, alone, watch)
            if attempt.is_exact:
                return FallbackOutcome(attempt, failed)
            failed.append(attempt)

    remaining = starts_worth_trying(runner, plan)
    outcome: FallbackOutcome | None = None
    while start := take_affordable(plan, remaining):
        attempt = runner.attempt(plan, start, watch)
        previous = outcome
        outcome = FallbackOutcome(attempt, list(failed))
        if attempt.is_exact:
            return outcome
        remaining = starts_left_after(attempt, remaining)
        failed.append(attempt)
        if _slow_start(attempt):  # it has compared nothing, and so is no answer
            outcome = previous
            continue
        has_fallback = any(is_affordable(plan, each) for each in remaining)
        if previous and previous.repeat and _fail_alike(previous.watched, attempt):
            outcome.repeat = previous.repeat
        elif not has_fallback or _may_be_nondeterministic(attempt):
            _repeat(runner, outcome)
        if outcome.best.is_exact or outcome.drift.is_by_chance:
            return outcome
    if outcome is None:
        raise too_slow(plan, remaining)
    outcome.failed = [attempt for attempt in failed if attempt is not outcome.watched]
    if remaining:
        outcome.untried = min(remaining, key=lambda each: each.seconds)
    return outcome


def starts_worth_trying(runner: AttemptRunner, plan: ReplayPlan) -> list[ReplayStart]:
    """Return a plan's starts, without those that the runner has found to be dead ends."""
    starts = candidate_starts(plan)
    for attempt in runner.dead_ends:
        if attempt.plan.run is plan.run:
            starts = [start for start in starts if _may_do_better(start, attempt)]
    return starts


def take_affordable(plan: ReplayPlan, starts: list[ReplayStart]) -> ReplayStart | None:
    """Remove the first affordable start from the list, and return it."""
    for position, start in enumerate(starts):
        if is_affordable(plan, start):
            return starts.pop(position)
    return None


def starts_left_after(failed: ReplayAttempt, starts: list[ReplayStart]) -> list[ReplayStart]:
    """Return those of some starts that could succeed where an attempt has failed.

    An attempt that was given up as too slow stays among them, with its measured time.
    """
    left = [start for start in starts if _may_do_better(start, failed)]
    if slow := _slow_start(failed):
        left.append(slow)
    return left


def _slow_start(attempt: ReplayAttempt) -> ReplayStart | None:
    failure = attempt.shortcut_failure
    if failure is None or failure.seconds_needed is None:
        return None
    return replace(attempt.start, seconds=failure.seconds_needed)


def _repeat(runner: AttemptRunner, outcome: FallbackOutcome) -> None:
    """Run the failed attempt again, at least up to its first difference, and compare the two."""
    attempt = outcome.watched
    if attempt.trace is None or attempt.is_exact:
        return
    if attempt.start.snapshots and not attempt.reached_snapshot:  # it computed nothing to compare
        return
    plan = attempt.plan.for_step(step_to_repeat(attempt))
    start = estimate_start(plan, attempt.start.method, attempt.start.snapshots)
    if not is_affordable(plan, start):
        outcome.untried = start
        return
    # Watching changes the bits of a few ops, so a step that was watched is repeated without.
    was_watched = plan.step == attempt.plan.step
    watch = WatchOptions(ops=False, keep=attempt.watch.keep) if was_watched else WatchOptions()
    outcome.repeat = runner.attempt(plan, start, watch, "Repeating")
    outcome.disagreement = first_disagreement(plan, start, attempt.trace, outcome.repeat.trace)


def _fail_alike(a: ReplayAttempt, b: ReplayAttempt) -> bool:
    """Whether two attempts first differ from the recording at the same value, and by as much."""

    def first_difference(attempt: ReplayAttempt) -> object:
        first = attempt.verification.first
        # The distance is compared as text, since it may be NaN.
        return first and (first.rank, first.event.seq, first.role, first.name, str(first.distance))

    return first_difference(a) == first_difference(b)


def _may_do_better(start: ReplayStart, failed: ReplayAttempt) -> bool:
    """Whether a start could succeed where an attempt has failed."""
    if not start.snapshots or not failed.start.snapshots:
        return True
    failure = failed.shortcut_failure
    if failure and failure.is_snapshot_at_fault:
        return start.snapshots != failed.start.snapshots
    is_same_method = start.method == failed.start.method
    if not failed.reached_snapshot:
        lies_before_failure = failure is not None and start.step <= failure.step
        return lies_before_failure or not is_same_method
    if failed.start.checkpoint_files and not start.checkpoint_files:
        return True  # a snapshot holds more
    first = failed.verification.first
    if first is None or failed.start.method == ReplayMethod.SPLICE:
        return True
    if start.method == ReplayMethod.SPLICE:
        # A splice gets past what misleads dry steps, but restores no state that they do not.
        return first.kind in _POSITION_KINDS or start.snapshots != failed.start.snapshots
    # A checkpoint's tensors were checked by their hashes, so what went wrong was not in it.
    is_outside = first.role in _ROLES_FED_BY_THE_SCRIPT or bool(failed.start.checkpoint_files)
    lacks_state = is_outside and first.step == failed.start.step
    return not (lacks_state and _begin_alike(failed.plan, start, failed.start))


def _begin_alike(plan: ReplayPlan, a: ReplayStart, b: ReplayStart) -> bool:
    """Whether two starts are at the same point of the loop's cycle, as just before a rollout."""
    steps = plan.first_rank.steps
    return len(steps[a.step].of_kind(Kind.FORWARD)) == len(steps[b.step].of_kind(Kind.FORWARD))


def _may_be_nondeterministic(attempt: ReplayAttempt) -> bool:
    """Whether the first difference is as small as rounding, or began just when watching did."""
    first = attempt.verification.first
    if first is None or not first.tensors:
        return False
    began_with_watching = first.step == attempt.plan.step and first.step > attempt.start.step
    return first.tensors.distance < REPLAY_POSSIBLE_ROUNDING or began_with_watching
