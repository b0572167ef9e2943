"""Reads the marked programs of tests/programs without importing them, and so without torch."""

import ast
from typing import NamedTuple

from tests.commands import PROGRAMS


class Program(NamedTuple):
    file: str
    ranks: int
    name: str
    rules: list  # the positional arguments of its mark
    options: dict  # the keyword arguments of its mark
    culprits: set  # the `# culprit` lines in its function, and in the helpers that it uses


def programs(folder, *marks):
    """Yield the functions in tests/programs/FOLDER that have one of these decorators."""
    for path in sorted((PROGRAMS / folder).glob("*.py")):
        text = path.read_text()
        definitions = top_level_definitions(ast.parse(text))
        lines = enumerate(text.splitlines(), start=1)
        marked_lines = {number for number, line in lines if line.endswith("# culprit")}
        for name, node in definitions.items():
            for call in getattr(node, "decorator_list", ()):
                if isinstance(call, ast.Call) and ast.unparse(call.func) in marks:
                    ranks = ast.literal_eval(definitions["RANKS"].value)
                    rules = [ast.literal_eval(each) for each in call.args]
                    options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                    culprits = marked_lines & lines_used_by(name, definitions)
                    yield Program(path.stem, ranks, name, rules, options, culprits)


def top_level_definitions(module):
    definitions = {}
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            assert node.name not in definitions, f"{node.name} is defined twice"
            definitions[node.name] = node
        elif isinstance(node, ast.Assign):
            definitions[ast.unparse(node.targets[0])] = node
    return definitions


def lines_used_by(name, definitions):
    """Return the lines of a definition, and of all that it refers to, directly or not."""
    lines, seen, pending = set(), set(), [name]
    while pending:
        name = pending.pop()
        if name in definitions and name not in seen:
            seen.add(name)
            node = definitions[name]
            lines.update(range(node.lineno, node.end_lineno + 1))
            pending += [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    return lines


def selected_beside(program, request):
    """Return the names of the selected programs in the same file, to run them in one launch."""
    names = []
    for item in request.session.items:
        if item.path == request.path and hasattr(item, "callspec"):
            other = item.callspec.params["program"]
            if other.file == program.file and other.name not in names:
                names.append(other.name)
    return names
