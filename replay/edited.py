"""`--edited`: runs the changed script from the recorded state, and looks for the finding again.

The state before the step is first rebuilt with the source as it was recorded, and saved as a
snapshot. The edited script then starts from that snapshot, and its trace is checked.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.attempt.runner import AttemptRunner, ReplayAttempt
from ranktrace._replay.attempt.save_run import save_as_run, save_first_steps
from ranktrace._replay.fallback import starts_left_after, take_affordable
from ranktrace._replay.isolate.find_fault import with_effects
from ranktrace._replay.mailbox import AgentConfig, WatchOptions
from ranktrace._replay.nondeterminism import has_only_drifted
from ranktrace._replay.planning.plan import ReplayPlan, make_plan
from ranktrace._replay.planning.starts import (
    RankSnapshot,
    ReplayStart,
    candidate_starts,
    estimate_start,
    is_affordable,
    too_slow,
)
from ranktrace._replay.recurrence import RULES_ABOUT_THE_ENDING, find_recurrences
from ranktrace._replay.result import ReplayMatch, ReplayMethod, ReplayResult
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.tensor_files import TensorFilePurpose

# Some findings take later steps to confirm. These many further steps are tried, in turn.
_FURTHER_STEPS = (0, 2, 8, 32, 128, 512)
# A job that crashed counts as fixed once it has finished the step of the crash and one more.
_STEPS_PAST_A_CRASH = 2


@dataclass
class EditDetails:
    """The part of a `ReplayResult` that only `--edited` has."""

    plan: ReplayPlan
    findings: Sequence[Finding]  # that the edit is to remove
    attempt: ReplayAttempt
    run: Run  # the recording up to the step, and then the edited script
    remaining: list[Finding]
    new: list[Finding]
    failure: str | None  # why the edit cannot be called a fix, whatever is found
    missing: list[str]  # the rules whose findings do not come again even without the edit
    output: Path | None
    notes: list[str]

    @property
    def is_fixed(self) -> bool:
        """Whether the edited script ran far enough, and without the findings."""
        return not self.remaining and not self.missing and self.failure is None


def replay_edited(
    runner: AttemptRunner,
    plan: ReplayPlan,
    findings: Sequence[Finding],
    config: CheckConfig,
    output: Path | None,
) -> ReplayResult[EditDetails]:
    """Say whether today's script still has the step's findings. `findings` are the whole run's."""
    targets = [finding for finding in findings if finding.step == plan.step]
    if not targets:
        raise TraceError(f"step {plan.step} has no finding that an edit could remove")
    target_rules = _rules_of(targets)
    notes = [] if plan.changed_sources else ["No recorded source file has changed."]
    last_step = _last_step_needed(runner.folder, plan, target_rules, config)
    start, unedited = _rebuild_state(runner, plan, notes)

    longer_plan = make_plan(plan.run, last_step, None, plan.options)
    attempt = _run_edited(runner, longer_plan, start)
    if start.snapshots and not attempt.reached_snapshot:
        notes.append(f"The recorded state could not be put in, as {attempt.outcome.shortfall}.")
        rerun = estimate_start(longer_plan, ReplayMethod.RERUN, {})
        attempt = _run_edited(runner, longer_plan, rerun)

    folder = output or runner.folder / "edited"
    save_as_run(attempt, folder, None)
    run = open_run(folder)
    checked = check(run, config)
    failure = _describe_failure(run) or attempt.outcome.shortfall
    found = [finding for finding in checked.findings if finding.step >= attempt.start.step]
    if not failure:
        found = [finding for finding in found if finding.rule not in RULES_ABOUT_THE_ENDING]
    for rule, reason in checked.skipped:
        if rule in target_rules:
            notes.append(f"{rule} was skipped, as {reason}.")
    known_rules = _rules_of(with_effects(findings))
    details = EditDetails(
        plan=plan,
        findings=targets,
        attempt=attempt,
        run=run,
        remaining=[each for each in found if _rules_of(with_effects([each])) & target_rules],
        new=[each for each in found if each.is_alarm and each.rule not in known_rules],
        failure=failure,
        missing=_rules_not_recurring(unedited, targets, config) if unedited else [],
        output=output,
        notes=notes,
    )
    return ReplayResult(
        step=plan.step,
        ranks=list(longer_plan.last_calls),
        match=ReplayMatch.DIFFERENT,  # an edited script is not compared with the recording
        method=attempt.start.method,
        distance=math.nan,
        seconds=runner.seconds,
        fault=None,
        details=details,
    )


def _rules_of(findings: Sequence[Finding]) -> set[str]:
    return {finding.rule for finding in findings}


def _describe_failure(run: Run) -> str | None:
    """Say how the edited script crashed, if it did."""
    if run.first_exception:
        rank, exception = run.first_exception
        return f"rank {rank.number} raised {exception.subject}"
    for number, rank in run.ranks.items():
        if rank.exit and not rank.ended_well:
            return f"rank {number} exited with status {rank.exit.details['status']}"
        if rank.has_gap_in(rank.step_count - 1) or rank.has_gap_in(rank.step_count):
            return f"rank {number} has a gap in its trace"
    return None


def _rules_not_recurring(
    unedited: ReplayAttempt, targets: Sequence[Finding], config: CheckConfig
) -> list[str]:
    """A nondeterministic job may lose a finding by itself, and then any edit looks like a fix."""
    recurrences = find_recurrences(unedited, targets, config)
    return [each.finding.rule for each in recurrences if each.has_recurred is False]


def _last_step_needed(folder: Path, plan: ReplayPlan, rules: set[str], config: CheckConfig) -> int:
    """Return a step by which the recording shows these rules' findings.

    With fewer steps than that, any edit would look like a fix.
    """
    run = plan.run
    for further in _FURTHER_STEPS:
        last_step = plan.step + further
        if last_step >= min(rank.step_count for rank in run.ranks.values()):
            break
        shortened = save_first_steps(run, last_step, folder / f"until{last_step}")
        if rules <= _rules_of(check(shortened, config).findings):
            return last_step
    return run.step_count


def _rebuild_state(
    runner: AttemptRunner, plan: ReplayPlan, notes: list[str]
) -> tuple[ReplayStart, ReplayAttempt | None]:
    """Replay the recorded source, and return a start from the step's beginning, and that replay.

    If that cannot be done, return a re-run from the beginning.
    """
    snapshot_steps = _steps_to_snapshot(plan)
    if not snapshot_steps:
        return estimate_start(plan, ReplayMethod.RERUN, {}), None

    def with_snapshot(rank: int, config: AgentConfig) -> AgentConfig:
        return replace(config, snapshot_at=snapshot_steps[rank])

    recorded = replace(make_plan(plan.run, plan.step, None, plan.options), is_as_recorded=True)
    starts = candidate_starts(recorded)
    while start := take_affordable(recorded, starts):
        attempt = runner.attempt(
            recorded, start, WatchOptions(ops=False), "Reaching the step", amend=with_snapshot
        )
        starts = starts_left_after(attempt, starts)
        first_divergence = attempt.verification.first
        is_equal_before_step = first_divergence is None or first_divergence.step >= plan.step
        is_close = attempt.verification.match == ReplayMatch.CLOSE or has_only_drifted(attempt)
        if not is_equal_before_step and not is_close:
            continue
        if snapshots := _new_snapshots(attempt, snapshot_steps):
            if not is_equal_before_step:
                notes.append("The state before the step is close to the recorded one, not equal.")
            return ReplayStart(ReplayMethod.DRY_STEPS, start.seconds, snapshots), attempt
    if starts:
        raise too_slow(plan, starts)
    notes.append("The state before the step could not be rebuilt, so the run began anew.")
    return estimate_start(plan, ReplayMethod.RERUN, {}), None


def _steps_to_snapshot(plan: ReplayPlan) -> dict[int, int]:
    """Return each rank's predicted number of the plan's step, or nothing for a first step."""
    if plan.step == 0:
        return {}
    steps = {}
    for number, rank in plan.run.ranks.items():
        events = rank.steps[min(plan.step, rank.step_count)].events
        if not events or events[0].predicted_step == 0:
            return {}
        steps[number] = events[0].predicted_step
    return steps


def _new_snapshots(attempt: ReplayAttempt, steps: dict[int, int]) -> dict[int, RankSnapshot]:
    """Return the snapshots that an attempt has taken, or nothing unless every rank took one."""
    paths = {}
    for number, rank in attempt.replayed_ranks.items():
        for file in tensor_files_of(rank):
            if file.purpose == TensorFilePurpose.SNAPSHOT:
                paths[number] = file.path
    recorded_ranks = attempt.plan.run.ranks
    if paths.keys() != recorded_ranks.keys():
        return {}
    snapshots = {}
    for number, step in steps.items():
        first = next(e for e in recorded_ranks[number].events if e.predicted_step == step)
        snapshots[number] = RankSnapshot(
            paths[number], seq=first.seq - 1, step=first.step, predicted_step=step
        )
    return snapshots


def _run_edited(runner: AttemptRunner, plan: ReplayPlan, start: ReplayStart) -> ReplayAttempt:
    def ending_by_step(rank: int, config: AgentConfig) -> AgentConfig:
        """An edited script may make other calls than were recorded, so those cannot be counted."""
        until_step = _step_to_halt_at(plan.run.ranks[rank], plan.step)
        return replace(config, end=None, begin=None, until_step=until_step, is_edited=True)

    start = estimate_start(plan, start.method, start.snapshots)
    if not is_affordable(plan, start):
        raise too_slow(plan, [start])
    watch = WatchOptions(ops=False, keep=list(plan.options.keep))
    return runner.attempt(plan, start, watch, "Trying the edit", amend=ending_by_step)


def _step_to_halt_at(rank: Rank, last_step: int) -> int:
    """Return the predicted step number just after `last_step`."""
    if last_step >= rank.step_count:
        if rank.ended_well:
            return sys.maxsize  # the script ends by itself
        return rank.events[-1].predicted_step + _STEPS_PAST_A_CRASH
    last = rank.steps[last_step].last
    for event in rank.events:
        if last and event.seq > last.last_seq:
            return event.predicted_step
    return rank.events[-1].predicted_step
