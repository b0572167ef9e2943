"""Checks every attempt of a run."""

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._analyzer.check import Verdict, check
from ranktrace._analyzer.config import Config
from ranktrace._analyzer.executor import Executor
from ranktrace._analyzer.run import Run


class Checked(NamedTuple):
    run: Run  # one attempt
    verdict: Verdict


def check_attempts(
    runs: Sequence[Run],
    config: Config | None = None,
    against: Sequence[Run] = (),
    executor: Executor | None = None,
) -> list[Checked]:
    """`runs` are as `with_other_attempts` gives them: the default attempt, and then the others.

    Only the first is compared with the good runs, since another attempt may train another model.
    """
    run, *others = runs
    checked = [Checked(run, check(run, config, against, executor))]
    for other in others:
        other.hang_after = run.hang_after
        checked.append(Checked(other, check(other, config, (), executor)))
    return checked


def warnings_of(checked: Sequence[Checked]) -> list[str]:
    """What is missing from the traces. With several attempts, each warning names its own."""
    if len(checked) == 1:
        return checked[0].run.warnings
    warnings = []
    for run, _ in in_order(checked):
        warnings += [f"attempt {run.attempt}: {warning}" for warning in run.warnings]
    return warnings


def in_order(checked: Sequence[Checked]) -> list[Checked]:
    return sorted(checked, key=lambda each: each.run.attempt)
