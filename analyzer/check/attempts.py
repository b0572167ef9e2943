"""Checks every attempt of a run, such as the restarts of an elastic job, for the commands."""

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import CheckResult, check
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.resumes import opened_attempts
from ranktrace._analyzer.workers.executor import Executor


class CheckedAttempt(NamedTuple):
    """One attempt of a run, and what `check` found in it."""

    run: Run
    verdict: CheckResult


def check_attempts(
    runs: Sequence[Run],
    config: CheckConfig | None = None,
    against: Sequence[Run] = (),
    executor: Executor | None = None,
) -> list[CheckedAttempt]:
    """Check the attempts as `with_other_attempts` gives them: the default one, then the others.

    Only the first is compared with the good runs, since another attempt may train another model.
    """
    default = runs[0]
    # A resumed attempt is compared with earlier ones, which workers have indexed by then.
    earlier: dict[int, Run] = {}
    verdicts = {}
    for run in sorted(runs, key=lambda each: each.attempt):
        run.hang_after = default.hang_after
        opened_attempts(run).update(earlier)
        good_runs = against if run is default else ()
        verdicts[run.attempt] = check(run, config, good_runs, executor)
        earlier[run.attempt] = run
    return [CheckedAttempt(run, verdicts[run.attempt]) for run in runs]


def attempt_warnings(checked: Sequence[CheckedAttempt]) -> list[str]:
    """Return what is missing from the traces. With several attempts, each warning names its own."""
    if len(checked) == 1:
        return checked[0].run.warnings
    warnings = []
    for run, _ in sorted_by_attempt(checked):
        warnings += [f"attempt {run.attempt}: {warning}" for warning in run.warnings]
    return warnings


def sorted_by_attempt(checked: Sequence[CheckedAttempt]) -> list[CheckedAttempt]:
    """Return the attempts in the order of their numbers."""
    return sorted(checked, key=lambda each: each.run.attempt)
