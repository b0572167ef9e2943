"""Lists the experiments of `trace verify`, which settings can name and `trace rules` explains.

Their declarations are read from their source. Importing them would import torch.
"""

import ast
import functools
from importlib.resources import files
from typing import NamedTuple

from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.check.rule import Rule


class DeclaredExperiment(NamedTuple):
    """An `@experiment`, whose docstring in `replay/verify/experiment.py` explains the fields."""

    rule: Rule  # its name, manual and causes; the rule finds nothing until `verify` completes it
    group: str
    subject: str

    @property
    def name(self) -> str:
        return self.rule.name


@functools.cache
def all_experiments() -> tuple[DeclaredExperiment, ...]:
    """Return every experiment, sorted by name."""
    declared = []
    for file in (files("ranktrace") / "_replay" / "experiments").iterdir():
        if file.name.endswith(".py") and not file.name.startswith("_"):
            declared.append(_read_declaration(file.read_bytes()))
    return tuple(sorted(declared, key=lambda experiment: experiment.name))


def _read_declaration(source: bytes) -> DeclaredExperiment:
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    (run,) = (function for function in functions if function.name == "run")
    (decorator,) = run.decorator_list
    assert isinstance(decorator, ast.Call)
    arguments = {each.arg: ast.literal_eval(each.value) for each in decorator.keywords}
    rule = Rule(
        name=ast.literal_eval(decorator.args[0]),
        category=Category(arguments["category"]),
        severity=Severity(arguments["severity"]),
        needs=(),
        explained_by=tuple(arguments.get("explained_by", ())),
        explains=tuple(arguments.get("explains", ())),
        check=lambda _run: (),
        documentation=ast.get_docstring(run) or "",
        holds_despite_gaps=True,
        is_experiment=True,
    )
    return DeclaredExperiment(rule, arguments["group"], arguments["subject"])
