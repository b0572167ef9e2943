"""Lists the experiments without importing them, since that would import torch."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._replay import experiments
from ranktrace._replay.verify.experiment import ExperimentGroup, SubjectKind


@dataclass(frozen=True)
class DeclaredExperiment:
    """The arguments of an `@experiment`, which describes them, and the manual."""

    name: str
    group: ExperimentGroup
    subject: SubjectKind
    category: Category
    severity: Severity
    explained_by: tuple[str, ...]
    explains: tuple[str, ...]
    documentation: str  # Markdown


@functools.cache
def all_experiments() -> tuple[DeclaredExperiment, ...]:
    """Return every experiment, sorted by name."""
    paths = sorted(Path(experiments.__file__).parent.glob("[!_]*.py"))
    return tuple(map(_read_declaration, paths))


def _read_declaration(path: Path) -> DeclaredExperiment:
    definitions = ast.parse(path.read_bytes()).body
    (run,) = (d for d in definitions if isinstance(d, ast.FunctionDef) and d.name == "run")
    (decorator,) = run.decorator_list
    assert isinstance(decorator, ast.Call)
    arguments = {each.arg: ast.literal_eval(each.value) for each in decorator.keywords}
    return DeclaredExperiment(
        name=ast.literal_eval(decorator.args[0]),
        group=arguments["group"],
        subject=arguments["subject"],
        category=Category(arguments["category"]),
        severity=Severity(arguments["severity"]),
        explained_by=tuple(arguments.get("explained_by", ())),
        explains=tuple(arguments.get("explains", ())),
        documentation=ast.get_docstring(run) or "",
    )
