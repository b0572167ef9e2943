"""Loads the user's own rules, from files that the command line names."""

import runpy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ranktrace._analyzer.check.finding import Fault
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.errors import TraceError


def load_user_rules(files: Sequence[Path]) -> list[Rule]:
    rules: list[Rule] = []
    for file in files:
        if not file.is_file():
            raise TraceError(f"the file of rules {file} does not exist")
        with _blaming(file):
            found = [each for each in runpy.run_path(str(file)).values() if isinstance(each, Rule)]
        if not found:
            raise TraceError(
                f"{file} defines no rule; decorate a function with ranktrace.rules.rule"
            )
        for rule in found:
            if any(rule.name == other.name for other in all_rules() + rules):
                raise TraceError(f"{file}: there is a rule named '{rule.name}' already")
            rules.append(_guarded(rule, file))
    return rules


def _guarded(rule: Rule, file: Path) -> Rule:
    def check(run: Run) -> list[Fault]:
        with _blaming(file):
            faults = list(rule.check(run) or ())
        if not all(
            isinstance(fault, Fault) and set(fault.ranks) <= run.ranks.keys() for fault in faults
        ):
            raise TraceError(f"{file}: {rule.name} must yield Faults, for ranks that the run has")
        return faults

    return replace(rule, check=check)


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise TraceError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
