"""Tries one way after another to reach the step, until a replay is exact or none can be.

A failed attempt is repeated if the job may be nondeterministic. If the two attempts then differ
from each other, no slower way would be exact either, and the search stops.
"""

from dataclasses import dataclass, field

from ranktrace._analyzer.compare.tolerance import REPLAY_POSSIBLE_ROUNDING
from ranktrace._analyzer.trace.events import Event
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.exactness import first_disagreement
from ranktrace._replay.mailbox import WatchOptions
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import single_rank_starts
from ranktrace._replay.planning.starts import (
    ReplayStart,
    candidate_starts,
    estimate_start,
    is_affordable,
)
from ranktrace._replay.result import ReplayMethod

# A first difference of these kinds means that dry steps left the loop at another place.
_POSITION_KINDS = ("call", "batch", "hyperparameter")


@dataclass
class FallbackOutcome:
    """The attempts that were made to replay one step."""

    watched: ReplayAttempt  # the last attempt that watched the step's ops
    failed: list[ReplayAttempt] = field(default_factory=list)  # the earlier ones
    repeat: ReplayAttempt | None = None  # the same again, as far as the first difference
    disagreement: Event | None = None  # the recorded call in which those two first differ
    untried: ReplayStart | None = None  # it would have taken too long without `--full`

    @property
    def best(self) -> ReplayAttempt:
        """The attempt to report: the repeat if that covered the whole step and was exact."""
        repeat = self.repeat
        if repeat and repeat.plan.step == self.watched.plan.step and repeat.is_exact:
            return repeat
        return self.watched


def attempt_with_fallbacks(
    runner: AttemptRunner, plan: ReplayPlan, watch: WatchOptions
) -> FallbackOutcome:
    """Try a single rank if that is possible, and then all ranks from ever slower starts."""
    failed: list[ReplayAttempt] = []
    for start in single_rank_starts(plan):
        if is_affordable(plan, start):
            attempt = runner.attempt(plan, start, watch)
            if attempt.is_exact:
                return FallbackOutcome(attempt, failed)
            failed.append(attempt)

    start, *remaining = candidate_starts(plan)
    previous: FallbackOutcome | None = None
    while True:
        attempt = runner.attempt(plan, start, watch)
        outcome = FallbackOutcome(attempt, list(failed))
        if attempt.is_exact:
            return outcome
        remaining = [each for each in remaining if _may_do_better(each, attempt)]
        affordable = [each for each in remaining if is_affordable(plan, each)]
        if previous and previous.repeat and _fail_alike(previous.watched, attempt):
            outcome.repeat = previous.repeat
        elif not affordable or _may_be_nondeterministic(attempt):
            _repeat(runner, outcome)
        if outcome.best.is_exact or outcome.disagreement:
            return outcome
        if not affordable:
            if remaining:
                outcome.untried = remaining[0]
            return outcome
        start = affordable[0]
        remaining = remaining[remaining.index(start) + 1 :]
        failed.append(attempt)
        previous = outcome


def _repeat(runner: AttemptRunner, outcome: FallbackOutcome) -> None:
    """Run the failed attempt again up to its first difference, and compare the two."""
    attempt = outcome.watched
    difference = attempt.verification.first
    if attempt.trace is None or difference is None:
        return
    plan = attempt.plan.for_step(difference.step)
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
    if failed.start.method != ReplayMethod.DRY_STEPS:
        return True
    if not failed.reached_snapshot:
        return start.method != ReplayMethod.DRY_STEPS
    if start.method != ReplayMethod.SPLICE:
        return True
    # A splice gets past what breaks dry steps, but restores no state that they do not.
    first = failed.verification.first
    return first is not None and first.kind in _POSITION_KINDS


def _may_be_nondeterministic(attempt: ReplayAttempt) -> bool:
    """Whether the first difference is as small as rounding, or began just when watching did."""
    first = attempt.verification.first
    if first is None or not first.tensors:
        return False
    began_with_watching = first.step == attempt.plan.step and first.step > attempt.start.step
    return first.tensors.distance < REPLAY_POSSIBLE_ROUNDING or began_with_watching
