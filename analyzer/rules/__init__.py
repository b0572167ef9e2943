"""One file for each rule: its check, message, remedy and documentation. Being here registers it."""

import difflib
import importlib
import pkgutil

from ranktrace._analyzer.check.rule import Rule
from ranktrace._tracer.format.errors import TraceError


def all_rules() -> list[Rule]:
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return sorted((importlib.import_module(name).check for name in modules), key=lambda r: r.name)


def rule_named(name: str) -> Rule:
    rules = {rule.name: rule for rule in all_rules()}
    if name not in rules:
        nearest = difflib.get_close_matches(name, rules, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else "`trace rules` lists them"
        raise TraceError(f"there is no rule '{name}'; {hint}")
    return rules[name]
