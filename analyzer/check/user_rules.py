"""Loads the user's own rules from the Python files that `--rules` names.

Whatever goes wrong in such a file is reported as one line that names the file, and no traceback.
"""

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
    """Run each file, and return the rules that it defines."""
    rules: list[Rule] = []
    for file in files:
        for rule in _rules_in(file):
            if any(rule.name == other.name for other in all_rules() + rules):
                raise TraceError(f"{file}: there is a rule named '{rule.name}' already")
            rules.append(_with_validation(rule, file))
    return rules


def _rules_in(file: Path) -> list[Rule]:
    if not file.is_file():
        raise TraceError(f"the file of rules {file} does not exist")
    with _errors_attributed_to(file):
        namespace = runpy.run_path(str(file))
        rules = [value for value in namespace.values() if isinstance(value, Rule)]
    if not rules:
        raise TraceError(f"{file} defines no rule; decorate a function with ranktrace.rules.rule")
    return rules


def _with_validation(rule: Rule, file: Path) -> Rule:
    """Return the rule with a check that reports its exceptions and refuses invalid results."""

    def check(run: Run) -> list[Fault]:
        with _errors_attributed_to(file):
            faults = list(rule.check(run) or ())
        for fault in faults:
            if not isinstance(fault, Fault) or not set(fault.ranks) <= run.ranks.keys():
                raise TraceError(
                    f"{file}: {rule.name} must yield Faults, for ranks that the run has"
                )
        return faults

    return replace(rule, check=check)


@contextmanager
def _errors_attributed_to(file: Path) -> Iterator[None]:
    """Turn any exception into a TraceError that names the last line of `file` that it passed."""
    try:
        yield
    except Exception as error:
        place = str(file)
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == str(file):
                place = f"{file}:{frame.lineno}"
        raise TraceError(f"{place}: {type(error).__name__}: {error}") from error
