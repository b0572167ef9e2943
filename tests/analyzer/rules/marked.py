"""Reads the marked programs of tests/programs without importing them, and so without torch."""

import ast
from typing import NamedTuple

from tests.commands import PROGRAMS


class Program(NamedTuple):
    file: str
    ranks: int
    name: str
    rules: list
    options: dict
    culprits: set


def programs(folder, *marks):
    for path in sorted((PROGRAMS / folder).glob("*.py")):
        text = path.read_text()
        body = ast.parse(text).body
        settings = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
        lines = enumerate(text.splitlines(), start=1)
        culprits = {number for number, line in lines if line.endswith("# culprit")}
        for node in body:
            for call in getattr(node, "decorator_list", ()):
                if isinstance(call, ast.Call) and ast.unparse(call.func) in marks:
                    ranks = ast.literal_eval(settings["RANKS"])
                    rules = [ast.literal_eval(each) for each in call.args]
                    options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                    yield Program(path.stem, ranks, node.name, rules, options, culprits)


def selected_beside(program, request):
    """The names of the programs in its file that pytest has selected. Only those are run."""
    specs = (
        getattr(item, "callspec", None)
        for item in request.session.items
        if item.path == request.path
    )
    chosen = (spec.params["program"] for spec in specs if spec)
    return list(dict.fromkeys(each.name for each in chosen if each.file == program.file))
