"""The built-in rules of `trace check`, one to a file. This module finds them.

Each file is named after its rule and defines `check`, whose docstring is the rule's manual. Nothing
has to be registered. `check/rule.py` explains the `@rule` decorator. The rules whose names end in
`-changed` compare a run with a good run, and are built on `check/baseline/`.
"""

import difflib
import importlib
import pkgutil

from ranktrace._analyzer.check.experiments import all_experiments
from ranktrace._analyzer.check.rule import Rule
from ranktrace._tracer.format.errors import TraceError


def all_rules() -> list[Rule]:
    """Return every built-in rule, sorted by name."""
    rules = []
    for module in pkgutil.iter_modules(__path__):
        rules.append(importlib.import_module(f"{__name__}.{module.name}").check)
    return sorted(rules, key=lambda rule: rule.name)


def rules_and_experiments() -> list[Rule]:
    """Return every built-in rule, and then the experiments of `trace verify`, for their manuals."""
    return all_rules() + [experiment.rule for experiment in all_experiments()]


def rule_named(name: str) -> Rule:
    """Return the built-in rule or experiment of this name. The error suggests the nearest."""
    rules = {rule.name: rule for rule in rules_and_experiments()}
    if name not in rules:
        nearest = difflib.get_close_matches(name, rules, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else "`trace rules` lists them"
        raise TraceError(f"there is no rule '{name}'; {hint}")
    return rules[name]
