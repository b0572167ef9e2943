"""Tries the starts in turn until one is exact, or until it is clear that none will be."""

from dataclasses import dataclass, field, replace

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.words import counted
from ranktrace._replay.attempt.runner import Attempt, Workshop
from ranktrace._replay.mailbox import DRY, RERUN, SPLICE, Watch
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.single_rank import starts_alone
from ranktrace._replay.planning.starts import Start, ladder, start_from
from ranktrace._replay.verify import first_disagreement

LONGEST_FALLBACK_SECONDS = 600
# A first difference below this may be a nondeterministic kernel's, in bfloat16 too.
_ROUNDING = 0.02


@dataclass
class Climb:
    watched: Attempt  # the last one that watched the step
    repeat: Attempt | None = None  # as far as the first difference
    disagreement: Event | None = None  # the recorded call in which those two first differ
    untried: Start | None = None  # for lack of --full
    failed: list[Attempt] = field(default_factory=list)

    @property
    def best(self) -> Attempt:
        repeat = self.repeat
        is_whole = repeat is not None and repeat.plan.step == self.watched.plan.step
        return repeat if repeat and is_whole and repeat.is_exact else self.watched


def climb(workshop: Workshop, plan: ReplayPlan, watch: Watch) -> Climb:
    lone: list[Attempt] = []
    for start in (each for each in starts_alone(plan) if is_affordable(plan, each)):
        if (attempt := workshop.attempt(plan, start, watch)).is_exact:
            return Climb(attempt, failed=lone)
        lone.append(attempt)
    starts = ladder(plan)
    earlier: Climb | None = None
    while True:
        failed = [*earlier.failed, earlier.watched] if earlier else lone
        state = Climb(workshop.attempt(plan, starts.pop(0), watch), failed=failed)
        if state.watched.is_exact:
            return state
        starts = [each for each in starts if _is_promising(each, state.watched)]
        affordable = [each for each in starts if is_affordable(plan, each)]
        if (
            earlier
            and earlier.repeat
            and _difference(earlier.watched) == _difference(state.watched)
        ):
            state.repeat = earlier.repeat
        elif not affordable or _may_be_rounding(state.watched):
            _repeat(workshop, state)
        if state.best.is_exact or state.disagreement:
            return state
        if not affordable:
            state.untried = next(iter(starts), state.untried)
            return state
        starts, earlier = starts[starts.index(affordable[0]) :], state


def is_affordable(plan: ReplayPlan, start: Start) -> bool:
    return plan.options.full or start.seconds <= LONGEST_FALLBACK_SECONDS


def describe_start(start: Start) -> str:
    if start.is_alone:
        return f"on one rank alone, {describe_start(replace(start, is_alone=False))}"
    if start.method == RERUN:
        return "from the start"
    way = "by a splice" if start.method == SPLICE else "by dry steps"
    return f"from the snapshot of step {start.step}, reached {way}"


def describe_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return counted(minutes, "minute") if minutes < 120 else f"{seconds / 3600:.1f} hours"


def _repeat(workshop: Workshop, state: Climb) -> None:
    first = state.watched
    if first.trace is None or (difference := first.verdict.comparison.first) is None:
        return
    plan = first.plan.until(difference.step)
    start = start_from(plan, first.start.method, first.start.snapshots)
    if not is_affordable(plan, start):
        state.untried = start
        return
    # Watching changes the bits of a few ops, so a step that was watched is repeated without.
    is_whole = plan.step == first.plan.step
    watch = Watch(ops=False, keep=first.watch.keep) if is_whole else Watch()
    state.repeat = workshop.attempt(plan, start, watch, "Repeating")
    state.disagreement = first_disagreement(plan, start, first.trace, state.repeat.trace)


def _difference(attempt: Attempt) -> object:
    first = attempt.verdict.comparison.first
    return first and (first.rank, first.event.seq, first.role, first.name, str(first.distance))


def _is_promising(start: Start, failure: Attempt) -> bool:
    """A splice gets past what breaks dry steps, but restores nothing that they do not."""
    if failure.start.method != DRY:
        return True
    if failure.reached_snapshot:
        return start.method != SPLICE or _lost_its_place(failure)
    return start.method != DRY


def _lost_its_place(attempt: Attempt) -> bool:
    first = attempt.verdict.comparison.first
    return first is not None and first.kind in ("call", "batch", "hyperparameter")


def _may_be_rounding(attempt: Attempt) -> bool:
    """Or the doing of the watch, which begins with the replayed step."""
    first = attempt.verdict.comparison.first
    if first is None or not first.tensors:
        return False
    is_after_the_start = first.step == attempt.plan.step > attempt.start.step
    return first.tensors.distance < _ROUNDING or is_after_the_start
