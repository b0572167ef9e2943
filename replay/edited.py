"""`--edited`: runs the changed script from the recorded state, and looks for the finding again."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.attempt.runner import Attempt, Workshop
from ranktrace._replay.attempt.save_run import keep_run
from ranktrace._replay.fallback import is_affordable
from ranktrace._replay.mailbox import DRY, RERUN, Orders, Watch
from ranktrace._replay.planning.plan import ReplayPlan, make_plan
from ranktrace._replay.planning.starts import Start, Taken, ladder, start_from
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.concatenate import EventRange, concatenate
from ranktrace._tracer.format.tensor_files import TensorFilePurpose

_FURTHER_STEPS = (0, 2, 8, 32, 128, 512)
# An edited run is ended by us, which is no finding of its own.
_ABOUT_THE_ENDING = ("rank-died", "collective-hang")


@dataclass
class Trial:
    plan: ReplayPlan
    findings: Sequence[Finding]  # that the edit is to remove
    attempt: Attempt
    run: Run  # the recording up to the step, and then the edited script
    remaining: list[Finding]
    new: list[Finding]
    failure: str | None  # why it cannot be called fixed, whatever is found
    output: Path | None
    notes: list[str] = field(default_factory=list)

    @property
    def is_fixed(self) -> bool:
        return not self.remaining and self.failure is None


def try_edit(
    workshop: Workshop,
    plan: ReplayPlan,
    findings: Sequence[Finding],
    config: CheckConfig,
    output: Path | None,
) -> Trial:
    """`findings` are all of the recording's."""
    aimed = [each for each in findings if each.step == plan.step]
    if not aimed:
        raise TraceError(f"step {plan.step} has no finding that an edit could remove")
    notes = [] if plan.changed_sources else ["No recorded source file has changed."]
    last = _last_step_needed(workshop.folder, plan, aimed, config)
    start = _state_before(workshop, plan, notes)
    further = make_plan(plan.run, last, None, plan.options)
    attempt = _run_edited(workshop, further, start)
    if start.snapshots and not attempt.reached_snapshot:
        notes.append(f"The recorded state could not be put in, as {attempt.ending.shortfall}.")
        attempt = _run_edited(workshop, further, _affordable(start_from(further, RERUN, {}), plan))
    folder = output or workshop.folder / "edited"
    keep_run(attempt, folder, None)
    run = open_run(folder)
    verdict, failure = check(run, config), _failure(run) or attempt.ending.shortfall
    now = [each for each in verdict.findings if each.step >= attempt.start.step]
    now = [each for each in now if each.rule not in _ABOUT_THE_ENDING or failure]
    rules, known = _rules(aimed), _rules(findings, with_effects=True)
    notes += [f"{rule} was skipped, as {why}." for rule, why in verdict.skipped if rule in rules]
    remaining = [each for each in now if _rules([each], with_effects=True) & rules]
    new = [each for each in now if each.is_alarm and each.rule not in known]
    return Trial(plan, aimed, attempt, run, remaining, new, failure, output, notes)


def _failure(run: Run) -> str | None:
    if failed := run.first_exception:
        return f"rank {failed[0].number} raised {failed[1].subject}"
    for number, rank in run.ranks.items():
        if rank.exit and not rank.ended_well:
            return f"rank {number} exited with status {rank.exit.details['status']}"
        if rank.has_gap_in(rank.step_count - 1) or rank.has_gap_in(rank.step_count):
            return f"rank {number} has a gap in its trace"
    return None


def _rules(findings: Sequence[Finding], *, with_effects: bool = False) -> set[str]:
    effects = [effect for each in findings for effect in each.effects if with_effects]
    return {each.rule for each in (*findings, *effects)}


def _last_step_needed(
    folder: Path, plan: ReplayPlan, aimed: Sequence[Finding], config: CheckConfig
) -> int:
    """Some findings take later steps to confirm, and fewer would show any edit as a cure."""
    run = plan.run
    for last in (plan.step + further for further in _FURTHER_STEPS):
        if last >= min(rank.step_count for rank in run.ranks.values()):
            break
        shortened = folder / f"until{last}"
        shortened.mkdir()
        for number, rank in run.ranks.items():
            call = rank.steps[last].last
            assert call is not None
            stretch = EventRange(rank.file.tables, 0, call.last_seq + 1)
            concatenate([stretch], shortened / f"rank{number}.h5", {})
        if _rules(aimed) <= _rules(check(open_run(shortened), config).findings):
            return last
    return run.step_count


def _state_before(workshop: Workshop, plan: ReplayPlan, notes: list[str]) -> Start:
    """A snapshot just before the step, which a replay of the recorded source takes if need be."""
    firsts = {n: rank.steps[min(plan.step, rank.step_count)] for n, rank in plan.run.ranks.items()}
    wanted = {n: step.events[0].predicted_step for n, step in firsts.items() if step.events}
    if plan.step == 0 or len(wanted) < len(firsts) or not all(wanted.values()):
        return start_from(plan, RERUN, {})
    recorded = replace(make_plan(plan.run, plan.step, None, plan.options), is_as_recorded=True)
    starts = ladder(recorded)
    for start in starts:
        if start is not starts[0]:
            _affordable(start, plan)
        attempt = workshop.attempt(
            recorded,
            start,
            Watch(ops=False),
            "Reaching the step",
            amend=lambda rank, orders: replace(orders, snapshot_at=wanted[rank]),
        )
        first = attempt.verdict.comparison.first
        is_right = first is None or first.step >= plan.step
        if (is_right or attempt.verdict.match == "close") and (files := _snapshots(attempt)):
            if not is_right:
                notes.append("The state before the step is close to the recorded one, not equal.")
            taken = {n: _taken(plan.run.ranks[n], wanted[n], files[n]) for n in wanted}
            return Start(DRY, start.seconds, taken)
    notes.append("The state before the step could not be rebuilt, so the run began anew.")
    return starts[-1]


def _taken(rank: Rank, predicted_step: int, path: Path) -> Taken:
    first = next(event for event in rank.events if event.predicted_step == predicted_step)
    return Taken(path, first.seq - 1, first.step, predicted_step)


def _snapshots(attempt: Attempt) -> dict[int, Path]:
    ranks = attempt.trace.ranks if attempt.trace else {}
    files = {
        number: bundle.path
        for number, rank in ranks.items()
        for bundle in tensor_files_of(rank)
        if bundle.purpose == TensorFilePurpose.SNAPSHOT
    }
    return files if files.keys() == attempt.plan.run.ranks.keys() else {}


def _affordable(start: Start, plan: ReplayPlan) -> Start:
    if not is_affordable(plan, start):
        raise TraceError(f"no quick way to step {plan.step} worked; --full allows a slow one")
    return start


def _run_edited(workshop: Workshop, plan: ReplayPlan, start: Start) -> Attempt:
    def by_steps(number: int, orders: Orders) -> Orders:
        """Its calls may be others than were recorded."""
        rank = plan.run.ranks[number]
        if plan.step < rank.step_count:
            last = rank.steps[plan.step].last
            later = (e for e in rank.events if last and e.seq > last.last_seq)
            until = next(later, rank.events[-1]).predicted_step
        else:  # a job that failed must get past that, and one that did not ends by itself
            until = sys.maxsize if rank.ended_well else rank.events[-1].predicted_step + 2
        return replace(orders, end=None, begin=None, until_step=until, is_edited=True)

    watch = Watch(ops=False, keep=list(plan.options.keep))
    return workshop.attempt(plan, start, watch, "Trying the edit", amend=by_steps)
