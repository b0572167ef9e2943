"""Says whether the findings of the replayed step came again in the replay.

An exact replay has them all. Any other is joined to the recording's earlier steps and checked by
the findings' own rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.attempt.save_run import save_as_run, save_first_steps

# A replay stops the job before it hangs or dies, and does so by killing it.
RULES_ABOUT_THE_ENDING = ("rank-died", "collective-hang")


@dataclass(frozen=True)
class Recurrence:
    """What became of one finding in a replay."""

    finding: Finding
    has_recurred: bool | None  # None if the replay cannot tell
    remark: str = ""  # a clause: why it cannot tell, or how the finding differs


def find_recurrences(
    attempt: ReplayAttempt, findings: Sequence[Finding], config: CheckConfig
) -> list[Recurrence]:
    """Judge each of the findings of an attempt's step, in their order."""
    with TemporaryDirectory(dir=attempt.scratch_folder) as folder:
        judge = _Judge(attempt, config, Path(folder))
        return [judge.recurrence_of(finding) for finding in findings]


class _Judge:
    def __init__(self, attempt: ReplayAttempt, config: CheckConfig, folder: Path) -> None:
        self._attempt = attempt
        self._config = config
        self._folder = folder
        # Each of these is a copy of a trace, and so is made only if it is needed.
        self._replayed: Run | None = None
        self._shortened: Run | None = None

    def recurrence_of(self, finding: Finding) -> Recurrence:
        attempt = self._attempt
        plan = attempt.plan
        if finding.rule in RULES_ABOUT_THE_ENDING:
            return Recurrence(finding, None, "a replay stops the job before that")
        if plan.last_calls.keys().isdisjoint(finding.ranks):
            return Recurrence(finding, None, "none of its ranks was compared")
        if attempt.is_exact:
            return Recurrence(finding, True)
        if attempt.trace is None or (attempt.start.snapshots and not attempt.reached_snapshot):
            return Recurrence(finding, None, "the replay did not get to the step")

        replayed = self._replayed_run()
        steps = self._steps_found(finding.rule, replayed)
        if plan.step in steps:
            return Recurrence(finding, True)
        if steps:
            return Recurrence(finding, True, f"but in step {steps[0]}")
        if attempt.outcome.shortfall and replayed.step_count <= plan.step:
            return Recurrence(finding, None, "the replay did not get through the step")
        if not self._shows_by_its_step(finding):
            return Recurrence(finding, None, "it takes later steps to show")
        return Recurrence(finding, False)

    def _replayed_run(self) -> Run:
        if self._replayed is None:
            save_as_run(self._attempt, self._folder / "replayed", None, with_tensors=False)
            self._replayed = open_run(self._folder / "replayed")
        return self._replayed

    def _shows_by_its_step(self, finding: Finding) -> bool:
        """Whether the recording has the finding even without the steps that follow."""
        plan = self._attempt.plan
        if plan.step >= min(rank.step_count for rank in plan.run.ranks.values()):
            return True
        if self._shortened is None:
            self._shortened = save_first_steps(plan.run, plan.step, self._folder / "shortened")
        return plan.step in self._steps_found(finding.rule, self._shortened)

    def _steps_found(self, rule: str, run: Run) -> list[int]:
        """Return the steps of a rule's findings, among those that the attempt has computed."""
        steps = []
        for finding in check(run, replace(self._config, select=[rule])).findings:
            if finding.rule == rule and finding.step >= self._attempt.start.step:
                steps.append(finding.step)
        return steps
